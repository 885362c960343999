"""A user's program, written against commit 816f1ba. It runs in a copy of `format_1`."""

import pprlib
from pprlib.data.sample import sample_examples
from pprlib.losses.baselines import brio_terms, candidate_edges, mrt_terms
from pprlib.losses.edges import Edge, Group, Term, likelihood, path, total_loss
from pprlib.losses.ppr import branch_ranking, hinge, ppr_terms
from pprlib.runs import report
from pprlib.runs.results import evaluate, plots, save
from pprlib.runs.run import Run, train
from pprlib.runs.settings import notebook_parameters, resolve
from pprlib.training.configs import ExploringConfig
from pprlib.training.methods import ExploringTrainer


def variety(sources, candidates):
    return [len(set(text.split())) for text in candidates]


class Mixed(ExploringTrainer):
    def _terms(self, groups):
        first = Term(0.1, path(0, groups[0].candidates[0]), lambda log_probs: -log_probs.mean(), 1)
        return [first, branch_ranking(groups, 1.0, 0.5), *brio_terms(groups), *mrt_terms(groups)]


class Heavier(pprlib.PPRTrainer):
    def _terms(self, groups):
        return [*super()._terms(groups), likelihood([group.reference for group in groups], 2.0)]


data = pprlib.read_examples("toy")
quiet = {"max_steps": 3, "num_beams": 3, "max_new_tokens": 5, "disable_tqdm": True}
for kind, config in [(Mixed, ExploringConfig), (Heavier, pprlib.PPRConfig)]:
    trainer = kind(
        "start",
        config(kind.__name__, **quiet),
        utility=pprlib.Guarded(variety, pprlib.no_repeats),
        train_dataset=data["train"],
        eval_dataset=data["validation"],
    )
    trainer.train()
    trainer.save_model("mine")
    assert trainer.state.global_step == 3 and len(pprlib.load_model("mine")(["a b", "c"], 2)) == 2

group = Group([(5, 1), (6, 1)], [1.0, 0.0], (5, 1))
assert candidate_edges([group])[0] == Edge(0, (), 5) and callable(hinge) and callable(total_loss)
assert [term.weight for term in ppr_terms([group])] == [1, 1, 10]
assert pprlib.PrefixTree(group.candidates, group.utilities).pairs() == [((5,), (6,))]
assert len(pprlib.retrieve_pairs(sample_examples()["test"], k=1)) > 50

asked = {"model": "start", "dataset": "toy", "utility": "metric.py:variety", "max_steps": 2}
run = Run(resolve(notebook_parameters(asked | {"output_dir": "by_hand", "beam_sizes": "1"})))
train(run), evaluate(run), save(run)
assert "beam_size" in plots(run) and len(report.examples(run)) == len(data["test"])
assert pprlib.side_by_side("by_hand", "finished").shape == (len(data["test"]), 2)
