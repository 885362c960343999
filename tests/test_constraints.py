import pytest
import torch
from tiny import tiny_model, tiny_tokenizer

from pprlib.data.constraints import suits, with_constraints, word_confidences
from pprlib.generation.loading import load_generator

ENGLISH, ROMANIAN = "The children are playing in the garden.", "Copiii se joacă în grădina din spatele casei."


@pytest.mark.parametrize(
    "source, references, kept",
    [
        (ENGLISH, [ROMANIAN], True),
        (ENGLISH, ["Die Kinder spielen im Garten hinter dem Haus."], False),
        (ROMANIAN, [ROMANIAN], False),
        (f"{ENGLISH} " * 4, [ROMANIAN], False),
        (ENGLISH, [f"{ROMANIAN} " * 4], False),
        (ENGLISH, [], False),
    ],
)
def test_filters(saved, source, references, kept):
    assert (
        suits({"source": source, "references": references}, load_generator(saved("marian")), ["en", "ro"])
        == kept
    )


@pytest.mark.parametrize("length, count", [(1, 1), (6, 1), (7, 2), (13, 3), (17, 3)])
def test_the_least_confident_words_are_chosen(family, length, count):
    generator = load_generator(tiny_model(family), tiny_tokenizer(bos=family == "bart"), prefix="")
    words = list("abcdefghijklmnopq"[:length])
    row = {"source": "c a b", "references": [" ".join(words)]}
    labels = torch.tensor(generator.targets(row["references"]))
    log_probs = generator.model(generator.encode([row]).input_ids, labels=labels).logits.log_softmax(-1)
    own = log_probs[0].gather(1, labels.T)[int(family == "bart") : -1, 0]
    expected = [words[place] for place in sorted(own.argsort()[:count].tolist())]
    longer = {"source": "a b c d e f", "references": ["a"]}
    assert with_constraints(generator, [longer, row])[1] == row | {"constraints": expected}


def test_punctuation_and_unwritable_words_are_never_constraints(saved):
    (found,) = word_confidences(
        load_generator(saved("t5")), [{"source": "a", "references": ["Why Șeful ? not?"]}]
    )
    assert list(found) == ["Why", "not"]
