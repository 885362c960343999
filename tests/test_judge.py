import pytest
import torch
from tiny import tiny_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification

from pprlib.metrics.judge import Entailment, Judge


@pytest.fixture
def nli(tmp_path, saved):
    config = AutoConfig.from_pretrained(saved("bert"), initializer_range=1.0)
    torch.manual_seed(0)
    config.id2label = {0: "NEUTRAL", 1: "ENTAILMENT"}
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tiny_tokenizer(bos=True).save_pretrained(tmp_path)
    return model, str(tmp_path)


def test_verdicts_are_those_of_each_pair_alone(nli, rows):
    (model, folder), tokenizer = nli, tiny_tokenizer(bos=True)
    pairs = [(row["source"], row["references"][0]) for row in rows]
    expected = [model(**tokenizer(*pair, return_tensors="pt")).logits.argmax().item() == 1 for pair in pairs]
    assert Entailment(folder)(*zip(*pairs, strict=True)) == expected and len(set(expected)) == 2


def test_only_a_rewording_entailed_both_ways_passes(nli, saved, monkeypatch):
    def contains(self, premises, hypotheses):
        return [set(h.split()) <= set(p.split()) for p, h in zip(premises, hypotheses, strict=True)]

    monkeypatch.setattr(Entailment, "__call__", contains)
    found = Judge(nli[1], saved("gpt2"))(["a b c"] * 5, ["a b c", "c b a", "a", "a b c d", "a b c c"])
    assert [found[f"{kind}entailed"] for kind in ("", "reworded_and_", "two_edits_and_")] == [0.6, 0.4, 0.2]


def test_a_model_without_an_entailment_label(nli):
    model, folder = nli
    model.config.id2label = {0: "BAD", 1: "GOOD"}
    model.save_pretrained(folder)
    with pytest.raises(ValueError, match="not an NLI model"):
        Entailment(folder)
