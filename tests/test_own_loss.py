import json

import pytest
import torch
from tiny import flags, weights
from transformers import HfArgumentParser

from pprlib import Edge, ExploringTrainer, PPRConfig, PPRTrainer, Term, likelihood
from pprlib.__main__ import main

pytestmark = pytest.mark.usefixtures("default_kernel")

MINE = """
from pprlib import likelihood


def terms(groups):
    return [likelihood([g.candidates[list(g.utilities).index(max(g.utilities))] for g in groups])]
"""


def with_hook(name, base, function):
    return type("Mine", (base,), {name: lambda self, groups: function(groups)})


@pytest.mark.parametrize("hook", ["terms", "_terms"])
@pytest.mark.parametrize("base", [ExploringTrainer, PPRTrainer])
def test_imitating_the_best_is_the_papers_pseudo_reference_term(make, hook, base):
    exec(MINE, mine := {})
    ours = make(kind=with_hook(hook, base, mine["terms"]), recipe="paper")
    papers = make(reference_weight=0, ranking_weight=0)
    ours.train(), papers.train()
    assert torch.equal(weights(ours), weights(papers)) and not torch.equal(weights(ours), weights(make()))


def test_a_loss_from_a_file_makes_a_whole_run(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    same = {"recipe": "paper", "beam_sizes": 1}
    assert main(["train", *flags(tiny | same | {"method": f"{tmp_path}/mine.py:terms"})]) == 0
    papers = {"reference_weight": 0, "ranking_weight": 0, "output_dir": tmp_path / "papers"}
    assert main(["train", *flags(tiny | same | papers)]) == 0
    ours, theirs = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("run", "papers"))
    assert ours["settings"]["method"] == "mine.py:terms" and ours["test_loss"] == theirs["test_loss"]


@pytest.mark.parametrize(
    "returned, message",
    [
        (likelihood([(5, 1)]), "list of pprlib.Term"),
        ([Term(1, [Edge(9, (), 5)], torch.sum, 1)], "place of a group .0 to 3"),
        ([Term(1, [Edge(0, [5], 5)], torch.sum, 1)], "a tuple"),
    ],
)
def test_a_wrong_return_value_is_named(make, returned, message):
    with pytest.raises(ValueError, match=message):
        make(kind=with_hook("terms", ExploringTrainer, lambda groups: returned)).train()


def test_a_config_can_be_parsed_from_flags_with_its_help():
    parser = HfArgumentParser(PPRConfig)
    (config,) = parser.parse_args_into_dataclasses(
        ["--output_dir", "x", "--margin", "0.25", "--num_beams", "4"]
    )
    assert (config.margin, config.num_beams, config.recipe) == (0.25, 4, "paper")
    assert "candidates for each source" in parser.format_help()


def test_a_loss_that_is_no_number_or_has_no_gradient_is_named(make, caplog):
    def trainer(loss):
        term = Term(1.0, [Edge(0, (), 4), Edge(0, (), 5)], loss, 2)
        return make(kind=with_hook("terms", ExploringTrainer, lambda groups: [term]), recipe="anchored")

    with pytest.raises(ValueError, match=r"term 0 has shape \(2,\)"):
        trainer(lambda log_probs: -log_probs).train()
    trainer(lambda log_probs: log_probs.detach().mean()).train()
    assert "term 0 has no gradient" in caplog.text
