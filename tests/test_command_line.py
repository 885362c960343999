import csv
import io
import json
import shutil
import subprocess
import sys

import pytest
import torch
from tiny import flags

import pprlib
from pprlib.__main__ import main
from pprlib.runs.comparing import paired_interval
from pprlib.runs.settings import NAMES

pytestmark = pytest.mark.usefixtures("blank_pictures", "default_kernel")

TRL_REWARD = '''
def reward(prompts, completions, **kwargs):
    """As written for TRL's GRPOTrainer."""
    return [completion.split().count("a") / max(3, len(completion.split())) for completion in completions]
'''


@pytest.fixture
def run(tiny, tmp_path, capsys):
    assert main(["train", *flags(tiny | {"prefix": "Why not ", "max_new_tokens": 3})]) == 0
    capsys.readouterr()
    return tmp_path / "run"


def predictions(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def test_a_trl_reward_trains_on_plain_sentences(saved, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(TRL_REWARD)
    (tmp_path / "plain.txt").write_text("\n".join(row["source"] for row in rows))
    asked = {
        "model": saved("marian"),
        "dataset": "plain.txt",
        "utility": "rewards.py:reward",
        "output_dir": "out",
    }
    asked |= {
        "max_steps": 40,
        "mle_warmup_steps": 0,
        "num_beams": 24,
        "max_new_tokens": 3,
        "learning_rate": 3e-3,
        "recipe": "paper",  # the default one would demote "a a a" as a repeat
    }
    assert main(["train", *flags(asked)]) == 0
    record = json.loads((tmp_path / "out/results.json").read_text())
    assert record["before"]["utility"] < 0.2 and record["after"]["utility"] > 0.9
    assert pprlib.load_model("out")(["b c"]) == ["a a a"]
    assert main(["evaluate", "out", "--dataset", "plain.txt"]) == 1  # it won't run a file that a record names


def test_generate_and_load_model_give_the_runs_predictions(run, tmp_path, capsys, monkeypatch):
    sources, expected = ([row[name] for row in predictions(run)] for name in ("source", "prediction"))
    assert pprlib.load_model(run)(sources) == pprlib.load_model(run / "model")(sources) == expected
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(["", *sources]).encode("utf-16")))
    )
    assert main(["generate", str(run)]) == 0 and capsys.readouterr().out.splitlines() == ["", *expected]

    (tmp_path / "in.csv").write_text("\n".join(["Text", *sources, "=1+1"]))
    command = ["generate", str(run), str(tmp_path / "in.csv"), "--output", str(tmp_path / "out.csv")]
    assert main(command) == 0 and main(command) == 1  # it won't overwrite
    *found, formula = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert [row["prediction"] for row in found] == expected and formula["source"] == "'=1+1"
    card = (run / "model/README.md").read_text()
    assert "trained with PPR" in card and "'Why not '" in card and str(tmp_path.parent) not in card


def test_loading_a_run_executes_no_code_from_it(run, tmp_path):
    model, trap = run / "model", f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert not list(run.rglob("*.bin"))
    (model / "custom_generate").mkdir()
    for name in ("custom_generate/generate.py", "own.py"):
        (model / name).write_text(trap)
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = dict.fromkeys(["AutoConfig", "AutoModelForSeq2SeqLM"], "own.Own")
    (model / "config.json").write_text(json.dumps(config))
    assert len(pprlib.load_model(run)(["a b"])) == 1 and not (tmp_path / "ran").exists()
    (model / "model.safetensors").unlink()
    torch.save({}, model / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="safetensors"):
        pprlib.load_model(run)


def test_evaluate_repeats_the_runs_scores_and_compare_finds_a_known_lead(run, tiny, tmp_path, capsys):
    again = tmp_path / "again"
    asked = {name: tiny[name] for name in ("dataset", "scorer")} | {"output_dir": again}
    assert main(["evaluate", str(run), *flags(asked)]) == 0 and predictions(again) == predictions(run)
    better = [json.dumps(row | {"utility": row["utility"] + 0.25}) for row in reversed(predictions(run))]
    (again / "predictions.jsonl").write_text("\n".join(better))
    assert main(["compare", str(run), str(again)]) == 0
    assert capsys.readouterr().out.splitlines()[2].split()[-3:] == ["0.25"] * 3

    shutil.rmtree(again)
    assert main(["evaluate", str(run), *flags(asked | {"utility": "bleu"})]) == 0
    assert main(["compare", str(run), str(again)]) == 1 and "differ in utility" in capsys.readouterr().err


def test_the_interval_is_that_of_a_normal_mean():
    differences = torch.randn(400, generator=torch.Generator().manual_seed(0))
    mean, error = differences.mean().item(), 1.96 * differences.std().item() / 20
    assert paired_interval(differences.tolist()) == pytest.approx((mean - error, mean + error), abs=0.005)


@pytest.mark.parametrize(
    "code, message",
    [
        ("def score(s, c):\n    return 1 / 0", "mine.py, line 2: ZeroDivisionError"),
        ("def score(s, c:", "mine.py, line 1"),
        ("import missing_library", "mine.py, line 1: ModuleNotFoundError"),
        ("def scores(s, c): pass", "Did you mean 'scores'"),
        ("def score(s): pass", "two lists"),
    ],
)
def test_a_mistake_in_the_users_file(tiny, tmp_path, capsys, code, message):
    (tmp_path / "mine.py").write_text(code)
    assert main(["train", *flags(tiny | {"utility": f"{tmp_path}/mine.py:score"})]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "arguments, status, message",
    [
        (["train", "--help"], 0, "--" + NAMES[-1].replace("_", "-")),
        (["train", "--max-step", "3"], 2, "Did you mean --max-steps?"),
        (["train", "--max-steps", "many"], 1, "whole number"),
        ([], 2, "COMMAND"),
    ],
)
def test_help_and_typing_mistakes_load_no_torch(arguments, status, message):
    command = [sys.executable, "-X", "importtime", "-m", "pprlib", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and message in done.stdout + done.stderr
    assert "Traceback" not in done.stderr and " torch" not in done.stderr


def test_a_run_is_a_model_and_knows_its_own_rows(saved, rows, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / r"$\bad$.py").write_text(TRL_REWARD)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"dataset": "a.jsonl", "utility": r"$\bad$.py:reward", "beam_sizes": 1}
    for model, folder in [(saved("t5"), "first"), ("first", "second")]:
        asked = {"model": model, "output_dir": folder, "max_steps": 2, "max_new_tokens": 3, "train_size": 11}
        assert main(["train", *flags(data | asked)]) == 0
    assert main(["evaluate", "second", *flags(data)]) == 0
    assert "trained on 11 of these 24 rows" in capsys.readouterr().err


def test_a_model_on_the_hub_can_be_evaluated(downloaded, data_folder, capsys):
    asked = {"dataset": data_folder, "utility": "chrf", "beam_sizes": 1}
    assert main(["evaluate", downloaded("google-t5/t5-small"), *flags(asked)]) == 0
    assert "chrf on 4 test examples" in capsys.readouterr().err
