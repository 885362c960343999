import bert_score
import numpy as np
import pytest
import sacrebleu
import torch
from transformers import AutoTokenizer

from pprlib import BertIBleu, BertScore, self_bleu
from pprlib.metrics import bertscore
from pprlib.metrics.overlap import bleu
from pprlib.metrics.utility import score

SOURCES = ["a b c d e", "a b c d e", "f g", "h i j k l m n o p", "a b c d e"]
CANDIDATES = ["a b c d f", "e", "g f g f g f g", " h i j ", "a b c d f"]


@pytest.fixture(scope="module")
def utility(saved):
    return BertIBleu(saved("bert"), layer=2)


def test_self_bleu_on_paper_and_against_sacrebleu():
    assert self_bleu(["a b c d e"], ["a b c d f"]) == [pytest.approx((4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)]
    metric = sacrebleu.BLEU(smooth_method="none", effective_order=False)
    expected = [metric.sentence_score(c, [s]).score / 100 for s, c in zip(SOURCES, CANDIDATES, strict=True)]
    assert self_bleu(SOURCES, CANDIDATES) == pytest.approx(expected)


def test_each_candidate_meets_its_own_references():
    texts = ["a b c d", "e f g h", "i j k l"]
    assert bleu(texts, [[texts[0]], [texts[0]], [texts[0], texts[2]]]) == [1, 0, 1]


def test_text_without_spaces(caplog):
    source, candidate = ["我今天想去图书馆看书"], ["我今天想去图书馆学习"]
    assert self_bleu(source, candidate, tokenize="zh")[0] > 0.5 and not caplog.text
    assert self_bleu(source, candidate) == [0] and "tokenize='zh'" in caplog.text


@pytest.mark.parametrize("metric", [self_bleu, "utility"])
def test_misaligned_lists(metric, utility):
    metric = utility if metric == "utility" else metric
    with pytest.raises(ValueError, match="1 sources and 2 candidates"):
        metric(["a"], ["a", "b"])
    with pytest.raises(TypeError, match="single string"):
        metric("ab", "cd")
    assert metric([], []) == []


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "electra"])  # electra is not packed
def test_bertscore_equals_bert_score(saved, kind):
    oracle = bert_score.BERTScorer(model_type=saved(kind), num_layers=2)
    oracle._tokenizer.model_max_length = 64
    expected = oracle.score(CANDIDATES, SOURCES)[2].tolist()
    scorer = BertScore(saved(kind), layer=2)
    assert scorer(SOURCES, CANDIDATES) == pytest.approx(expected, abs=1e-5)
    alone = [scorer([s], [c])[0] for s, c in zip(SOURCES, CANDIDATES, strict=True)]  # now from the cache
    assert alone == pytest.approx(expected, abs=1e-5)


def test_real_roberta_equals_bert_score_with_no_leading_space(downloaded):
    name = downloaded("FacebookAI/roberta-base")
    sources, candidates = (
        ["Kittens nap", "Where is the station?"],
        ["Young cats sleep.", "The station is where?"],
    )
    expected = bert_score.score(candidates, sources, model_type=name, num_layers=10)[2].tolist()
    scorer = BertScore(name)
    assert scorer(sources, candidates) == pytest.approx(expected, abs=1e-5)
    assert list(scorer._ids(sources)[0]) == AutoTokenizer.from_pretrained(name)("Kittens nap").input_ids


def test_layers(saved):
    with pytest.raises(ValueError, match="pass layer="):
        BertScore(saved("bert"))
    with pytest.raises(ValueError, match="layers 1 to 3"):
        BertScore(saved("bert"), layer=9)
    assert len(BertScore(saved("bert"), layer=2)._encoder.encoder.layer) == 2


def test_each_text_is_embedded_once_without_padding_and_the_cache_is_bounded(saved, monkeypatch):
    monkeypatch.setattr(bertscore.BertScore, "_CACHED_TOKENS", 12)
    scorer, tokens = BertScore(saved("bert"), layer=1), []
    scorer._encoder.embeddings.register_forward_hook(
        lambda _, args, out: tokens.append(out.shape[:2].numel())
    )
    scorer(SOURCES, CANDIDATES)
    assert sum(tokens) == sum(len(text.split()) + 2 for text in {*SOURCES, *CANDIDATES})
    assert 0 < sum(map(len, scorer._sources.values())) <= 12
    tokens.clear()
    scorer(SOURCES[3:4], ["q"])
    assert tokens == [3]


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_long_texts_are_cut_with_one_notice(saved, kind, caplog):
    scorer = BertScore(saved(kind), layer=1)  # its tokenizer declares no maximum
    for _ in range(2):
        assert scorer(["a b " * 300], ["a b " * 400]) == [pytest.approx(1, abs=1e-5)]
    assert caplog.text.count("were cut") == 1


def test_bert_ibleu_is_equation_8(utility, saved):
    (similarity,), (overlap,) = (
        BertScore(saved("bert"), 2)(SOURCES[:1], CANDIDATES[:1]),
        self_bleu(SOURCES[:1], CANDIDATES[:1]),
    )
    assert utility(SOURCES[:1], CANDIDATES[:1]) == [pytest.approx(5 / (4 / similarity + 1 / (1 - overlap)))]
    assert all(0 <= value <= 1 for value in utility(SOURCES, CANDIDATES))


@pytest.mark.parametrize(
    "source, candidate",
    [("a b", ""), ("a b", " "), ("Why not?", "Why not?"), ("a b c d e", "a b c d e"), ("", "a")],
)
def test_empty_texts_and_copies_score_zero(utility, source, candidate):
    assert utility([source], [candidate]) == [0]


ROWS = [{"source": "one", "references": ["uno"], "n": 1}, {"source": "two", "references": [], "n": 2}]


@pytest.mark.parametrize(
    "function",
    [
        lambda sources, candidates: [len(c) for c in candidates],
        lambda s, c, n: np.array(n),
        lambda s, c, *, references, absent=2: torch.tensor([absent - len(r) for r in references]),
        lambda s, c, **columns: columns["n"],
        lambda prompts, completions, **kwargs: [
            len(c) * len(p) / 3 for p, c in zip(prompts, completions, strict=True)
        ],
        lambda completions, **kwargs: [len(c) + len(kwargs["prompts"]) - 2 for c in completions],
        lambda completions, n: n,
    ],
)
def test_any_function_is_a_utility(function):
    assert score(function, ROWS, ["x", "xx"]) == [1.0, 2.0]


@pytest.mark.parametrize(
    "result", [[1, float("nan")], [1, None], [1, float("inf")], [1, "high"], [1], None, 0.5]
)
def test_bad_scores_name_the_utility_and_the_example(result):
    def my_metric(sources, candidates):
        return result

    with pytest.raises(ValueError, match="my_metric returned .*'(one|two)'"):
        score(my_metric, ROWS, ["x", "xx"])


def test_a_missing_column_is_named():
    with pytest.raises(ValueError, match="needs a 'topic' column"):
        score(lambda s, c, topic: topic, ROWS, ["x", "y"])


@pytest.mark.parametrize("kind", ["bert", "deberta", "deberta-v2"])
def test_any_scorer_works_in_bf16(saved, kind):
    exact, rough = (BertScore(saved(kind), 2, bf16)(["a b c"] * 2, ["a b d", "e"]) for bf16 in (False, True))
    assert rough == pytest.approx(exact, abs=0.03)
