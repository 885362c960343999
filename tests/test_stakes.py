"""The warm-up drills the tokens of a reference that are worth most to the utility."""

import json

import pytest
import torch
from tiny import tiny_model, tiny_tokenizer

from pprlib import BRIOTrainer, PPRTrainer, coverage
from pprlib.generation.loading import load_generator
from pprlib.metrics.weighted import Weighted
from pprlib.training.stakes import gives_stakes, key_tokens, keys_of, placing, spans_of

ROWS = [{"source": f"{word} a", "references": [f"b {word} c d"], "concepts": [word]} for word in "efgh"]
WEIGHT = 3  # one token in four has a stake, so that is four times the mean


@pytest.fixture
def generator():
    return load_generator(tiny_model("t5", sharp=False), tiny_tokenizer(), prefix="")


def keys(generator, utility, row):
    (found,) = key_tokens(generator, utility, [row], generator.targets(row["references"]) or [()])
    return {generator.text([token]): weight for token, weight in found.items()}


def test_the_keys_are_those_worked_out_on_paper_on_any_scale(generator):
    def rescaled(sources, candidates, concepts):
        return [100 * value - 7 for value in coverage(sources, candidates, concepts)]

    for utility in (coverage, rescaled):
        assert keys(generator, utility, ROWS[0]) == pytest.approx({"e": WEIGHT})


@pytest.mark.parametrize("stakes", [[], [0, 0], [-1, -3], [2, 2, 2]])
def test_where_no_token_stands_out_there_are_no_keys(stakes):
    assert keys_of(tuple(range(len(stakes) + 1)), stakes) == {}


def test_a_token_that_occurs_twice_keeps_its_greater_stake():
    assert keys_of((7, 8, 7, 9, 1), [5, 0, 3, 0]) == {7: 1.5}


def test_the_loss_is_least_at_the_true_frequency():
    references = [(7,), (8,), (8,), (8,)]  # the key comes one time in four
    term, chances = placing(references, [{7: 2.0}] * 4), torch.arange(1, 100) / 100
    losses = torch.stack([term.loss(chance.log().expand(4)) for chance in chances])
    assert chances[losses.argmin()] == 0.25


@pytest.mark.parametrize("length", [1, 2, 33, 34, 500])
def test_the_spans_are_few_and_hold_every_token_but_the_end(length):
    spans = spans_of((7,) * length)
    assert len(spans) <= 32 and [place for span in spans for place in span] == list(range(length - 1))


def test_the_utility_never_gets_an_empty_text(generator):
    def per_word(sources, candidates, concepts):
        return [1 / len(text.split()) for text in candidates]

    assert keys(generator, per_word, ROWS[0] | {"references": ["b"]}) == {}
    assert keys(generator, per_word, ROWS[0] | {"references": []}) == {}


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
    "kind, recipe, drills",
    [
        (PPRTrainer, "anchored", True),
        (BRIOTrainer, "anchored", True),
        (PPRTrainer, "paper", False),
    ],
)
def test_the_first_loss_is_that_of_plain_transformers_with_those_keys(make, kind, recipe, drills):
    trainer = start(make, kind, recipe=recipe)
    sources, references = [row["source"] for row in ROWS], [row["references"][0] for row in ROWS]
    batch = trainer.processing_class(sources, text_target=references, return_tensors="pt")
    output, labels = trainer.model(**batch), batch["labels"]
    chances = output.logits.softmax(-1)[range(len(ROWS)), :, labels[:, 1]]
    asked = torch.nn.functional.binary_cross_entropy(chances, (labels == labels[:, 1:2]).float())
    expected = (output.loss + drills * 4 * WEIGHT * asked).item()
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
