"""Whatever stops a run, the same command finishes it as if nothing had."""

import errno
import json
import random
import signal
import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from tiny import flags, tiny_model, tiny_tokenizer

from pprlib import PPRConfig
from pprlib.__main__ import main
from pprlib.runs import data, results
from pprlib.runs.presets import PRESETS
from pprlib.training import budget, checkpoints, configs

pytestmark = pytest.mark.usefixtures("blank_pictures", "default_kernel")

KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from pprlib.__main__ import main
save = torch.save
def fatal(value, path):
    if "checkpoint-6" in str(path) and "optimizer" in str(path):
        open(path, "w").write("half a file")
        os.kill(os.getpid(), signal.SIGKILL)
    save(value, path)
torch.save = fatal
main(sys.argv[1:])
"""


@pytest.fixture
def command(tiny, tmp_path):
    tiny_model("t5", sharp=False, dropout=0.1).save_pretrained(tmp_path / "start")
    tiny_tokenizer().save_pretrained(tmp_path / "start")
    common = tiny | {"model": tmp_path / "start", "max_steps": 8, "batch_size": 3, "beam_sizes": 1}
    return lambda folder, **more: ["train", *flags(common | more | {"output_dir": tmp_path / folder})]


def assert_same_run(tmp_path, command, **more):
    assert main(command("run", **more)) == main(command("unbroken", **more)) == 0
    assert_same_results(tmp_path)


def stop_after(patch, step):
    def seal(folder, seal=checkpoints.seal, **notes):
        seal(folder, **notes)
        if folder.name == f"checkpoint-{step}":
            raise KeyboardInterrupt

    patch.setattr(checkpoints, "seal", seal)


def assert_same_results(tmp_path):
    folders = [tmp_path / "run", tmp_path / "unbroken"]
    torch.testing.assert_close(
        *(load_file(one / "model/model.safetensors") for one in folders), atol=1e-6, rtol=0
    )
    resumed, unbroken = (json.loads((one / "results.json").read_text()) for one in folders)
    assert resumed["resumed"] and "resumed" not in unbroken and resumed["steps"] == unbroken["steps"]
    losses = [
        [entry["eval_loss"] for entry in one["log"] if "eval_loss" in entry] for one in (resumed, unbroken)
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)  # the later steps too, whichever was best
    assert {path.name for path in folders[0].iterdir()} == {path.name for path in folders[1].iterdir()}


@pytest.mark.parametrize("method", ["ppr", "mbrpg"])
def test_a_kill_in_the_middle_of_a_checkpoint(command, tmp_path, capsys, method):
    own = {"method": method, "max_new_tokens": None}  # so the run fits its own limit
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *command("run", **own)], timeout=300)
    assert (
        done.returncode == -signal.SIGKILL and (tmp_path / f"run/checkpoints/{method}/checkpoint-6").is_dir()
    )
    assert main(command("run", seed=1, **own)) == 1 and "another seed" in capsys.readouterr().err
    assert_same_run(tmp_path, command, **own)
    assert "checkpoint-4" in capsys.readouterr().err


def test_a_run_keeps_its_defaults_when_they_change(command, tmp_path, monkeypatch):
    assert main(command("unbroken", batch_size=None)) == 0
    with monkeypatch.context() as patch:
        stop_after(patch, 6)
        assert main(command("run", batch_size=None)) == 130
    monkeypatch.setitem(PRESETS["quick"], "batch_size", 2)
    old = configs.defaults_of
    monkeypatch.setattr(configs, "defaults_of", lambda *args: old(*args) | {"kl_weight": 9})
    assert PPRConfig("x").kl_weight == 9
    assert main(command("run", batch_size=None)) == 0
    assert_same_results(tmp_path)


@pytest.mark.parametrize(("edition", "drills"), [(0, 0), (True, 786), (2, 1685)])  # as each was stored
def test_a_run_on_the_sample_keeps_the_rows_that_it_began_with(
    command, tmp_path, monkeypatch, edition, drills
):
    own = {"dataset": "sample", "method": "mle", "validation_size": 2, "test_size": 2}
    with monkeypatch.context() as patch:
        patch.setattr(data, "LATEST", edition)
        assert main(command("unbroken", **own)) == 0
        stop_after(patch, 4)
        assert main(command("run", **own)) == 130
    assert main(command("run", **own)) == 0
    assert_same_results(tmp_path)
    assert json.loads((tmp_path / "run/results.json").read_text())["data"]["train"]["rows"] == 329 + drills


@pytest.mark.parametrize("method", ["ppr", "mle"])
def test_minutes_become_steps_that_a_resumed_run_keeps(command, tmp_path, monkeypatch, method):
    ticks, timed = count(), {"method": method, "max_steps": None, "minutes": 1, "max_new_tokens": 4}
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    assert main(command("unbroken", **timed)) == 0
    record = json.loads((tmp_path / "unbroken/results.json").read_text())
    assert 25 <= record["steps"] <= 60  # a step takes two ticks, of which the budget counts one as its own
    checked = [int(entry["step"]) for entry in record["log"] if "eval_loss" in entry]
    with monkeypatch.context() as patch:
        stop_after(patch, checked[-3])
        assert main(command("run", **timed)) == 130
    ticks = count(step=1000)  # a far slower machine
    assert main(command("run", **timed)) == 0
    assert_same_results(tmp_path)

    warmup = record["method_settings"].get("mle_warmup_steps")
    in_steps = timed | {"minutes": None, "max_steps": record["steps"], "mle_warmup_steps": warmup}
    assert main(command("in_steps", **in_steps)) == 0
    log = json.loads((tmp_path / "in_steps/results.json").read_text())["log"]
    assert log[-2]["eval_loss"] == record["log"][-2]["eval_loss"]


def test_a_full_disk(command, tmp_path, capsys, monkeypatch):
    def seal(folder, seal=checkpoints.seal, **notes):
        if folder.name == "checkpoint-6":
            raise OSError(errno.ENOSPC, "No space left on device")
        seal(folder, **notes)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "seal", seal)
        assert main(command("run")) == 1 and "disk full" in capsys.readouterr().err
    assert checkpoints.last_whole_checkpoint(tmp_path / "run/checkpoints/ppr").name == "checkpoint-4"
    assert_same_run(tmp_path, command)


@pytest.fixture
def foreground():
    """Answer Ctrl-C, which a shell tells its background jobs to ignore."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_after_the_training_repeats_none_of_it(command, tmp_path, capsys, monkeypatch, foreground):
    both = {"method": "mbrpg+ppr", "ppr_steps": 4}
    with monkeypatch.context() as patch:
        patch.setattr(results, "decode_all", lambda *args: signal.raise_signal(signal.SIGINT))
        assert main(command("run", **both)) == 130 and "same command resumes" in capsys.readouterr().err
    assert_same_run(tmp_path, command, **both)


def zeroed(path):
    path.write_bytes(bytes(path.stat().st_size))


DAMAGE = [
    lambda folder: None,
    lambda folder: (folder / "pprlib.json").write_text(""),
    lambda folder: zeroed(folder / "model.safetensors"),
    lambda folder: zeroed(folder / "optimizer.pt"),
    lambda folder: (folder / "trainer_state.json").unlink(),
]


@pytest.mark.parametrize("seed", range(10))
def test_a_run_that_is_stopped_moved_and_damaged_ends_as_an_unbroken_one(
    command, tmp_path, monkeypatch, seed
):
    step, more = random.Random(seed).choice([2, 4, 6, 8]), {"seed": seed, "max_new_tokens": 4}
    with monkeypatch.context() as patch:
        stop_after(patch, step)
        assert main(command("elsewhere", **more)) == 130
    (tmp_path / "elsewhere").rename(tmp_path / "run")
    DAMAGE[seed % len(DAMAGE)](tmp_path / f"run/checkpoints/ppr/checkpoint-{step}")
    assert main(command("run", **more)) == main(command("unbroken", **more)) == 0
    folders = [tmp_path / "run", tmp_path / "unbroken"]
    torch.testing.assert_close(
        *(load_file(one / "model/model.safetensors") for one in folders), atol=0, rtol=0
    )
    resumed, unbroken = (json.loads((one / "results.json").read_text()) for one in folders)
    assert resumed["best_step"] == unbroken["best_step"]
    assert resumed["log"][-1]["train_loss"] == pytest.approx(unbroken["log"][-1]["train_loss"], rel=1e-4)


@pytest.mark.parametrize("change", ["metric", "best"])
def test_the_best_is_chosen_again_when_it_no_longer_stands(command, tmp_path, monkeypatch, capsys, change):
    def metric(body):
        (tmp_path / "u.py").write_text(
            f"def f(completions, trainer_state):\n    return [{body}] * len(completions)"
        )

    more = {"utility": f"{tmp_path}/u.py:f", "recipe": "paper", "max_new_tokens": 4}
    metric("100 - abs(trainer_state.global_step - 2)")
    with monkeypatch.context() as patch:
        stop_after(patch, 6)
        assert main(command("run", **more)) == 130
    if change == "metric":
        metric("trainer_state.global_step / 8")
    else:
        zeroed(tmp_path / "run/checkpoints/ppr/checkpoint-2/model.safetensors")
    assert main(command("run", **more)) == 0 and "scored again" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/results.json").read_text())["best_step"] == (
        8 if change == "metric" else 4
    )


def test_another_model_under_the_same_name_is_refused(command, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        stop_after(patch, 2)
        assert main(command("run", max_new_tokens=4)) == 130
    tiny_model("t5", seed=1, sharp=False).save_pretrained(tmp_path / "start")
    assert (
        main(command("run", max_new_tokens=4)) == 1
        and "another model (its contents" in capsys.readouterr().err
    )
