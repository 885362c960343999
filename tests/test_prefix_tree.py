import random

import pytest

from pprlib import PrefixTree
from pprlib.tree.flat import flatten

FORK = [(1, 2), (1, 3), (1, 4), (1, 4, 5)], [0.2, 0.7, 0.1, 0.9]


def test_values_and_branching_nodes():
    tree = PrefixTree(*FORK)
    assert tree.values == {(): 0.9, (1,): 0.9, (1, 2): 0.2, (1, 3): 0.7, (1, 4): 0.9, (1, 4, 5): 0.9}
    assert tree.branching_nodes == [(1,)]
    assert PrefixTree(*FORK, value="mean").values[1, 4] == pytest.approx(0.5)


@pytest.mark.parametrize(
    "kind, tokens",
    [("dominate", [(4, 3), (4, 2)]), ("adjacent", [(4, 3), (3, 2)]), ("all", [(4, 3), (4, 2), (3, 2)])],
)
def test_kinds_of_pairs(kind, tokens):
    assert [(better[-1], worse[-1]) for better, worse in PrefixTree(*FORK).pairs(kind)] == tokens


@pytest.mark.parametrize(
    "sequences, utilities", [([[1], [2], [3]], [0.5] * 3), ([[1, 2]] * 3, [0.1, 0.2, 0.3])]
)
def test_ties_and_duplicates_form_no_pairs(sequences, utilities):
    assert PrefixTree(sequences, utilities).pairs("all") == []


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: PrefixTree([], []), "at least one"),
        (lambda: PrefixTree([[1]], [0.1, 0.2]), "1 sequences and 2 utilities"),
        (lambda: PrefixTree([[1]], [float("nan")]), "NaN"),
        (lambda: PrefixTree(*FORK).pairs("best"), "dominate, adjacent, all"),
        (lambda: PrefixTree(*FORK, value="min"), "max, mean"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_drawing_shows_tokens_as_they_are():
    figure = PrefixTree([["$", r"$\oops$"], ["$", "b"]], [0.25, 0.5]).draw()
    figure.canvas.draw()
    assert "$\\oops$\n0.25" in [text.get_text() for text in figure.axes[0].texts]


@pytest.mark.parametrize("seed", range(20))
def test_flat_tree_knows_its_ancestors(seed):
    draw = random.Random(seed)
    prefixes = [tuple(draw.choices(range(3), k=draw.randrange(6))) for _ in range(8)]
    flat = flatten(prefixes)
    assert set(flat.nodes) == {prefix[:n] for prefix in prefixes for n in range(6)}
    for k, key in enumerate(flat.nodes):
        for q, query in enumerate(flat.nodes):
            assert (k <= q < flat.leave[k]) == (query[: len(key)] == key)
