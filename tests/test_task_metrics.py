import random

import pytest
import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer
from tiny import tiny_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification

from pprlib import Chrf, Gleu, RewardModel, Rouge, Sari, coverage, exact_match
from pprlib.metrics.with_references import Bleu


@pytest.fixture
def texts():
    """Sources, candidates, and one to three references for each."""
    chance, words = random.Random(0), ["The", "cat", "cats", "sat", "on", "mat,", "é", "4.5", "\n"]

    def text():
        return "the " + " ".join(chance.choices(words, k=chance.randrange(12)))

    return (
        [text() for _ in range(30)],
        ["", *(text() for _ in range(29))],
        [[text() for _ in range(1 + n % 3)] for n in range(30)],
    )


def transposed(references):
    return [[own[n] if n < len(own) else None for own in references] for n in range(3)]


def test_chrf_and_bleu_are_sacrebleus(texts):
    _, candidates, references = texts
    expected = [
        sacrebleu.sentence_chrf(c, own).score / 100 for c, own in zip(candidates, references, strict=True)
    ]
    assert Chrf()(*texts) == pytest.approx(expected)
    assert 100 * Chrf().corpus(*texts) == pytest.approx(
        sacrebleu.corpus_chrf(candidates, transposed(references)).score
    )
    assert 100 * Bleu().corpus(*texts) == pytest.approx(
        sacrebleu.corpus_bleu(candidates, transposed(references)).score
    )


@pytest.mark.parametrize("kind", ["rouge1", "rouge2", "rougeL", "rougeLsum"])
def test_rouge_is_rouge_scores_best_reference(texts, kind):
    scorer, (_, candidates, references) = RougeScorer([kind]), texts
    expected = [
        max(scorer.score(r, c)[kind].fmeasure for r in own)
        for c, own in zip(candidates, references, strict=True)
    ]
    assert Rouge(kind)(*texts) == pytest.approx(expected)


def test_sari_worked_out_on_paper():
    # F1 for adding, keeping and deleting. Words: 2·1/(1+2), 2·3/(4+4), 2·1/(2+2).
    # Pairs: 2·1/(1+2), 2·1/(2+2), 2·1/(2+2). Triples: 2·1/(1+2), nothing kept, 2·2/(2+2). No 4-grams.
    expected = (2 / 3 + 3 / 4 + 1 / 2 + 2 / 3 + 1 / 2 + 1 / 2 + 2 / 3 + 0 + 1) / 12
    asked = ["a b c"], ["A b x"], [["a b x", "y b c"]]
    assert Sari()(*asked) == pytest.approx([expected]) and Sari().corpus(*asked) == pytest.approx(expected)


def test_corpus_sari_adds_counts_before_it_divides():
    # Only words. Adding: 2·1/(1+2). Keeping: one kept, none wanted. Deleting: 2·1/(1+2).
    assert Sari().corpus(["a", "b"], ["x", "b"], [["x"], ["y"]]) == pytest.approx(4 / 3 / 12)


def test_gleu_worked_out_on_paper():
    # The candidate keeps the wrong last word. At each length one n-gram holds it, and cancels a match.
    asked = ["a b c d e f x"], ["a b c d e f x"], [["a b c d e f g h"]]
    expected = torch.e ** (1 - 8 / 7) * (5 / 7 * 4 / 6 * 3 / 5 * 2 / 4) ** 0.25
    assert Gleu()(*asked) == pytest.approx([expected]) and Gleu().corpus(*asked) == pytest.approx(expected)
    assert Gleu()(asked[0], ["a b c d e f y"], asked[2]) > [
        expected
    ]  # a new mistake costs less than an old one


@pytest.mark.parametrize("metric", [Sari(), Gleu(), Chrf(), Rouge(), exact_match])
def test_range_and_refusals(texts, metric):
    assert all(0 <= value <= 1 for value in metric(*texts)) and metric([], [], []) == []
    with pytest.raises(ValueError, match="needs a reference, and the source 'b' has none"):
        metric(["a", "b"], ["a", "b"], [["a"], []])


@pytest.mark.parametrize(
    "concepts, expected",
    [(["dog", "run", "ice cream"], 1), ("dog, ice cream, cream ice", 2 / 3), ("do runs", 0.5), (["Café"], 1)],
)
def test_coverage(concepts, expected):
    assert coverage(["x"], ["Dogs are running to the café for ice-cream."], [concepts]) == [expected]


@pytest.mark.parametrize("labels, label", [(["BAD", "GOOD"], "GOOD"), (["score"], None)])
def test_a_reward_model_scores_as_its_own_forward_does(saved, rows, tmp_path, labels, label):
    torch.manual_seed(0)
    config, tokenizer = (
        AutoConfig.from_pretrained(saved("bert"), initializer_range=0.5),
        tiny_tokenizer(bos=True),
    )
    config.id2label = dict(enumerate(labels))
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    pairs = [(row["source"], row["references"][0]) for row in rows] + [("a", "")]
    logits = [
        model(**tokenizer(*([text] for text in pair[bool(label) :]), return_tensors="pt")).logits[0]
        for pair in pairs
    ]
    expected = [(one.softmax(0)[1] if label else one.sigmoid()).item() for one in logits]
    assert RewardModel(str(tmp_path), label)(*zip(*pairs, strict=True)) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match=f"Choose from: {labels[0]}"):
        RewardModel(str(tmp_path), "FINE")
    if label:
        with pytest.raises(ValueError, match="which label .*BAD, GOOD"):
            RewardModel(str(tmp_path))


def test_a_model_that_was_never_taught_to_classify_is_refused(saved):
    with pytest.raises(ValueError, match="not a trained sequence classifier"):
        RewardModel(saved("bert"), "LABEL_1")
