"""The quicker pace of a T5 on a task that is new to it."""

import json
import math

import pytest
import torch
from tiny import QUIET, share_of_a, tiny_model, tiny_tokenizer
from transformers import TrainerCallback

from pprlib import MBRPGTrainer, MLETrainer, PPRTrainer
from pprlib.training import pace
from pprlib.training.checkpoints import SEAL

pytestmark = pytest.mark.usefixtures("default_kernel")


@pytest.fixture
def build(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "NEW_TASK", 1.0)  # far under a random model's loss

    def trainer(kind=MLETrainer, family="t5", data=rows, given=None, seed=0, **settings):
        settings = QUIET | {"output_dir": str(tmp_path), "max_steps": 1} | settings
        return kind(
            tiny_model(family, sharp=False, dropout=0.3),
            kind.config_class(seed=seed, **settings),
            train_dataset=data,
            utility=share_of_a,
            processing_class=tiny_tokenizer(),
            **given or {},
        )

    return trainer


def first_moves(trainer):
    """Each tensor's size, and its largest move in the first step, which under Adam is its learning rate."""
    start = {name: weight.detach().clone() for name, weight in trainer.model.named_parameters()}
    moves = {}

    class Measure(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            for name, weight in model.named_parameters():
                moves[name] = (
                    start[name].pow(2).mean().sqrt().item(),
                    (weight - start[name]).abs().max().item(),
                )
            control.should_training_stop = True

    trainer.add_callback(Measure())
    trainer.train()
    return moves.values()


def has_one_rate(trainer):
    moves = [move for _, move in first_moves(trainer) if move]
    return max(moves) < 1.05 * min(moves)


@pytest.mark.parametrize("kind", [MLETrainer, PPRTrainer])
def test_each_tensor_moves_in_proportion_to_its_size(build, kind):
    trainer = build(kind, max_steps=4, logging_steps=1)
    for size, move in first_moves(trainer):
        wanted = 2e-3 * min(max(size, 1 / 32), 2)
        assert wanted / math.sqrt(2) * 0.99 < move < wanted * math.sqrt(2) * 1.01
    assert trainer.state.log_history[0]["learning_rate"] == 5e-4


def test_exploring_goes_back_to_one_rate_and_halves_it(build):
    trainer, rates = build(PPRTrainer, max_steps=4, mle_warmup_steps=2), []

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **kwargs):
            rates.append({group["lr"] for group in optimizer.param_groups})

    trainer.add_callback(Watch())
    trainer.train()
    assert len(rates[0]) > 2 and rates[1] == rates[0] and rates[2] == {2.5e-4}


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 5e-4},
        {"recipe": "paper"},
        {"family": "marian"},
        {"given": {"optimizer_cls_and_kwargs": (torch.optim.AdamW, {"lr": 1e-3, "weight_decay": 0})}},
        {"kind": PPRTrainer, "mle_warmup_steps": 0},
    ],
)
def test_other_runs_keep_their_optimizer(build, settings):
    trainer = build(**settings)
    trainer.train()
    assert len({group["initial_lr"] for group in trainer.optimizer.param_groups}) == 1


def test_a_task_that_the_model_knows_keeps_one_rate(build, monkeypatch):
    monkeypatch.setattr(pace, "NEW_TASK", 100.0)
    assert has_one_rate(build())


def test_rows_with_no_references_keep_one_rate_whatever_the_validation_rows_have(build, rows):
    bare = [{"source": row["source"]} for row in rows]
    trainer = build(PPRTrainer, data=bare, given={"eval_dataset": rows}, max_steps=4, mle_warmup_steps=2)
    assert has_one_rate(trainer)


def test_validation_rows_decide_since_training_pairs_may_be_noisy(build, rows, monkeypatch):
    monkeypatch.setattr(
        pace, "reference_loss", lambda _, some: 9.0 if some[0]["source"] != "Why not" else 0.0
    )
    assert not has_one_rate(build())
    assert has_one_rate(build(given={"eval_dataset": [{"source": "Why not", "references": ["b a"]}]}))


@pytest.mark.parametrize("kind, more", [(MLETrainer, {}), (MBRPGTrainer, {"select": False, "lookahead": 1})])
def test_dropout_begins_when_rows_come_round_again(build, rows, kind, more):
    def weights(steps, seed):
        trainer = build(
            kind, data=rows[:8], max_steps=steps, seed=seed, data_seed=0, recipe="anchored", **more
        )
        trainer.train()
        return torch.cat([weight.flatten() for weight in trainer.model.parameters()])

    assert torch.equal(weights(2, seed=1), weights(2, seed=2))  # eight rows make two steps
    assert not torch.equal(weights(3, seed=1), weights(3, seed=2))


@pytest.mark.parametrize("kind", [MLETrainer, PPRTrainer])
@pytest.mark.parametrize("stop", [3, 9])  # in the first pass and the warm-up, and after them
def test_a_resumed_run_keeps_its_pace(build, tmp_path, monkeypatch, kind, stop):
    settings = {
        "kind": kind,
        "max_steps": 12,
        "save_strategy": "steps",
        "save_steps": 3,
        "save_total_limit": None,
    }
    (whole := build(**settings)).train()
    monkeypatch.setattr(pace, "NEW_TASK", 100.0)
    (resumed := build(**settings)).train(tmp_path / f"checkpoint-{stop}")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_with_no_factors_goes_on_with_one_rate(build, tmp_path, monkeypatch):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    monkeypatch.setattr(pace, "NEW_TASK", 100.0)
    (whole := build(**settings)).train()
    seal = tmp_path / "checkpoint-2" / SEAL
    seal.write_text(json.dumps({k: v for k, v in json.loads(seal.read_text()).items() if k != "rate_scales"}))
    monkeypatch.setattr(pace, "NEW_TASK", 1.0)
    (resumed := build(**settings)).train(seal.parent)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
