"""The one command that reruns the figures page."""

import os
import shutil
from functools import partial
from pathlib import Path

import papermill
import pytest

from pprlib.report.jobs import Job, jobs_of, missing, run_jobs
from pprlib.report.study import Study, make_record, run_notebook
from pprlib.runs.folder import home


def page_in(folder):
    run_notebook("91_figures", {"output_dir": str(folder)})
    return (folder / "README.md").read_text(encoding="utf-8")


def test_a_rerun_has_its_own_records_and_none_of_our_readings(tmp_path):
    published = {path: path.read_bytes() for path in (home() / "README.md", home() / "figures/README.md")}
    (tmp_path / "data").mkdir()
    for name in ("serving", "scale", "task_asset_mle", "noisy_selector"):
        shutil.copy(home() / f"figures/data/{name}.json", tmp_path / "data")
    page = page_in(tmp_path)
    assert "cover 1 of" in page and "| MLE | SARI 36.6 |" in page and "### Generating" in page
    assert "Benchmarks not run yet: speed, limit, beside_trl." in page
    assert "language model" not in page and "**holds**" not in page
    assert all(path.read_bytes() == before for path, before in published.items())


def test_someone_elses_readme_is_not_replaced(tmp_path):
    (tmp_path / "README.md").write_text("# My thesis")
    with pytest.raises(
        papermill.PapermillExecutionError, match="has a README.md that the page would replace"
    ):
        page_in(tmp_path)
    assert (tmp_path / "README.md").read_text() == "# My thesis"


def test_every_committed_record_has_a_job_unless_it_needs_other_equipment():
    listed = (home() / "figures/runs.md").read_text(encoding="utf-8")
    jobs = jobs_of(Study({}, "cpu", home() / "figures"), Path("unused"))
    records = {path.stem for path in (home() / "figures/data").glob("*.json")}
    others = {name for name in records - set(jobs) if f"(data/{name}.json)" not in listed}
    assert others == {"quoted", "limit_xeon", "speed_gpu", "beside_trl_gpu", "asset_gpu"}


def test_threads_follow_the_method_at_cpu_and_the_machine_elsewhere(tmp_path):
    runs = {"plain": {"dataset": "qqp"}, "timed": {"dataset": "qqp"}}
    jobs = jobs_of(Study(runs, "cpu", tmp_path), tmp_path, ["timed"])
    assert [jobs[name].threads for name in ("plain", "noisy_jfleg_all_seed0", "timed", "speed")] == [
        1,
        1,
        2,
        2,
    ]
    jobs = jobs_of(Study(runs, "paper", tmp_path), tmp_path, ["timed"])
    assert {name: job.threads for name, job in jobs.items()} == {"plain": None, "timed": None}


def test_a_job_with_two_threads_starts_after_the_others_have_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    study = Study({}, "cpu", tmp_path)

    def job(name, threads):
        seen = f"[os.environ['OMP_NUM_THREADS'], *sorted(os.listdir({str(tmp_path / 'data')!r}))]"
        code = f"import os; seen = {seen}; print(*seen, file=open({str(study.path(name))!r}, 'w'))"
        return Job(partial(exec, code, {}), [], threads)

    assert run_jobs(study, {"timed": job("timed", 2), "a": job("a", 1), "b": job("b", 1)}) == {}
    assert study.path("timed").read_text().split() == ["2", "a.json", "b.json"]
    assert study.path("a").read_text().split()[0] == "1" and os.environ["OMP_NUM_THREADS"] == "7"


def test_only_what_is_asked_for_and_missing_is_made(tmp_path):
    study = Study({"wanted": {"dataset": "toy"}, "other": {"dataset": "absent"}}, "quick", tmp_path)
    jobs = jobs_of(study, tmp_path)
    (tmp_path / "toy").mkdir()
    with pytest.raises(FileNotFoundError, match="has no folder absent"):
        missing(study, jobs, tmp_path)
    with pytest.raises(ValueError, match="No run is named like 'wnated'"):
        missing(study, jobs, tmp_path, "wnated")
    assert not (tmp_path / "runs").exists()
    assert list(missing(study, jobs, tmp_path, "want*")) == ["wanted"]
    study.path("other").parent.mkdir()
    study.path("other").touch()
    assert list(missing(study, jobs, tmp_path)) == ["wanted"]


def test_a_finished_run_gets_its_record_without_training_again(tiny, tmp_path, monkeypatch, data_folder):
    monkeypatch.setattr(
        "pprlib.report.study.check_record", lambda name, record, asked: record
    )  # its models are paths
    own = {key: value for key, value in tiny.items() if key != "output_dir"}
    study = Study({"wanted": own | {"dataset": "toy", "beam_sizes": 1}}, "quick", tmp_path / "rerun")
    study.path("wanted").parent.mkdir(parents=True)
    make_record(study, "wanted", data_folder.parent)
    first = study.path("wanted").read_text()
    assert (tmp_path / "rerun/runs/wanted/results.json").is_file()

    study.path("wanted").unlink()  # as if stopped between the run and its record
    monkeypatch.delattr("papermill.execute_notebook")
    make_record(study, "wanted", data_folder.parent)
    assert study.path("wanted").read_text() == first
    assert list(study.records) == ["wanted"] and len(study.records["wanted"]["examples"]) == 6


def test_the_clones_own_studies_train_where_earlier_releases_left_their_runs():
    for preset, folder in {"cpu": "figures", "paper": "figures/paper"}.items():
        assert Study({}, preset, home() / folder).run_folder("a") == home() / "runs" / Path(folder).name / "a"
