import pytest
import torch
from tiny import QUIET, share_of_a, tiny_model, weights
from transformers import TrainerCallback, TrainingArguments

from pprlib import BRIOTrainer, MLEConfig, MLETrainer, MRTTrainer, PPRConfig, PPRTrainer, Sari
from pprlib.losses import ppr

pytestmark = pytest.mark.usefixtures("default_kernel")


@pytest.mark.parametrize("sign", [1, -1])
def test_the_hinge_alone_learns_a_toy_utility_unless_its_sign_is_flipped(make, rows, monkeypatch, sign):
    if sign < 0:
        hinge = ppr.hinge
        monkeypatch.setattr(ppr, "hinge", lambda better, worse, *rest: hinge(worse, better, *rest))
    alone = {"reference_weight": 0, "pseudo_reference_weight": 0, "mle_warmup_steps": 0}
    trainer = make("marian", eval_dataset=rows, max_steps=40, num_beams=24, max_new_tokens=3, **alone)
    assert trainer.evaluate()["eval_utility"] < 0.2
    trainer.train()
    learned = trainer.evaluate()["eval_utility"]
    assert learned > 0.9 if sign > 0 else learned < 0.2


@pytest.mark.parametrize("kind", [MRTTrainer, BRIOTrainer])
def test_the_baselines_learn_a_toy_utility_after_a_warm_up(make, rows, kind):
    settings = {"max_steps": 45, "mle_warmup_steps": 5, "num_beams": 24, "max_new_tokens": 3}
    data = [row | {"references": ["a b", "c a", "b c"]} for row in rows]  # imitating these scores 1/3 at best
    settings["recipe"] = "paper"  # the default one would demote "a a a" as a repeat
    trainer = make("marian", kind=kind, data=data, eval_dataset=rows, reference_weight=0, **settings)
    trainer.train()
    assert trainer.evaluate()["eval_utility"] > 0.9


@pytest.mark.parametrize("kind", [PPRTrainer, MRTTrainer, BRIOTrainer])
def test_a_penalty_on_cut_candidates_teaches_the_model_to_end(make, rows, kind):
    def longer(sources, candidates):
        return [len(text.split()) / 3 for text in candidates]

    data = [row | {"references": ["a", "b c", "c a b c"]} for row in rows]
    settings = {
        "max_steps": 40,
        "mle_warmup_steps": 10,
        "num_beams": 24,
        "max_new_tokens": 3,
        "reference_weight": 0,
        "recipe": "paper",
    }
    lengths = []
    for penalty in (0, 2):
        trainer = make("marian", longer, data, rows, kind, missing_eos_penalty=penalty, **settings)
        trainer.train()
        lengths.append(trainer.evaluate()["eval_length"])
    assert lengths[0] == 3 and lengths[1] <= 2  # two words and EOS are the longest output that ends


def test_fast_and_plain_training_reach_the_same_weights(make, family):
    trainers = [
        make(family, fast=fast, optim="sgd", learning_rate=0.1, mle_warmup_steps=1) for fast in (True, False)
    ]
    start = weights(trainers[0])
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*map(weights, trainers), atol=1e-5, rtol=0)
    assert (weights(trainers[0]) - start).abs().max() > 1e-3


def test_another_family_trains_by_the_plain_recipe(make, caplog):
    trainer = make(tiny_model("pegasus"))
    start = weights(trainer)
    trainer.train()
    assert not torch.equal(start, weights(trainer)) and caplog.text.count("plain recipe") == 1


def test_mle_lowers_the_loss(saved, rows, tmp_path, family):
    args = MLEConfig(str(tmp_path), max_steps=15, learning_rate=3e-3, **QUIET)
    trainer = MLETrainer(saved(family), args, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.1


def test_warm_up_comes_first_and_then_the_log_shows_the_candidates(make):
    trainer = make(mle_warmup_steps=2, logging_steps=1)
    trainer.train()
    figures = {"utility", "copy_rate", "length", "distinct_candidates"}
    assert [figures <= set(entry) for entry in trainer.state.log_history[:4]] == [False, False, True, True]


def test_the_utility_sees_the_users_text_and_columns_and_no_references_are_needed(make):
    seen = set()

    def spy(sources, candidates, note):
        seen.update(zip(sources, (n["id"] for n in note), strict=True))
        return share_of_a(sources, candidates)

    make(utility=spy, data=[{"source": "Șeful {name}", "note": {"id": 7}}] * 4, mle_warmup_steps=1).train()
    assert seen == {("Șeful {name}", 7)}


@pytest.mark.parametrize(
    "settings", [{}, {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}]
)
def test_the_best_checkpoint_by_validation_utility_is_kept(make, rows, settings):
    snapshots = {}

    def best_at_step_4(sources, candidates):
        return [float(len(snapshots) == 4)] * len(sources)

    class Snapshot(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            snapshots[state.global_step] = weights(trainer)

    trainer = make(
        utility=best_at_step_4,
        recipe="paper",  # by score alone: a tiny random model's text is never sound
        eval_dataset=rows,
        max_steps=8,
        save_strategy="steps",
        save_steps=2,
        **settings,
    )
    trainer.add_callback(Snapshot())
    trainer.train()
    assert torch.equal(weights(trainer), snapshots[4]) and not torch.equal(snapshots[4], snapshots[8])


@pytest.mark.parametrize("step", [6, 8])  # an epoch is 6 steps
def test_resuming_in_the_second_epoch_gives_the_same_weights(make, rows, tmp_path, step):
    data = [row | {"references": [*row["references"], "a b"]} for row in rows]
    settings = {
        "max_steps": 10,
        "save_strategy": "steps",
        "save_steps": 2,
        "save_total_limit": None,
        "data": data,
    }
    unbroken = make(tiny_model("t5", dropout=0.1), **settings)
    unbroken.train()
    resumed = make(tiny_model("t5", dropout=0.1), **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", [PPRTrainer, MRTTrainer, BRIOTrainer])
def test_accumulation_is_one_batch(make, kind):
    settings = {"model": "marian", "kind": kind, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.02}
    settings |= {"mle_warmup_steps": 1, "utility": lambda s, c: [len(t) + t.count("b") for t in c]}
    whole = make(**settings)
    halves = make(per_device_train_batch_size=2, gradient_accumulation_steps=2, **settings)
    start = weights(whole)
    whole.train(), halves.train()
    torch.testing.assert_close(weights(whole), weights(halves), atol=1e-5, rtol=0)
    assert (weights(whole) - start).abs().max() > 1e-3


def test_bf16(make, family, device):
    trainer = make(family, bf16=True, use_cpu=device == "cpu", mle_warmup_steps=0, max_steps=2)
    start, kinds = {name: weight.clone() for name, weight in trainer.model.named_parameters()}, set()
    trainer.model.lm_head.register_forward_hook(
        lambda _, args, out: kinds.add((out.dtype, out.requires_grad))
    )
    trainer.train()
    assert {(torch.bfloat16, True), (torch.bfloat16, False)} <= kinds
    matrices = {name: w for name, w in trainer.model.named_parameters() if w.requires_grad and w.dim() == 2}
    assert all(
        weight.isfinite().all() and not torch.equal(weight, start[name]) for name, weight in matrices.items()
    )


def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(make, tmp_path):
    class Ruin(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                model.lm_head.weight.data.fill_(torch.nan)

    trainer = make(mle_warmup_steps=3, save_strategy="steps", save_steps=2)
    trainer.add_callback(Ruin())
    with pytest.raises(FloatingPointError, match="step 3"):
        trainer.train()
    assert weights(make(type(trainer.model).from_pretrained(tmp_path / "checkpoint-2"))).isfinite().all()


def test_a_bad_score_stops_before_the_update(make):
    trainer = make(
        utility=lambda s, c: [0.0 if a == b else torch.nan for a, b in zip(s, c, strict=True)],
        mle_warmup_steps=0,
    )
    start = weights(trainer)
    with pytest.raises(ValueError, match="returned nan"):
        trainer.train()
    assert torch.equal(start, weights(trainer))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"utility": None}, "needs utility="),
        ({"utility": lambda s, c: [1]}, "returned 1 scores for 2"),
        ({"utility": lambda s, c, topic: topic}, "'topic' column"),
        ({"data": []}, "no examples"),
        ({"data": [{"text": "a"}]}, "train_dataset, row 0"),
        ({"num_beams": 1}, "num_beams must be at least 2"),
        ({"mle_warmup_steps": 4}, "would leave no others"),
        ({"pairs": "some"}, "dominate"),
        ({"ranking_weight": 0, "reference_weight": 0, "pseudo_reference_weight": 0}, "nothing to learn"),
        ({"fp16": True}, "T5 overflows"),
    ],
)
def test_mistakes_are_refused_before_training(make, settings, message):
    with pytest.raises(ValueError, match=message):
        make(**settings)


def test_wrong_config_and_missing_references(saved, rows, tmp_path):
    with pytest.raises(TypeError, match=PPRConfig.__name__):
        PPRTrainer(saved("t5"), TrainingArguments(str(tmp_path)), train_dataset=rows, utility=share_of_a)
    with pytest.raises(ValueError, match="MLE needs references"):
        MLETrainer(saved("t5"), MLEConfig(str(tmp_path)), train_dataset=[{"source": "a"}])


def test_a_class_or_a_function_of_one_text_is_named(make):
    with pytest.raises(TypeError, match=r"Sari\(\)"):
        make(utility=Sari)
    with pytest.raises(AttributeError, match="gets a list of sources"):
        make(utility=lambda source, candidate: len(candidate.split()))
