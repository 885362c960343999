import math
import random
from statistics import fmean

import pytest
import torch

from pprlib.losses.baselines import brio_terms, mrt_terms
from pprlib.losses.edges import Group, total_loss
from pprlib.losses.ppr import ppr_terms

# Token 1 is EOS. The tree forks at the root (5 beats 6), and after 5 (7 beats 8 and EOS).
GROUP = Group([(5, 1), (5, 7, 1), (5, 8, 1), (6, 1)], [0.2, 0.9, 0.4, 0.6], reference=(6, 1))
P = {
    (5,): 0.5,
    (6,): 0.4,
    (5, 1): 0.05,
    (5, 7): 0.6,
    (5, 8): 0.3,
    (5, 7, 1): 0.8,
    (5, 8, 1): 1.0,
    (6, 1): 0.5,
}


def on_paper(edges):
    return torch.tensor([math.log(P[*edge.prefix, edge.token]) for edge in edges], dtype=torch.float64)


@pytest.mark.parametrize("weights", [(a, b, c) for a in (0, 1) for b in (0, 1) for c in (0, 10)][1:])
def test_ppr_on_paper_for_each_mix_of_table_3(weights):
    reference = -math.log(0.4 * 0.5) / 2
    pseudo_reference = -math.log(0.5 * 0.6 * 0.8) / 3
    ranking = (0.4 + 0.2 + 0) / 3  # 0.4 - 0.5 + 0.5, then 0.3 - 0.6 + 0.5, then 0.05 - 0.6 + 0.5 < 0
    expected = weights[0] * reference + weights[1] * pseudo_reference + weights[2] * ranking
    assert total_loss(ppr_terms([GROUP], *weights), on_paper).item() == pytest.approx(expected)


@pytest.mark.parametrize("gap_weighted", [False, True])
@pytest.mark.parametrize("log_hinge", [False, True])
def test_our_options_on_paper(log_hinge, gap_weighted):
    # The pairs are 5 over 6, then 7 over 8, then 7 over EOS. Their values differ by 0.3, 0.5 and 0.7.
    hinges = [1 + math.log(0.4 / 0.5), 1 + math.log(0.3 / 0.6), 0] if log_hinge else [0.9, 0.7, 0.45]
    gaps = [0.3, 0.5, 0.7] if gap_weighted else [1, 1, 1]
    terms = ppr_terms([GROUP], 0, 0, 1, margin=1, log_hinge=log_hinge, gap_weighted=gap_weighted)
    expected = sum(one * gap for one, gap in zip(hinges, gaps, strict=True)) / 3
    assert total_loss(terms, on_paper).item() == pytest.approx(expected)


def test_mrt_on_paper():
    q = [p**0.5 for p in (0.025, 0.24, 0.15, 0.2)]  # the candidates' probabilities, tempered
    expected = -(q[0] * 0.2 + q[1] * 0.9 + q[2] * 0.4 + q[3] * 0.6) / sum(q)
    assert total_loss(mrt_terms([GROUP, GROUP], sharpness=0.5), on_paper).item() == pytest.approx(expected)


def test_brio_on_paper():
    f = [math.log(0.24) / 3, math.log(0.2) / 2, math.log(0.15) / 3, math.log(0.025) / 2]  # best first
    # Of the six pairs, only ranks (1, 3) and (2, 3) are within their margins.
    ranking = (f[2] - f[0] + 0.2 + f[2] - f[1] + 0.1) / 6
    expected = -math.log(0.2) / 2 + 10 * ranking
    assert total_loss(brio_terms([GROUP]), on_paper).item() == pytest.approx(expected)


def brute_force_ranking(groups, p, margin, kind, value):
    total = 0.0
    for source, group in enumerate(groups):
        for prefix in {tokens[:n] for tokens in group.candidates for n in range(len(tokens))}:
            reach = {}
            for tokens, utility in zip(group.candidates, group.utilities, strict=True):
                if tokens[: len(prefix)] == prefix and len(tokens) > len(prefix):
                    reach.setdefault(tokens[len(prefix)], []).append(utility)
            ranked = sorted(reach, key=lambda token: -value(reach[token]))
            for i, better in enumerate(ranked):
                for j, worse in enumerate(ranked):
                    if i < j and {"dominate": i == 0, "adjacent": j == i + 1, "all": True}[kind]:
                        total += max(0, p(source, prefix, worse) - p(source, prefix, better) + margin)
    return total / (len(groups) * (len(groups[0].candidates) - 1))


@pytest.mark.parametrize("value", ["max", "mean"])
@pytest.mark.parametrize("kind", ["dominate", "adjacent", "all"])
@pytest.mark.parametrize("seed", range(10))
def test_ranking_equals_brute_force_on_random_trees(seed, kind, value):
    draw = random.Random(seed)
    groups = [
        Group(
            [(*draw.choices([2, 3, 4], k=draw.randrange(4)), 1) for _ in range(9)],
            [draw.random() for _ in range(9)],
        )
        for _ in range(3)
    ]

    def p(*edge):
        return random.Random(str(edge)).uniform(0.01, 0.99)

    terms = ppr_terms(groups, 0, 0, 1, margin=0.3, pairs=kind, value=value)
    loss = total_loss(terms, lambda edges: torch.tensor([p(*edge) for edge in edges]).log())
    expected = brute_force_ranking(groups, p, 0.3, kind, {"max": max, "mean": fmean}[value])
    assert loss.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("group", [Group([(5, 1), (6, 1)], [0.5, 0.5]), Group([(5, 1), (5, 1)], [0.5, 0.5])])
@pytest.mark.parametrize("terms", [lambda groups: ppr_terms(groups, 0, 0, 10), brio_terms])
def test_no_pairs_gives_zero_with_a_gradient(group, terms):
    weight = torch.tensor(-1.0, requires_grad=True)
    loss = total_loss(terms([group]), lambda edges: weight.expand(len(edges)))
    loss.backward()
    assert loss == 0 and weight.grad == 0
