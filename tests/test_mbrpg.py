import copy
import gc
import math
import random

import pytest
import torch
from tiny import WORDS, tiny_model, tiny_tokenizer
from transformers import TrainerCallback

from pprlib import MBRPGConfig, MBRPGTrainer
from pprlib.mbrpg import trainer as module
from pprlib.mbrpg.credit import adam_direction, slopes
from pprlib.mbrpg.planning import Planner
from pprlib.mbrpg.selector import auc, draw, extremity
from pprlib.training.references import reference_losses, reference_nll

pytestmark = pytest.mark.usefixtures("default_kernel")


def pairs(count, seed):
    """A true pair has the same words on both sides."""
    chance = random.Random(seed)
    sources = [" ".join(chance.sample(WORDS[:17], 3)) for _ in range(count)]
    return [{"source": text, "references": [text]} for text in sources]


GOLD = pairs(32, seed=1)


@pytest.fixture
def make(saved, tmp_path):
    def trainer(data=None, gold=GOLD, model=None, **settings):
        defaults = {
            "max_steps": 3,
            "mle_warmup_steps": 1,
            "branches": 3,
            "lookahead": 2,
            "learning_rate": 3e-3,
        }
        defaults |= {"per_device_train_batch_size": 4, "save_strategy": "no", "disable_tqdm": True}
        args = MBRPGConfig(str(tmp_path), selector_model=saved("bert"), **defaults | settings)
        data = data or pairs(96, seed=0)
        model = model or tiny_model("t5", sharp=False, dropout=0.1)
        return MBRPGTrainer(
            model, args, train_dataset=data, eval_dataset=gold, processing_class=tiny_tokenizer()
        )

    return trainer


def everything(optimizer):
    """All weights and all of the optimizer's state, in one vector."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    parts = [part for weight in weights for part in (weight, *optimizer.state.get(weight, {}).values())]
    return torch.cat([part.detach().cpu().flatten() for part in parts])


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("credit", ["batch", "pair"])
def test_branches_start_alike_and_exactly_the_best_is_kept(make, monkeypatch, credit, warmup, device):
    winners, plan = [], Planner.plan

    def watched(self, branches, grow):
        start, ends = everything(self.optimizer), []

        def watched_grow(branch):
            assert torch.equal(everything(self.optimizer), start)
            reward = grow(branch)
            ends.append(everything(self.optimizer))
            return reward

        rewards = plan(self, branches, watched_grow)
        winners.append(rewards.index(max(rewards)))
        assert [torch.equal(everything(self.optimizer), end) for end in ends] == [
            r == max(rewards) for r in rewards
        ]
        kept.append(ends[winners[-1]])
        return rewards

    kept = []
    monkeypatch.setattr(Planner, "plan", watched)
    trainer = make(credit=credit, max_steps=12, mle_warmup_steps=warmup, use_cpu=device == "cpu")
    trainer.train()
    assert set(winners) == {0, 1, 2} and torch.equal(everything(trainer.optimizer), kept[-1])
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {12 * 2}


def test_one_branch_of_one_step_without_scaling_is_ltsl(make, monkeypatch):
    """LTSL as a plain loop on `transformers`' own loss, given the same pairs and the same coins."""
    coins, data, model = [], pairs(12, seed=0), tiny_model("t5", sharp=False)
    monkeypatch.setattr(module, "draw", lambda *args: coins.append(draw(*args)) or coins[-1])
    settings = {"branches": 1, "lookahead": 1, "reward_scaling": False, "mle_warmup_steps": 0, "optim": "sgd"}
    settings |= {"lr_scheduler_type": "constant", "learning_rate": 0.1, "max_grad_norm": 0, "use_cpu": True}
    settings |= {"prefix": "", "per_device_train_batch_size": 2}  # so four pairs are offered
    trainer = make(
        data,
        model=copy.deepcopy(model),
        train_sampling_strategy="sequential",
        selector_learning_rate=0.01,
        **settings,
    )
    selector, tokenizer = copy.deepcopy(trainer._agent.selector), tiny_tokenizer()
    trainer.train()

    def loss(rows):
        texts = [row["source"] for row in rows]
        return model(
            **tokenizer(texts, text_target=texts, return_tensors="pt", return_token_type_ids=False)
        ).loss

    sgd, adam = torch.optim.SGD(model.parameters(), 0.1), torch.optim.Adam(selector.parameters(), 0.01)
    for step, actions in enumerate(coins):
        batch, before = data[4 * step : 4 * step + 4], loss(GOLD).exp().item()
        loss([row for row, chosen in zip(batch, actions, strict=True) if chosen]).backward()
        sgd.step(), sgd.zero_grad()
        policy = torch.distributions.Bernoulli(logits=selector(trainer._states(batch)))
        (-(before - loss(GOLD).exp().item()) * policy.log_prob(actions.float()).mean()).backward()
        adam.step(), adam.zero_grad()
    assert len(coins) == 3 and selector.out.weight.abs().max() > 0.01
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    torch.testing.assert_close(trainer._agent.selector.state_dict(), selector.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("credit, steps", [("pair", 30), ("batch", 50)])
def test_with_half_the_pairs_shuffled_the_selector_prefers_the_true_half(make, credit, steps):
    data = pairs(400, seed=0)
    data[200:] = [
        row | {"references": other["references"]} for row, other in zip(data[200:], data, strict=False)
    ]
    settings = {"max_steps": steps, "branches": 4, "lookahead": 1, "selector_learning_rate": 0.01}
    trainer = make(data, credit=credit, model=tiny_model("t5", sharp=False), **settings)
    assert set(trainer.scored_pairs()["score"]) == {0.5}
    trainer.train()
    assert auc(trainer.scored_pairs()["score"][:], [True] * 200 + [False] * 200) > 0.9


def test_credit_is_each_pairs_gradient_along_adams_step(make):
    trainer = make(select=False, model=tiny_model("gated_t5", sharp=False))
    trainer.train()
    generator, rows, start = trainer._generator, pairs(6, seed=2), everything(trainer.optimizer)
    generator.model.eval()
    reference_nll(generator, GOLD)[0].sum().backward()
    direction = adam_direction(trainer.optimizer)
    found = slopes(direction, lambda: [nll for nll, _ in reference_losses(generator, rows)])
    for row, value in zip(rows, found, strict=True):
        gradients = torch.autograd.grad(reference_nll(generator, [row])[0].sum(), list(direction))
        exact = sum((g * d).sum() for g, d in zip(gradients, direction.values(), strict=True))
        assert abs(value - exact) < 0.02 * found.abs().max()
    assert torch.equal(everything(trainer.optimizer), start)


def test_memory_does_not_grow_with_the_branches():
    def peak(branches):
        weight, counts = torch.zeros(12345, requires_grad=True), []
        planner = Planner(torch.optim.Adam([weight]))

        def grow(branch):
            weight.grad = torch.ones_like(weight)
            planner.optimizer.step()
            counts.append(
                sum(type(one) is torch.Tensor and one.shape == weight.shape for one in gc.get_objects())
            )
            return branch

        gc.collect()
        planner.plan(branches, grow), planner.plan(branches, grow)
        return max(counts)

    assert (
        peak(2) == peak(6) == 1 + 3 * 3
    )  # a gradient; weights and two moments, live, at the start and at the best


def test_without_selection_every_pair_is_trained_on_and_no_gold_is_needed(make, monkeypatch):
    trainer, seen = make(pairs(21, seed=0), gold=None, select=False), []
    monkeypatch.setattr(trainer, "_update", lambda rows: seen.extend(rows) or 1.0)
    trainer.train()
    assert sorted(map(str, seen)) == sorted(map(str, pairs(21, seed=0)))


@pytest.mark.parametrize("credit", ["batch", "pair"])
def test_a_checkpoint_holds_the_selector_and_the_window(make, tmp_path, credit):
    class Stop(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            control.should_training_stop = True

    settings = {"max_steps": 8, "save_strategy": "steps", "save_steps": 5, "credit": credit, "gold": GOLD[:4]}
    unbroken = make(**settings | {"save_strategy": "no"})
    unbroken.train()
    stopped = make(**settings)
    stopped.add_callback(Stop())
    stopped.train()
    resumed = make(**settings)
    resumed.args.load_best_model_at_end = False
    resumed.train(resume_from_checkpoint=True)
    assert resumed._agent.window.recent == unbroken._agent.window.recent and len(resumed._agent.rounds) == 7
    assert torch.equal(everything(resumed._agent.optimizer), everything(unbroken._agent.optimizer))
    assert torch.equal(everything(resumed.optimizer), everything(unbroken.optimizer))


def test_bf16_and_fewer_pairs_than_batches(make):
    trainer = make(pairs(2, seed=0), bf16=True, credit="pair")
    trainer.train()
    assert all(math.isfinite(value) for one in trainer._agent.rounds for value in one["rewards"])


def test_a_selector_that_wants_nothing_still_selects_and_is_pushed_back():
    assert draw(torch.full((3,), -1e4), torch.Generator().manual_seed(0)).any()
    assert [extremity(torch.logit(torch.tensor([p]))).item() for p in (0.02, 0.5, 0.95)] == pytest.approx(
        [0.08, 0, 0.05], abs=1e-6
    )


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"gold": None}, "needs some gold pairs"),
        ({"gold": [{"source": "a"}]}, "needs some gold pairs"),
        ({"data": [{"source": "a"}]}, "retrieve_pairs"),
        ({"branches": 0}, "branches must be at least 1"),
        ({"fp16": True}, "bf16=True works"),
    ],
)
def test_mistakes(make, settings, message):
    with pytest.raises(ValueError, match=message):
        make(**settings)


def noisy(count, share):
    """Pairs of which the first `share` have another pair's reference."""
    rows, others = pairs(count, seed=2), pairs(count, seed=3)
    return [
        {**row, "references": others[n]["references"]} if n < share * count else row
        for n, row in enumerate(rows)
    ]


def test_sifting_trains_on_the_true_pairs_and_plans_nothing(make, monkeypatch, caplog):
    trainer, seen = make(noisy(200, 0.6), credit="gold", mle_warmup_steps=None, max_steps=8), []
    monkeypatch.setattr(trainer, "_update", lambda rows: seen.append(rows) or 0.0)
    monkeypatch.delattr(Planner, "plan")
    trainer.train()
    true = [row["references"] == [row["source"]] for batch in seen for row in batch]
    assert len(true) > 35 and sum(true) > 0.95 * len(true) and max(map(len, seen)) <= 6
    assert trainer.args.prefix == "" and "The selector keeps" not in caplog.text


@pytest.mark.parametrize("share, message", [(0, "nearly every pair"), (1, "hardly any pair")])
def test_a_selector_that_keeps_all_or_nothing_says_so_and_still_trains(make, caplog, share, message):
    trainer = make(noisy(200, share), credit="gold")
    assert message in caplog.text
    assert math.isfinite(trainer.train().training_loss)


def test_a_score_column_of_the_users_is_kept(make):
    scored = make([row | {"score": 7} for row in noisy(20, 0.5)], credit="gold").scored_pairs()
    assert set(scored["score_2"]) == {7} and max(scored["score"]) < 1
