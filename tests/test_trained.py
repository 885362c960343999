import pytest
import torch
from tiny import tiny_model, tiny_tokenizer

from pprlib import Chrf, load_model


@pytest.fixture
def model(tmp_path):
    tiny_model("marian").save_pretrained(tmp_path), tiny_tokenizer().save_pretrained(tmp_path)
    return load_model(tmp_path)


def test_beams_and_samples_line_up_with_their_texts(model):
    texts = ["a b c d", " ", "e"]
    beams = model.candidates(texts, n=3)
    assert [own[0] for own in beams] == model(texts, num_beams=3) and beams[1] == [""] * 3
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(model.candidates(texts, n=5, sample=True))
    assert draws[0] == draws[1] != draws[2] and list(map(len, draws[0])) == [5] * 3


def test_the_best_of_n_uses_the_rows_columns(model):
    beams = model.candidates(["a b c d", "e"], n=6)
    wanted = [max(own, key=len) for own in beams]
    rows = [{"source": s, "references": [text]} for s, text in zip(["a b c d", "e"], wanted, strict=True)]
    assert model([rows[0], "", rows[1]], num_beams=6, utility=Chrf()) == [wanted[0], "", wanted[1]]
    assert wanted != model(rows, num_beams=6)
    with pytest.raises(ValueError, match="Chrf needs a 'references' column"):
        model(["a"], num_beams=2, utility=Chrf())
    with pytest.raises(ValueError, match="num_beams must be at least 2"):
        model(rows, utility=Chrf())
