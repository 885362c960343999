"""What the default recipe takes from the data and the model."""

from dataclasses import replace

import pytest
from tiny import WORDS, share_of_a, tiny_model, tiny_tokenizer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from pprlib import BRIOConfig, PPRConfig, Sari, coverage, load_model
from pprlib.metrics.guards import Guarded, no_repeats
from pprlib.training.exploring import ExploringTrainer


def overlap(sources, candidates):
    return [
        len(set(s.split()) & set(c.split())) / len(set(f"{s} {c}".split()))
        for s, c in zip(sources, candidates, strict=True)
    ]


def unlike(sources, candidates):
    return [1 - value for value in overlap(sources, candidates)]


def test_a_setting_of_the_papers_loss_brings_the_papers_recipe():
    assert PPRConfig("x").kl_weight == BRIOConfig("x").kl_weight > 0
    for config in (PPRConfig("x", margin=0.5), BRIOConfig("x", ranking_weight=10)):
        assert (config.recipe, config.kl_weight, config.num_beams, config.mle_warmup_steps) == (
            "paper",
            0,
            16,
            0.2,
        )
    assert PPRConfig("x", margin=0.1, kl_weight=2).kl_weight == 2
    assert replace(PPRConfig("x"), seed=1).recipe == "anchored"


@pytest.mark.parametrize("utility, copies", [(overlap, True), (unlike, False)])
def test_with_no_references_the_model_learns_to_copy_only_if_that_helps(make, rows, utility, copies):
    trainer = make(
        utility=utility, data=[{"source": row["source"]} for row in rows], max_steps=10, logging_steps=1
    )
    trainer.train()
    assert ("utility" not in trainer.state.log_history[0]) == copies


def test_a_warm_up_that_is_spelt_out_copies_as_asked(make, rows, caplog):
    trainer = make(utility=unlike, data=[{"source": row["source"]} for row in rows], mle_warmup_steps=2)
    assert trainer.args.warmup_of(4) == 2 and "copies their source" in caplog.text


def test_the_limit_follows_the_references_and_plain_generate_agrees(make, tmp_path):
    data = [
        {"source": " ".join(WORDS[:14] * 20), "references": [" ".join(WORDS[n : n + 12] * 4)]}
        for n in range(4)
    ]
    trainer = make(
        tiny_model("t5", sharp=False), data=data, max_new_tokens=None, max_steps=1, learning_rate=0
    )
    assert trainer._generator.encode(data).limits == [49 * 3 // 2] * 4 and trainer.args.prefix == ""
    trainer.save_model(tmp_path / "model")
    model, tokenizer = (
        auto.from_pretrained(tmp_path / "model") for auto in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    plain = tokenizer.decode(
        model.generate(**tokenizer("a", return_tensors="pt"))[0], skip_special_tokens=True
    )
    assert load_model(tmp_path / "model")(["a"]) == [plain] and len(plain.split()) > 20


@pytest.mark.parametrize("reference, tidy", [("Why not ?", False), ("Why not?", True)])
def test_outputs_are_spaced_as_the_references_are(make, tmp_path, reference, tidy):
    tokenizer = tiny_tokenizer()
    tokenizer.init_kwargs["clean_up_tokenization_spaces"] = tokenizer.clean_up_tokenization_spaces = True
    (
        tokenizer.save_pretrained(tmp_path / "start"),
        tiny_model("t5", sharp=False).save_pretrained(tmp_path / "start"),
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "start")
    args = PPRConfig(str(tmp_path), max_steps=1)
    data = [{"source": "a", "references": [reference]}]
    ExploringTrainer(model, args, utility=share_of_a, train_dataset=data).save_model(tmp_path / "model")
    saved = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert saved.decode(saved(reference).input_ids, skip_special_tokens=True) == reference


@pytest.mark.parametrize("recipe", ["anchored", "paper"])
def test_looping_candidates_rank_last(make, monkeypatch, recipe):
    trainer, seen = make(recipe=recipe, max_steps=1, mle_warmup_steps=0, max_new_tokens=9), []
    found = trainer._generator.targets(["a a a a a a", "a b c", ""])
    monkeypatch.setattr(type(trainer._generator), "candidates", lambda *args, **more: [found] * 4)
    monkeypatch.setattr(
        trainer, "_terms", lambda groups, terms=trainer._terms: seen.extend(groups) or terms(groups)
    )
    trainer.train()
    loop, sound, empty = seen[0].utilities
    assert sound > max(loop, empty) if recipe == "anchored" else loop > sound > empty


def test_ties_get_a_notice(make, caplog):
    make(
        max_steps=10, mle_warmup_steps=0, utility=lambda s, c: [len(text) + text.count("b") for text in c]
    ).train()
    assert "same utility" not in caplog.text
    make(max_steps=10, mle_warmup_steps=0, utility=lambda s, c: [0] * len(c)).train()
    assert "In 100% of groups" in caplog.text and "partial credit" in caplog.text


def test_samples_teach_a_toy_utility(make, rows):
    settings = {
        "max_steps": 40,
        "num_beams": 24,
        "max_new_tokens": 3,
        "mle_warmup_steps": 0,
        "reference_weight": 0,
    }
    trainer = make("marian", eval_dataset=rows, explore="sample", **settings)
    assert trainer.evaluate()["eval_utility"] < 0.2
    trainer.train()
    assert trainer.evaluate()["eval_utility"] > 0.9


@pytest.mark.parametrize("utility", [Sari(), [share_of_a, Sari()], Guarded(Sari(), no_repeats)])
def test_a_metric_that_lacks_references_in_a_late_row_is_refused(make, rows, utility):
    with pytest.raises(ValueError, match="Sari needs references .* 1 of the 25 rows of train_dataset"):
        make(utility=utility, data=[*rows, {"source": "a b"}])


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"utility": [share_of_a, coverage]}, "coverage needs a 'concepts' column"),
        ({"utility": [share_of_a, overlap], "reward_weights": [1]}, "a finite weight for each"),
        ({"utility": []}, "at least one utility"),
        ({"minutes": 1}, "can't go with max_steps"),
        ({"minutes": 0, "max_steps": -1}, "minutes must be at least"),
        ({"explore": "samples"}, "Did you mean 'sample'"),
        ({"kl_weight": float("nan")}, "kl_weight must be at least 0"),
    ],
)
def test_mistakes(make, settings, message):
    with pytest.raises(ValueError, match=message):
        make(**settings)


def test_an_implied_recipe_is_announced(caplog):
    PPRConfig("x", recipe="paper", margin=2.0)
    assert "selects" not in caplog.text
    PPRConfig("x", margin=2.0)
    assert "margin selects recipe='paper'" in caplog.text
