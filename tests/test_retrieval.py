import random
import subprocess
import sys

import bm25s
import numpy as np
import pytest
import sacrebleu

from pprlib import retrieve_pairs
from pprlib.generation.blocking import dynamic_blocking
from pprlib.generation.decoding import generate
from pprlib.generation.loading import load_generator
from pprlib.mbrpg import bounded
from pprlib.mbrpg.bm25 import Bm25
from pprlib.mbrpg.retrieval import are_gold
from pprlib.mbrpg.scores import overlap_scores, top_hits


@pytest.mark.parametrize("k", [1, 4, 500])
def test_pruned_search_equals_scoring_every_sentence(k):
    chance, words = random.Random(k), [f"w{n}" for n in range(150)]
    pool = [
        chance.choices(words, [1 / (n + 1) for n in range(150)], k=chance.randint(1, 12)) for _ in range(400)
    ]
    oracle, texts = bm25s.BM25(k1=1.2, b=0.75), list(map(" ".join, pool))
    oracle.index(pool, show_progress=False)
    for query, hits in zip(pool, Bm25(texts).search(texts, k), strict=True):
        every, (places, scores) = oracle.get_scores(query), zip(*hits, strict=True)
        np.testing.assert_allclose(scores, np.sort(every[every > 0])[::-1][:k], rtol=1e-5)
        np.testing.assert_allclose(scores, every[list(places)], rtol=1e-5)
        assert len(set(places)) == len(places)


def test_no_sentence_meets_itself_a_copy_or_a_held_out_one(caplog):
    sentences = [
        "Red cats purr.",
        "red cats, purr",
        "Red cats purr.",
        "Red dogs bark.",
        "Old cats purr!",
        "Alone",
        "?",
    ]
    pairs = retrieve_pairs(
        [*sentences, "Red cats nap."], k=2, exclude=[{"source": "x", "references": ["RED CATS NAP"]}]
    )
    assert [(row["source"], *row["references"], row["rank"]) for row in pairs] == [
        ("Red cats purr.", "Old cats purr!", 1),
        ("Red cats purr.", "Red dogs bark.", 2),
        ("Red dogs bark.", "Red cats purr.", 1),
        ("Old cats purr!", "Red cats purr.", 1),
    ]
    assert "1 of 4 sentences" in caplog.text
    assert are_gold(pairs, [{"source": "old cats purr", "references": ["Red cats purr."]}]) == [1, 0, 0, 1]
    assert top_hits(sentences[2:5], [{"source": "RED CATS PURR"}, {"source": "Nothing"}]) == [
        "Old cats purr!",
        "",
    ]


def test_refusals():
    with pytest.raises(ValueError, match="at least 6 distinct sentences.*There are 1"):
        retrieve_pairs(["a b"] * 9)
    with pytest.raises(ValueError, match="No two"):
        retrieve_pairs(["a", "b"], k=1)
    with pytest.raises(TypeError, match="list of sentences"):
        retrieve_pairs("sentences.txt")


def test_overlap_scores_on_paper():
    rows = [
        {"source": "a b c d x", "references": ["q", "A b c d e"]},
        {"source": "f g h i", "references": ["f g h j"]},
    ]
    found = overlap_scores(rows, ["a b c d e", "f g h i"])
    assert found["bleu_2"] == pytest.approx(100 * (8 / 9 * 6 / 7) ** (1 / 2))
    assert found["bleu_4"] == pytest.approx(100 * (8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** (1 / 4))
    assert (found["rouge_1"], found["rouge_2"]) == pytest.approx((50 * (1 + 3 / 4), 50 * (1 + 2 / 3)))
    own = sacrebleu.corpus_bleu(["a b c d e", "f g h i"], [["a b c d x", "f g h i"]]).score
    assert found["ibleu"] == pytest.approx(0.9 * found["bleu_4"] - 0.1 * own)


def test_dynamic_blocking_bars_the_sources_next_word_and_reranks(downloaded):
    generator = load_generator(downloaded("google-t5/t5-small"), prefix="translate English to English: ")
    seen = []
    rows = [{"source": "Anna Schmidt, Berlin, Hamburg, Frankfurt"}]

    def shortest(sources, candidates):
        seen.extend(candidates)
        return [-len(text) for text in candidates]

    ((free,),) = generate(generator, rows)
    (best,) = dynamic_blocking(generator, rows, shortest, draws=8)
    assert free == rows[0]["source"] and len(set(seen)) > 2 and best == min(seen, key=len)
    assert 0 < sum("Anna Schmidt" in text for text in seen) < 8


@pytest.mark.parametrize("words", [60, 5000])
def test_a_large_pool_keeps_its_best_hits_whether_its_words_are_rare_or_not(monkeypatch, words):
    chance, weights = random.Random(0), [1 / (10 + rank) for rank in range(words)]
    pool = [" ".join(f"w{n}" for n in chance.choices(range(words), weights, k=8)) for _ in range(2000)]
    exact = retrieve_pairs(pool, k=5).to_pandas()
    monkeypatch.setattr(bounded, "EXACT_UP_TO", 0)
    monkeypatch.setattr(bounded.BoundedBm25.__init__, "__defaults__", (50,))
    assert bounded.BoundedBm25(pool).recall(pool[:100], 6) < 0.95  # so the budget has to grow
    found = retrieve_pairs(pool, k=5).to_pandas()
    fifth_best = found.source.map(exact.groupby("source").bm25.min())
    assert (found.bm25 > fifth_best - 1e-4).sum() > 0.95 * len(exact)


def test_jax_starts_only_for_an_index_and_reserves_no_memory(tmp_path, monkeypatch):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax/__init__.py").touch()
    (tmp_path / "jax/lax.py").write_text(
        "import os\ntop_k = lambda *_: print('JAX reserves:', os.getenv('XLA_PYTHON_CLIENT_PREALLOCATE'))"
    )
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    program = "import pprlib.runs.run; print('imported'); pprlib.retrieve_pairs(['A cat', 'A dog'], k=1)"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[:2] == ["imported", "JAX reserves: false"], done.stderr
