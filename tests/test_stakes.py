"""The warm-up weighs a reference's tokens by what they are worth to the utility."""

import json

import pytest
import torch
from tiny import tiny_model, tiny_tokenizer

from pprlib import BRIOTrainer, PPRTrainer, coverage
from pprlib.generation.loading import load_generator
from pprlib.metrics.weighted import Weighted
from pprlib.training.stakes import gives_stakes, spans_of, token_weights, weights_of

ROWS = [{"source": f"{word} a", "references": [f"b {word} c d"], "concepts": [word]} for word in "efgh"]
# Only the second token has a stake: 4 times the mean, beside three floors of 1/4. They average 19/16.
WEIGHTS = [4 / 19, 64 / 19, 4 / 19, 4 / 19, 1]


@pytest.fixture
def generator():
    return load_generator(tiny_model("t5", sharp=False), tiny_tokenizer(), prefix="")


def weights(generator, utility, row):
    tokens = generator.targets(row["references"]) or [()]
    return token_weights(generator, utility, [row], tokens)[0]


def test_the_weights_are_those_worked_out_on_paper_on_any_scale(generator):
    def rescaled(sources, candidates, concepts):
        return [100 * value - 7 for value in coverage(sources, candidates, concepts)]

    for utility in (coverage, rescaled):
        assert weights(generator, utility, ROWS[0]) == pytest.approx(WEIGHTS)


@pytest.mark.parametrize("stakes", [[], [0, 0], [-1, -3], [2, 2, 2]])
def test_where_no_token_stands_out_it_is_plain_fine_tuning(stakes):
    assert weights_of(stakes) == [1] * (len(stakes) + 1)


@pytest.mark.parametrize("length", [1, 2, 33, 34, 500])
def test_the_spans_are_few_and_hold_every_token_but_the_end(length):
    spans = spans_of((7,) * length)
    assert len(spans) <= 32 and [place for span in spans for place in span] == list(range(length - 1))


def test_the_utility_never_gets_an_empty_text(generator):
    def per_word(sources, candidates, concepts):
        return [1 / len(text.split()) for text in candidates]

    assert weights(generator, per_word, ROWS[0] | {"references": ["b"]}) == [1, 1]


def test_only_a_utility_that_requires_a_column_is_asked():
    def judge(sources, candidates, references=None): ...
    def of_trl(prompts, completions, **columns): ...
    def checks(completions, answer, **columns): ...

    asked = [gives_stakes(one) for one in (judge, of_trl, checks, Weighted([judge, coverage]))]
    assert asked == [False, False, True, True]


def start(make, kind=PPRTrainer, **settings):
    model = tiny_model("t5", sharp=False)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    settings |= {"mle_warmup_steps": 3, "logging_steps": 1, "prefix": ""}
    return make(model, kind=kind, utility=coverage, data=ROWS, **settings)


@pytest.mark.parametrize(
    "kind, recipe, weighs",
    [
        (PPRTrainer, "anchored", True),
        (BRIOTrainer, "anchored", True),
        (PPRTrainer, "paper", False),
    ],
)
def test_the_first_loss_is_that_of_plain_transformers_with_those_weights(make, kind, recipe, weighs):
    trainer = start(make, kind, recipe=recipe)
    sources, references = [row["source"] for row in ROWS], [row["references"][0] for row in ROWS]
    batch = trainer.processing_class(sources, text_target=references, return_tensors="pt")
    logits = trainer.model(**batch).logits.transpose(1, 2)
    losses = torch.nn.functional.cross_entropy(logits, batch["labels"], reduction="none")
    expected = (losses * torch.tensor(WEIGHTS if weighs else 1)).mean().item()
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_stopped_run_goes_on_with_the_warm_up_that_it_began_with(make, tmp_path, earlier):
    settings = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": None}
    whole = start(make, **settings)
    whole._stakes = not earlier
    whole.train()
    checkpoint = tmp_path / "checkpoint-1"
    if earlier:  # those releases kept no such note
        notes = json.loads((checkpoint / "pprlib.json").read_text())
        del notes["stakes"]
        (checkpoint / "pprlib.json").write_text(json.dumps(notes))
    resumed = start(make, **settings)
    resumed.train(resume_from_checkpoint=str(checkpoint))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
