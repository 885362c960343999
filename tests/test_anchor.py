from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tiny import tiny_model, tiny_tokenizer, weights
from transformers import Trainer, TrainerCallback

from pprlib import BRIOTrainer, MRTTrainer, PPRTrainer
from pprlib.generation.loading import load_generator
from pprlib.losses.edges import Group, likelihood
from pprlib.training.anchoring import Anchor, loss_and_divergence

pytestmark = pytest.mark.usefixtures("default_kernel")


@pytest.mark.parametrize("fast", [True, False])
def test_the_divergence_is_torchs_over_each_distinct_prefix(family, device, fast):
    model, start = (tiny_model(family, 1).to(device) for _ in range(2))
    anchor = Anchor(model)
    for weight, later in zip(model.parameters(), tiny_model(family, 0).parameters(), strict=True):
        weight.data.copy_(later)
    generator = load_generator(model, tiny_tokenizer(), fast=fast)
    batch, first, second = generator.encode([{"source": "a b c"}]), (5, 6, 7, 1), (5, 8, 1)
    terms = [likelihood([first]), likelihood([second]), likelihood([(9, 9)], weight=0)]
    _, found = loss_and_divergence(generator, batch, [Group([first, second])], terms, anchor)

    def rows(one):
        a, b = (
            one(batch.input_ids, labels=torch.tensor([t], device=device)).logits[0] for t in (first, second)
        )
        return torch.cat([a, b[2:]]).log_softmax(-1)  # the second shares its first two nodes

    expected = F.kl_div(rows(start).detach(), rows(model), log_target=True, reduction="batchmean")
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    learnt = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [torch.autograd.grad(value, learnt) for value in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind, light", [(PPRTrainer, 1e-3), (BRIOTrainer, 1e-3), (MRTTrainer, 1e-6)])
def test_a_heavier_anchor_keeps_the_model_nearer_the_end_of_its_warm_up(make, kind, light):
    moved = []
    for weight in (light, 100):
        trainer = make(kind=kind, kl_weight=weight, max_steps=30, mle_warmup_steps=5, logging_steps=1)
        trainer.train()
        moved.append([entry["kl"] for entry in trainer.state.log_history if "kl" in entry])
    assert len(moved[0]) == 25 and moved[0][0] == pytest.approx(0, abs=1e-6)
    assert moved[1][-1] < moved[0][-1] / 3


def test_without_a_weight_there_is_no_second_model(make, monkeypatch):
    monkeypatch.delattr("pprlib.training.exploring.Anchor")
    trainer = make(kl_weight=0, logging_steps=1)
    trainer.train()
    assert "utility" in trainer.state.log_history[-2] and "kl" not in trainer.state.log_history[-2]


@pytest.mark.parametrize("step", [2, 4, 6])
def test_a_resumed_run_has_the_same_anchor_and_samples(make, tmp_path, step):
    settings = {"max_steps": 8, "mle_warmup_steps": 4, "kl_weight": 5, "explore": "sample"}
    settings |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": None}
    unbroken, resumed = (make(tiny_model("t5", dropout=0.1), **settings) for _ in range(2))
    unbroken.train()
    resumed.train(resume_from_checkpoint=tmp_path / f"checkpoint-{step}")
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=1e-6, rtol=0)


class Weights(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.seen.append(torch.cat([weight.detach().flatten() for weight in model.parameters()]))

    on_train_begin = on_pre_optimizer_step = on_step_end


@pytest.mark.parametrize("recipe", ["anchored", "paper"])
def test_the_default_recipe_explores_from_the_mean_of_its_warm_up(make, recipe):
    trainer = make(recipe=recipe, kl_weight=1, max_steps=3, mle_warmup_steps=2, gradient_accumulation_steps=2)
    trainer.add_callback(watch := Weights())
    trainer.train()
    start, _, first, _, second, exploring, _ = watch.seen
    expected = (start + 9 * first + 45 * second) / 55 if recipe == "anchored" else second
    torch.testing.assert_close(exploring, expected, atol=1e-6, rtol=1e-6)
    assert (first - second).abs().max() > 1e-3


def test_the_warm_up_competes_for_best_with_its_mean(make, rows, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": None}
    trainer = make(recipe="anchored", max_steps=3, mle_warmup_steps=2, eval_dataset=rows, **saving)
    trainer.add_callback(watch := Weights())
    trainer.train()
    saved = make(load_generator(tmp_path / "checkpoint-2").model, recipe="anchored")
    start, _, first, _, second, *_ = watch.seen
    found = torch.cat([weight.detach().flatten() for weight in saved.model.parameters()])
    torch.testing.assert_close(found, (start + 9 * first + 45 * second) / 55, atol=1e-6, rtol=1e-6)
    logged = next(line for line in trainer.state.log_history if line["step"] == 2 and "eval_loss" in line)
    assert logged["eval_loss"] == pytest.approx(saved.evaluate(rows)["eval_loss"])


def test_a_checkpoint_with_the_warm_ups_last_weights_goes_on_from_their_mean(make, tmp_path, monkeypatch):
    settings = {"recipe": "anchored", "mle_warmup_steps": 2, "save_strategy": "steps", "save_steps": 2}
    earlier, resumed = make(**settings), make(**settings)
    monkeypatch.setattr(
        earlier, "_maybe_log_save_evaluate", partial(Trainer._maybe_log_save_evaluate, earlier)
    )
    earlier.train()
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    unbroken = make(**settings)
    unbroken.train()
    for other in (earlier, resumed):
        torch.testing.assert_close(weights(other), weights(unbroken), atol=0, rtol=0)
