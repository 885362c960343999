import itertools
import json
import random
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import nbformat
import pytest
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import pprlib
from pprlib.core.records import read_record
from pprlib.runs.folder import claim_folder, home
from pprlib.runs.inputs import config_for
from pprlib.runs.report import summarise
from pprlib.runs.results import evaluate, save
from pprlib.runs.run import Run, train
from pprlib.runs.settings import Settings, resolve

pytestmark = pytest.mark.usefixtures("default_kernel")

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOK = ROOT / "nbs/90_experiments.ipynb"


def finish(parameters):
    run = Run(resolve(parameters))
    train(run), evaluate(run), save(run)
    return run


def papermill(folder, **parameters):
    flags = [str(part) for name, value in parameters.items() for part in ("-p", name, value)]
    command = [sys.executable, "-m", "papermill", NOTEBOOK, *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("kind, method", [("t5", "ppr"), ("bart", "brio"), ("marian", "mrt"), ("t5", "mle")])
def test_plain_transformers_gives_the_saved_predictions(tiny, saved, tmp_path, kind, method):
    folder = finish(tiny | {"model": saved(kind), "method": method, "max_steps": 12}).folder
    names = {
        "results.json",
        "predictions.jsonl",
        "learning_curve.png",
        "beam_size.png",
        "token_mrr.png",
        "model",
    }
    assert {path.name for path in folder.iterdir()} == names
    model, tokenizer = (
        auto.from_pretrained(folder / "model") for auto in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    predictions = [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
    for row in predictions:
        output = model.generate(**tokenizer(model.config.prefix + row["source"], return_tensors="pt"))
        assert tokenizer.decode(output[0], skip_special_tokens=True) == row["prediction"]

    record = read_record(folder / "results.json")
    scores = record["scores"]["bert_ibleu"]
    assert scores["beam_1"] == pytest.approx(sum(row["utility"] for row in predictions) / 4)
    assert scores["oracle"] >= scores["beam_16"] and {"sampling", "beam_2", "references"} < set(scores)
    assert record["data"]["name"] == "toy" and record["data"]["train"]["rows"] == 16
    assert str(tmp_path.parent) not in json.dumps(record)


def test_tuning_scores_the_validation_rows_and_the_log_has_a_clock(tiny, rows):
    run = finish(tiny | {"evaluate_on": "validation", "log_hinge": "true", "missing_eos_penalty": 0.5})
    assert [row["source"] for row in run.predictions] == [row["source"] for row in rows[16:20]]
    own = run.results["method_settings"]
    assert (own["log_hinge"], own["gap_weighted"], own["missing_eos_penalty"]) == (True, False, 0.5)
    seconds = [entry["seconds"] for entry in run.results["log"]]
    assert seconds == sorted(seconds) and seconds[0] < seconds[-1]


def test_a_folder_from_before_a_setting_existed_resumes_only_with_its_default(tmp_path):
    (tmp_path / "unfinished.json").write_text('{"format_version": 1, "run": {"seed": 3}}')
    (tmp_path / "weights").touch()
    identity = {"seed": 3, "recipe": "paper", "log_hinge": None, "evaluate_on": "test"}
    with pytest.raises(FileExistsError, match="another log_hinge"):
        claim_folder(str(tmp_path), "", identity | {"log_hinge": True})
    claim_folder(str(tmp_path), "", identity).release()
    assert (tmp_path / "weights").exists()


def test_a_weighted_sum_by_name_reports_each_part(tiny, tmp_path):
    (tmp_path / "c++").mkdir()
    (tmp_path / "c++/mine.py").write_text("def short(s, c):\n    return [-len(text) for text in c]\n")
    run = finish(tiny | {"utility": f"chrf + 0.1*{tmp_path}/c++/mine.py:short", "metrics": "sari,rouge1"})
    record, rows = read_record(run.folder / "results.json"), run.data["test"]
    asked = [[row["source"] for row in rows], [row["prediction"] for row in run.predictions]]
    asked.append([row["references"] for row in rows])
    assert list(record["corpus"]) == ["chrf", "mine.py:short", "sari", "rouge1"]
    assert record["corpus"]["sari"] == pprlib.Sari().corpus(*asked)
    expected = sum(pprlib.Chrf()(*asked)) / 4 + 0.1 * record["corpus"]["mine.py:short"]
    assert record["after"]["utility"] == pytest.approx(expected) and str(tmp_path) not in json.dumps(record)


def test_a_run_that_gains_nothing_says_so_and_saves_its_start(tiny, tmp_path):
    (tmp_path / "flat.py").write_text("def flat(s, c):\n    return [0.5] * len(c)\n")
    run = finish(tiny | {"utility": f"{tmp_path}/flat.py:flat"})
    assert run.results["best_step"] == 0 and "gained nothing" in run.results["warning"]
    assert [row["prediction"] for row in run.predictions] == run.before


def test_one_run_scored_by_several_utilities(tiny, saved):
    names = ["paraphrase", "bert_ibleu", "bip", "parascore"]
    run = finish(tiny | {"utility": None, "metrics": names[1:], "language_model": saved("gpt2")})
    assert list(run.results["scores"]) == names
    assert len({round(scores["references"], 4) for scores in run.results["scores"].values()}) >= 3
    assert run.results["references"]["length_ratio"] == 1 and "repeat_rate" in run.results["after"]


@pytest.mark.parametrize("method", ["ws", "ltsl", "mbrpg"])
def test_runs_on_pseudo_pairs(tiny, method):
    run = finish(tiny | {"method": method, "utility": None, "batch_size": 2})
    systems = ["copy", "bm25_hit", *["dynamic_blocking"] * (method == "ws"), "beam_1", "beam_4"]
    assert list(read_record(run.folder / "results.json")["overlap"]) == systems
    held_out = {row["source"] for name in ("validation", "test") for row in run.data[name]}
    assert not held_out & {text for row in run.pairs.rows for text in (row["source"], *row["references"])}
    assert (run.folder / "pairs.jsonl").exists() == (method != "ws")
    if method != "ws":
        scored = pprlib.read_examples(run.folder / "pairs.jsonl")
        assert len(scored) == len(run.pairs.rows) and 0 < min(scored["score"]) < max(scored["score"]) < 1
        assert {len(one["rewards"]) for one in run.results["selector"]["rounds"]} == {1 + (method == "mbrpg")}
        assert all((run.folder / f"{name}.png").exists() for name in ("branches", "rewards", "selector"))


def test_plain_sentences_and_a_few_gold_pairs_go_through_both_papers(tiny, rows, tmp_path):
    (tmp_path / "sentences.txt").write_text("\n".join(row["source"] for row in rows))
    (tmp_path / "gold.csv").write_text("text,paraphrase\n" + "".join(f"{w} a,a {w}\n" for w in "bcde"))
    asked = tiny | {"method": "mbrpg+ppr", "dataset": str(tmp_path / "sentences.txt"), "ppr_steps": 3}
    with pytest.raises(ValueError, match="needs some gold pairs"):
        finish(asked)
    run = finish(asked | {"gold": str(tmp_path / "gold.csv")})
    assert (run.results["first_phase"]["steps"], run.results["steps"]) == (5, 3)
    assert not any(row["references"] for row in run.trainers[1].train_dataset)
    assert len(run.data["validation"]) == len(run.data["test"]) == 2 and "auc" not in run.results["selector"]


def test_a_noisy_corpus_is_scored_as_it_is(tiny, rows):
    run = finish(tiny | {"method": "mbrpg", "neighbours": 0})
    assert pprlib.read_examples(run.folder / "pairs.jsonl").remove_columns("score").to_list() == rows[:16]


@pytest.mark.parametrize("model", ["t5", "llama"])
def test_own_pairs_are_sifted_and_ppr_goes_on_with_those_that_are_kept(tiny, saved, tmp_path, model, capfd):
    texts = [" ".join(words) for words in itertools.permutations("abcdefg", 3)]
    random.Random(0).shuffle(texts)
    noisy = [f"{text},{text if n % 2 else 'p q'},row {n}\n" for n, text in enumerate(texts[:100])]
    (tmp_path / "noisy.csv").write_text("".join(["source,reference,origin\n", *noisy]))
    (tmp_path / "gold.csv").write_text("source,reference\n" + "".join(f"{t},{t}\n" for t in texts[100:140]))
    own = {"dataset": str(tmp_path / "noisy.csv"), "gold": str(tmp_path / "gold.csv"), "model": saved(model)}
    run = finish(tiny | own | {"method": "mbrpg+ppr", "neighbours": 0, "ppr_steps": 2, "utility": "chrf"})
    kept = pprlib.read_examples(run.folder / "kept.jsonl")["origin"][:]
    assert kept == [f"row {n}" for n in range(1, 100, 2)] and run.results["selector"]["kept"] == 50
    assert [row["origin"] for row in run.trainers[1].train_dataset] == kept
    summarise(run)
    assert capfd.readouterr().err.count("-> 'p q'") >= 5


@pytest.mark.parametrize(
    "more", [{"branches": 3}, {"credit": "pair"}, {"preset": "paper"}, {"neighbours": 3}]
)
def test_a_run_that_asks_for_planning_gets_it(more):
    settings = resolve({"method": "mbrpg", "neighbours": 0} | more)
    assert settings.credit != "gold" and settings.recipe == "paper"


def test_translation_with_the_users_own_constraints(tiny, rows, tmp_path):
    file = tmp_path / "own.jsonl"
    file.write_text("".join(json.dumps(row | {"constraints": [row["source"][0]]}) + "\n" for row in rows))
    run = finish(tiny | {"dataset": str(file), "utility": "bleu_csr"})
    assert list(run.results["scores"]) == ["bleu_csr", "bleu", "csr"]
    assert run.results["scores"]["csr"]["references"] == 1
    assert all(row["constraints"] == [row["source"][0]] for row in run.predictions)
    assert json.loads((run.folder / "model/config.json").read_text())["prefix"].startswith(
        "translate English"
    )


@pytest.mark.parametrize(
    "asked, expected",
    [
        ({"method": "ppr"}, {"num_beams": 32, "margin": 0.5, "ranking_weight": 10, "learning_rate": 5e-5}),
        ({"method": "mrt"}, {"num_beams": 16, "num_train_epochs": 5, "per_device_train_batch_size": 16}),
        ({"method": "brio"}, {"num_beams": 16, "margin": 0.1, "ranking_weight": 10, "length_exponent": 1}),
        ({"method": "brio", "model": "facebook/bart-base", "dataset": "mscoco"}, {"ranking_weight": 2}),
        ({"dataset": "wmt16"}, {"num_beams": 16, "learning_rate": 2e-5, "gradient_accumulation_steps": 8}),
    ],
)
def test_the_paper_preset_is_appendix_a(asked, expected, tmp_path):
    config = config_for(resolve(asked | {"preset": "paper"}), tmp_path)
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(
    "own", [{"model": "gpt2"}, {"utility": "chrf"}, {"minutes": 2}, {"dataset": "asset"}, {"preset": "cpu"}]
)
def test_only_the_first_run_has_a_warm_up_of_its_own(own):
    first, other = resolve({}), resolve(own)
    assert first.mle_warmup_steps > 0.5 and other.mle_warmup_steps is None


def test_papermill_from_another_folder_with_relative_paths(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def short(sources, candidates):\n    return [-len(c) for c in candidates]\n"
    )
    relative = {"dataset": "toy", "output_dir": "out", "utility": "mine.py:short", "bf16": "false"}
    done = papermill(tmp_path, **tiny | relative)
    assert done.returncode == 0, done.stderr
    outputs = [output for cell in json.loads(done.stdout)["cells"] for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    assert "Warm-up" not in str(outputs)
    for expected in (
        "Warm-up",
        "100%",
        "Step 0: validation",
        "before",
        "beam_16",
        "->",
        f"Saved in {tmp_path / 'out'}",
    ):
        assert expected in done.stderr
    assert read_record(tmp_path / "out/results.json")["settings"]["bf16"] is False


def test_papermill_stops_at_a_misspelt_parameter(tmp_path):
    done = papermill(tmp_path, epocs=1)
    assert done.returncode != 0 and "Did you mean 'epochs'?" in done.stderr


def test_the_notebook_offers_every_setting_with_its_default():
    (cell,) = (c for c in nbformat.read(NOTEBOOK, 4).cells if "parameters" in c.metadata.get("tags", []))
    offered = {}
    exec(cell.source, {}, offered)
    assert offered == {field.name: field.default for field in fields(Settings)}


@pytest.mark.parametrize(
    "mistake, message",
    [
        ({"method": "prp"}, "Did you mean 'ppr'"),
        ({"preset": "gpu"}, "quick, cpu, paper"),
        ({"utility": "meteor"}, "bert_ibleu.*file.py:function"),
        ({"utility": "missing.py:score"}, "no utility file"),
        ({"dataset": "missing"}, "not a file or folder"),
        ({"model": "./missing/model/folder"}, "Can't load the model"),
        ({"max_steps": "many"}, "whole number"),
        ({"max_steps": 0}, "at least 1"),
        ({"learning_rate": "nan"}, "at least 0"),
        ({"fast": "maybe"}, "true or false"),
        ({"epochs": 1}, "not both"),
        ({"num_beams": 1}, "at least 2"),
        ({"tokenize": "words"}, "13a"),
        ({"metrics": "parascore,meteor"}, "Unknown utility 'meteor'"),
        ({"utility": "chrf+0.5*covrage"}, "Did you mean 'coverage'"),
        ({"utility": "chrf+coverage"}, "coverage needs a 'concepts' column"),
        ({"metrics": "reward:./missing/model/folder:GOOD"}, "Can't load the model"),
        ({"minutes": 1}, "not both"),
        ({"explore": "greedy"}, "beam, sample"),
        ({"recipe": "mine"}, "anchored, paper"),
        ({"kl_weight": -1}, "at least 0"),
        ({"metrics": "csr"}, "'constraints' column"),
        ({"utility": "bleu_csr"}, "is an en-ro pair"),
        ({"utility": "bleu_csr", "languages": "en-fi"}, "give one as prefix"),
        ({"method": "mbrpg", "neighbours": 99}, "at least 100 distinct sentences"),
        ({"method": "mbrpg", "credit": "token"}, "batch, pair"),
        ({"method": "mbrpg", "selector_layer": 9}, "no layer 9"),
        ({"beam_sizes": "0,4"}, "numbers such as"),
        ({"dataset": "twitter"}, "Get it from its authors"),
        ({"languages": "English"}, "two codes"),
    ],
)
def test_mistakes_stop_before_training_and_leave_no_folder(tiny, mistake, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Run(resolve(tiny | mistake))
    assert not Path(tiny["output_dir"]).exists()


def test_a_run_never_overwrites_another(tmp_path, monkeypatch):
    (tmp_path / "nbs").mkdir()
    (tmp_path / "nbs/90_experiments.ipynb").touch()
    monkeypatch.chdir(tmp_path / "nbs")
    live = [claim_folder(None, "ppr", {"seed": 0}) for _ in range(2)]
    assert [one.path for one in live] == [tmp_path / "runs/ppr-1", tmp_path / "runs/ppr-2"]
    with pytest.raises(FileExistsError, match="still going"):
        claim_folder("../runs/ppr-1", "ppr", {"seed": 0})
    for one, file in zip(live, ["results.json", "checkpoint"], strict=True):
        (one.path / file).touch()
        one.release(finished=file == "results.json")
    with pytest.raises(FileExistsError, match="already in use"):
        claim_folder("../runs/ppr-1", "ppr", {"seed": 0})
    with pytest.raises(FileExistsError, match="another seed"):
        claim_folder("../runs/ppr-2", "ppr", {"seed": 1})
    assert claim_folder(None, "ppr", {"seed": 1}).path.name == "ppr-3"
    assert claim_folder(None, "ppr", {"seed": 0}).path.name == "ppr-2"


@pytest.mark.parametrize("start", [ROOT, ROOT / "nbs", ROOT.parent])
def test_runs_land_in_one_place(start, monkeypatch):
    monkeypatch.chdir(start)
    assert home() == ROOT


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "results.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="Upgrade"):
        read_record(tmp_path / "results.json")


def test_public_names_load_lazily():
    assert all(callable(getattr(pprlib, name)) for name in pprlib.__all__)
    check = "import sys, pprlib, pprlib.runs.settings; pprlib.PrefixTree; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
