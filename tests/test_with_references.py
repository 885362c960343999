import pytest
import sacrebleu

from pprlib import BleuCsr, ParaScore
from pprlib.metrics.with_references import csr


def test_parascore_check_value(downloaded):
    utility = ParaScore(downloaded("google-bert/bert-base-uncased"))
    sources, references = ["There's a child on a skateboard."] * 3, [["A kid is skateboarding."]] * 3
    scores = utility(sources, ["A young person is skating.", sources[0], " "], references=references)
    assert scores == pytest.approx([0.8153, 0.95, 0], abs=5e-5)


def test_parascore_takes_the_best_reference_and_works_with_none(saved):
    utility = ParaScore(saved("bert"), 2)
    best, alone = utility(["a b"] * 2, ["c d e"] * 2, references=[["f", "c d e"], []])
    assert best == pytest.approx(1 + 0.05 * 0.35) and alone < best
    assert utility(["a b"], ["c d e"]) == [pytest.approx(alone)]


@pytest.mark.parametrize(
    "candidate, constraints, share",
    [
        ("o ţară mare", ["țară"], 1),
        ("o țară mare", ["ţară", "mică"], 0.5),
        ("o t\u0326ara\u0306 mare", ["țară"], 1),
        ("țărani", ["țăran"], 0),
        ("(C++) în New York.", ["C++", "New York"], 1),
        ("anything", [], 1),
        ("", ["a"], 0),
    ],
)
def test_csr(candidate, constraints, share):
    assert csr(["unused"], [candidate], [constraints]) == [share]


def test_bleu_csr_is_the_product():
    candidates, references = ["a b c x", "d e f g", "h i"], [["a b c d"], ["x y", "d e f g h"], ["h i"]]
    expected = [
        sacrebleu.sentence_bleu(c, r).score / 100 for c, r in zip(candidates, references, strict=True)
    ]
    found = BleuCsr()(["s"] * 3, candidates, references=references, constraints=[["a", "d"], ["d"], []])
    assert found == pytest.approx([expected[0] / 2, expected[1], 1])
    with pytest.raises(ValueError, match="'s' has none"):
        BleuCsr()(["s"], ["a"], references=[[]], constraints=[[]])
    with pytest.raises(ValueError, match="each of the 3 candidates"):
        BleuCsr()(["s"] * 3, candidates, references=[["a", "b", "c"]], constraints=[[]] * 3)
