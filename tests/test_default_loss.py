"""How the default recipe learns: its loss, its references, its rate and its dropout."""

import math

import pytest
import torch
from tiny import tiny_model

from pprlib import PPRConfig
from pprlib.losses.default import best_path_ranking
from pprlib.losses.edges import Group, total_loss
from pprlib.training.references import with_best_references


def test_a_case_worked_out_on_paper():
    # The fork after (3,) is off the best path. The utilities' standard deviation is sqrt(2.5).
    group = Group([(2, 4), (2, 5), (3, 6), (3, 7)], [4, 3, 1, 0])
    log_probs = {2: -1.0, 3: -0.5, 4: -0.2, 5: -1.7}
    loss = total_loss(
        [best_path_ranking([group])], lambda edges: torch.tensor([log_probs[e.token] for e in edges])
    )
    assert loss.item() == pytest.approx(2 * (3 * 2.5 + 1 * 0.5) / math.sqrt(2.5) / 3)


def test_a_group_that_ties_has_no_pairs():
    assert not best_path_ranking([Group([(2,), (3,)], [1, 1])]).edges


def test_a_reference_is_scored_against_the_others_only():
    def agreement(sources, candidates, references):
        pairs = list(zip(candidates, references, strict=True))
        assert all(own and text not in own for text, own in pairs)
        return [sum(text[0] == other[0] for other in own) for text, own in pairs]

    rows = [{"source": "s", "references": own} for own in (["b", "a1", "c", "a2"], [], ["x"], ["y", "z"])]
    assert [row["references"] for row in with_best_references(agreement, rows)] == [
        ["a1", "a2"],
        [],
        ["x"],
        ["y"],
    ]
    assert len(rows[0]["references"]) == 4


@pytest.mark.parametrize("given, rates", [(None, [5e-4, 2.5e-4]), (1e-3, [1e-3, 1e-3])])
def test_only_a_rate_that_was_left_open_is_halved_after_the_warm_up(make, given, rates):
    trainer = make(learning_rate=given, mle_warmup_steps=2, max_steps=8, logging_steps=1)
    trainer.train()
    assert [entry["learning_rate"] for entry in trainer.state.log_history[1:3]] == pytest.approx(rates)


def test_dropout_does_not_count_as_divergence(make):
    trainer = make(tiny_model("t5", dropout=0.5), mle_warmup_steps=1, logging_steps=1)
    trainer.train()
    assert trainer.state.log_history[1]["kl"] == pytest.approx(0, abs=1e-6)


def test_a_setting_that_the_recipe_would_ignore_is_refused():
    with pytest.raises(ValueError, match="margin is a setting of the paper's loss"):
        PPRConfig("x", recipe="anchored", margin=1)
