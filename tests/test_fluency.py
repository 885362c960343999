import math
import random

import pytest
import torch
from tiny import EOS
from transformers import AutoModelForCausalLM, AutoTokenizer

from pprlib import BertIBleu, BiP
from pprlib.metrics.fluency import LanguageModel


@pytest.mark.parametrize("kind", ["gpt2", "gptj", "opt"])  # opt reads one text at a time
def test_perplexity_is_that_of_each_text_alone(saved, kind):
    draw = random.Random(0)
    texts = [" ".join(draw.choices("abc", k=draw.randint(1, 9))) for _ in range(80)]  # more than one pass
    model, tokenizer = (auto.from_pretrained(saved(kind)) for auto in (AutoModelForCausalLM, AutoTokenizer))
    rows = [torch.tensor([[EOS, *tokenizer(text).input_ids]]) for text in texts]
    expected = [model(ids, labels=ids).loss.exp().item() for ids in rows]
    assert LanguageModel(saved(kind)).perplexities([*texts, " "]) == pytest.approx(
        [*expected, math.inf], rel=1e-4
    )


def test_bip_is_equation_9(saved, monkeypatch):
    perplexity = {"a b": 10.0, "a c": 15.0, "a d": 80.0, "": math.inf}
    monkeypatch.setattr(LanguageModel, "perplexities", lambda self, texts: [perplexity[t] for t in texts])
    asked = ["a b"] * 3, ["a c", "a d", ""]
    base = BertIBleu(saved("bert"), 2)(*asked)
    assert BiP(saved("bert"), 2, language_model=saved("gpt2"))(*asked) == pytest.approx(
        [base[0], base[1] / 4, 0]
    )
