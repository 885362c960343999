"""T5's huge embeddings are frozen where training would hardly change them."""

import json

import pytest
import torch
from tiny import QUIET, huge_model, share_of_a, tiny_tokenizer
from transformers import TrainerCallback

from pprlib import GRPOTrainer, MBRPGTrainer, MLETrainer, PPRTrainer
from pprlib.training import freezing, pace
from pprlib.training.checkpoints import SEAL

SAVING = {"max_steps": 8, "save_strategy": "steps", "save_steps": 2, "save_total_limit": None}


@pytest.fixture
def build(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "NEW_TASK", 100.0)

    def trainer(kind=MLETrainer, model=None, given=None, **settings):
        config = kind.config_class(
            **QUIET | {"output_dir": str(tmp_path), "max_steps": 4, "use_cpu": True} | settings
        )
        given = {"processing_class": tiny_tokenizer()} | (given or {})
        return kind(model or huge_model(), config, train_dataset=rows, utility=share_of_a, **given)

    return trainer


def unmoved(trainer):
    start = {name: weight.detach().clone() for name, weight in trainer.model.named_parameters()}
    trainer.train()
    return [name for name, weight in trainer.model.named_parameters() if torch.equal(weight, start[name])]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kind": PPRTrainer},
        {"kind": GRPOTrainer},
        {"kind": MBRPGTrainer, "select": False, "recipe": "anchored"},
        {"fast": False},
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
    ],
)
@pytest.mark.parametrize("tied", [True, False])
def test_all_but_the_embeddings_train(build, tied, settings):
    trainer = build(model=huge_model(tied), **settings)
    assert unmoved(trainer) == ["shared.weight"]
    assert all(weight.requires_grad for weight in trainer.model.parameters())


def test_the_weights_are_those_of_a_model_that_its_user_froze(build):
    (theirs := huge_model()).shared.weight.requires_grad_(False)
    build(PPRTrainer, theirs).train()
    (ours := build(PPRTrainer)).train()
    torch.testing.assert_close(ours.model.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert not theirs.shared.weight.requires_grad


@pytest.mark.parametrize("settings", [{"learning_rate": 5e-4}, {"recipe": "paper"}, {"weight_decay": 0.1}])
def test_a_users_settings_train_them(build, settings):
    assert not unmoved(build(**settings))


def test_a_users_optimizer_trains_them(build):
    model = huge_model()
    assert not unmoved(
        build(model=model, given={"optimizers": (torch.optim.AdamW(model.parameters()), None)})
    )


def test_small_embeddings_train(build):
    assert not unmoved(build(model=huge_model(size=1.0)))


def test_a_new_task_trains_them(build, monkeypatch):
    monkeypatch.setattr(pace, "NEW_TASK", 1.0)
    assert not unmoved(build())


def test_an_added_token_trains_them(build):
    model, tokenizer = huge_model(), tiny_tokenizer()
    tokenizer.add_tokens(["{"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert not unmoved(build(model=model, given={"processing_class": tokenizer}))


def test_a_stopped_run_leaves_them_trainable_and_a_second_one_freezes_them_again(build):
    trainer, seen = build(), []

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            seen.append(model.shared.weight.requires_grad)
            raise KeyboardInterrupt

    trainer.add_callback(Stop())
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        seen.append(trainer.model.shared.weight.requires_grad)
    assert seen == [False, True, False, True]


@pytest.mark.parametrize("stop", [2, 6])  # in the warm-up, and after it
def test_a_resumed_run_keeps_them_frozen(build, tmp_path, monkeypatch, stop):
    (whole := build(PPRTrainer, **SAVING)).train()
    monkeypatch.setattr(freezing, "HUGE", 100.0)
    (resumed := build(PPRTrainer, **SAVING)).train(tmp_path / f"checkpoint-{stop}")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_does_not_say_goes_on_training_them(build, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(freezing, "HUGE", 100.0)
        (whole := build(PPRTrainer, **SAVING)).train()
    notes = json.loads((seal := tmp_path / "checkpoint-2" / SEAL).read_text())
    del notes["frozen_embeddings"]
    seal.write_text(json.dumps(notes))
    (resumed := build(PPRTrainer, **SAVING)).train(seal.parent)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
