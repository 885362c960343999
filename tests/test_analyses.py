import pytest
import torch
from tiny import tiny_model, tiny_tokenizer

from pprlib.generation.analyses import beam_gaps, token_mrr
from pprlib.generation.loading import load_generator


def test_beam_gaps_on_paper():
    scores = {"beam_1": 0.5, "beam_2": 0.9, "beam_4": 0.8, "beam_8": 0.6, "beam_16": 0.7}
    assert beam_gaps(scores) == pytest.approx({"monotonicity_gap": 0.3, "resilience_gap": 0.4})


def test_token_mrr_averages_the_most_common_length():
    model = tiny_model("marian")
    model.final_logits_bias[0] = -100.0 * torch.arange(model.config.vocab_size)  # token n has rank n + 1
    rows, winners = [{"source": text} for text in ("a b c", "d", "e f")], [(3, 1), (5, 5, 1), (4, 0)]
    found = token_mrr(load_generator(model, tiny_tokenizer()), rows, winners)
    assert found == {"sequences": 2, "by_step": pytest.approx([(1 / 4 + 1 / 5) / 2, (1 / 2 + 1) / 2])}
