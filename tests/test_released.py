"""Run folders as earlier releases wrote them. `released/format_1` is from commit 816f1ba, and
`released/format_2` from f27bc5d. Each holds the same command, once run to its end and once stopped part way.
`released/format_2_lora` is from 190634b, with an adapter, and stopped in its warm-up. Their rows are made-up
letters."""

import json
import runpy
import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from safetensors.torch import load_file
from surface import arguments, surface
from tiny import flags

import pprlib
from pprlib.__main__ import main
from pprlib.core.records import read_record
from pprlib.runs.inputs import function_in_file

pytestmark = pytest.mark.usefixtures("blank_pictures", "default_kernel")

RELEASED = Path(__file__).parent / "released"
COMMAND = "train --model start --dataset toy --utility metric.py:variety --learning-rate 0.01 --beam-sizes 1"


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "format_1", tmp_path / "copy"))
    monkeypatch.setattr("pprlib.runs.folder.home", Path.cwd)


@pytest.fixture
def on_a_cpu(monkeypatch):
    """The stored runs had dropout, and a GPU draws other masks from the same seed."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)


def assert_as_finished(model, log):
    expected = load_file("finished/model/model.safetensors")
    torch.testing.assert_close(load_file(f"{model}/model.safetensors"), expected, atol=1e-4, rtol=0)
    losses = [
        [entry["eval_loss"] for entry in one if "eval_loss" in entry]
        for one in (log, read_record(Path("finished/results.json"))["log"])
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_a_finished_run_opens_and_gives_its_predictions():
    rows = [json.loads(line) for line in Path("finished/predictions.jsonl").read_text().splitlines()]
    assert pprlib.load_model("finished")([row["source"] for row in rows]) == [r["prediction"] for r in rows]
    assert read_record(Path("finished/results.json"))["settings"]["recipe"] == "paper"
    again = "evaluate finished --dataset toy --utility metric.py:variety --output-dir again"
    assert main(again.split()) == main(["compare", "finished", "again"]) == 0


@pytest.mark.parametrize("folder", ["stopped", "runs/ppr-toy-1"])
def test_a_stopped_run_resumes_with_its_own_defaults(folder, on_a_cpu):
    Path(folder).parent.mkdir(exist_ok=True)
    Path("stopped").rename(folder)
    assert main([*COMMAND.split(), *["--output-dir", folder] * (folder == "stopped")]) == 0
    record = read_record(Path(folder, "results.json"))
    assert record["resumed"] and record["method_settings"]["kl_weight"] == 0
    assert_as_finished(f"{folder}/model", record["log"])


@pytest.mark.parametrize("change", ["--seed 1", "--kl-weight 1", "--recipe anchored", "--max-steps 70"])
def test_another_command_is_not_let_in(change, capsys):
    assert main(f"{COMMAND} {change} --output-dir stopped".split()) == 1
    assert change.split()[0][2:].replace("-", "_") in capsys.readouterr().err


def test_a_program_resumes_its_checkpoint_with_the_defaults_of_then(on_a_cpu):
    args = pprlib.PPRConfig(
        "stopped/checkpoints/ppr",
        max_steps=60,
        num_beams=8,
        mle_warmup_steps=15,
        learning_rate=0.01,
        seed=0,
        disable_tqdm=True,
    )
    data, utility = pprlib.read_examples("toy"), function_in_file("metric.py:variety")
    trainer = pprlib.PPRTrainer(
        "start", args, utility=utility, train_dataset=data["train"], eval_dataset=data["validation"]
    )
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model("model")
    assert_as_finished("model", trainer.state.log_history)


def test_the_papers_settings_spelt_out_train_as_they_did(on_a_cpu):
    assert main(f"{COMMAND} --margin 0.5 --output-dir anew".split()) == 0
    log = [entry for entry in read_record(Path("anew/results.json"))["log"] if entry["step"]]
    assert_as_finished("anew/model", log)


def test_a_run_of_the_anchored_recipe_resumes():
    for name in ("finished", "stopped"):
        shutil.rmtree(name), shutil.copytree(RELEASED / "format_2" / name, name)
    assert main(f"{COMMAND} --output-dir stopped".split()) == 0
    record = read_record(Path("stopped/results.json"))
    assert record["resumed"] and record["best_step"] > 45
    assert_as_finished("stopped/model", record["log"])


def test_a_lora_run_opens_and_resumes_without_the_mean_of_its_warm_up(on_a_cpu):
    for name in ("finished", "stopped"):
        shutil.rmtree(name), shutil.copytree(RELEASED / "format_2_lora" / name, name)
    test_rows = [json.loads(line) for line in Path("finished/predictions.jsonl").read_text().splitlines()]
    found = pprlib.load_model("finished")([row["source"] for row in test_rows])
    assert found == [row["prediction"] for row in test_rows] and all(found)
    assert main(f"{COMMAND} --lora --max-steps 16 --output-dir stopped".split()) == 0
    assert read_record(Path("stopped/results.json"))["resumed"]
    adapters = (load_file(f"{name}/model/adapter_model.safetensors") for name in ("stopped", "finished"))
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=0)


def test_a_program_of_the_first_release_runs():
    runpy.run_path(str(RELEASED / "program.py"))
    assert Path("by_hand/results.json").is_file()


@pytest.mark.parametrize("file", sorted(RELEASED.glob("surface_*.json")), ids=lambda file: file.stem)
def test_every_released_argument_flag_and_parameter_is_in_its_place(file):
    now = surface()
    for name, then in json.loads(file.read_text()).items():
        now[name] = now.get(name) or arguments(resolve_name(name))  # it may have moved, and be imported back
        assert now[name]["by_place"][: len(then["by_place"])] == then["by_place"], name
        assert set(then["by_name"]) <= {*now[name]["by_place"], *now[name]["by_name"]}, name


@pytest.mark.parametrize("earlier", [False, True])
def test_a_run_that_began_with_numbers_as_text_goes_on_so(earlier):
    Path("mine.csv").write_text("source,limit\n" + "".join(f"a {'b ' * n},{n}\n" for n in range(12)))
    Path("mine.py").write_text(
        "import os\n"
        "def f(completions, limit, trainer_state, **_):\n"
        "    assert os.path.exists('mended') or trainer_state.global_step < 3\n"
        "    open('kind', 'w').write(type(limit[0]).__name__)\n"
        "    return [len(text) for text in completions]\n"
    )
    own = {"model": "start", "dataset": "mine.csv", "utility": "mine.py:f", "output_dir": "run"}
    command = ["train", *flags(own | {"max_steps": 4})]
    assert main(command + ["--verbatim"] * earlier) == 1
    if earlier:  # those releases had no such setting
        mark = json.loads(Path("run/unfinished.json").read_text())
        del mark["run"]["verbatim"], mark["asked"][mark["asked"].index("verbatim")]
        Path("run/unfinished.json").write_text(json.dumps(mark))
    Path("mended").touch()
    assert main(command) == 0 and read_record(Path("run/results.json"))["resumed"]
    assert Path("kind").read_text() == ("str" if earlier else "int")
