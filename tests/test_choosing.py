import pytest
import torch
from tiny import share_of_a, weights

from pprlib import MLETrainer
from pprlib.metrics.audit import audit
from pprlib.metrics.soundness import gaming_warning, spoilt

SAVING = {"save_strategy": "steps", "save_steps": 2}
LOOP = "a a a b a a a b"


@pytest.fixture
def writes(monkeypatch):
    """Make each validation's outputs the next of these texts."""

    def script(*texts):
        left = iter(texts)
        monkeypatch.setattr(
            "pprlib.training.predicting.generate", lambda _, some, at_once: [[next(left)]] * len(some)
        )

    return script


@pytest.mark.parametrize("limit", [1, 2])
def test_the_start_is_kept_when_nothing_beats_it(make, rows, writes, caplog, limit):
    writes("a a b", "a b c", "b c d")
    trainer = make(eval_dataset=rows, save_total_limit=limit, **SAVING)
    start = weights(trainer)
    trainer.train()
    assert torch.equal(weights(trainer), start) and "gained nothing" in caplog.text and "Try" in caplog.text


@pytest.mark.parametrize("warmup, last, said", [(2, "b c d", True), (2, "a a b", False), (1, "b c d", False)])
def test_a_run_says_when_its_warm_up_was_the_best(make, rows, writes, caplog, warmup, last, said):
    writes("b c d", "a b c", last)
    make(eval_dataset=rows, mle_warmup_steps=warmup, **SAVING).train()
    assert ("Exploring gained nothing. The best checkpoint is step 2" in caplog.text) == said


def test_the_start_still_competes_after_resuming(make, rows, writes):
    writes("a a b", "a b c", "b c d", "a a b", "b c d")  # resuming scores the start again
    make(eval_dataset=rows, save_total_limit=None, **SAVING).train()
    trainer = make(eval_dataset=rows, **SAVING)
    start = weights(trainer)
    trainer.train(f"{trainer.args.output_dir}/checkpoint-2")
    assert torch.equal(weights(trainer), start)


@pytest.mark.parametrize("recipe, best", [("anchored", 2), ("paper", 4)])
def test_a_looping_checkpoint_wins_only_by_the_papers_rule(make, rows, writes, caplog, recipe, best):
    writes("b c d", "a b c", LOOP)
    trainer = make(eval_dataset=rows, recipe=recipe, **SAVING)
    trainer.train()
    assert trainer.state.best_global_step == best
    assert "rose from 0.000 to 0.750, but so did loop_rate from 0% to 100%" in caplog.text


def test_a_loop_is_no_fault_where_the_references_loop(make, rows, writes):
    writes("b c d", "a b c", LOOP)
    trainer = make(eval_dataset=[row | {"references": [LOOP]} for row in rows], **SAVING)
    trainer.train()
    assert trainer.state.best_global_step == 4


def test_the_papers_mle_never_ends_on_its_start(saved, rows, writes, tmp_path):
    writes("a a a", "a b c", "b c d")
    args = MLETrainer.config_class(str(tmp_path), max_steps=4, recipe="paper", disable_tqdm=True, **SAVING)
    trainer = MLETrainer(saved("t5"), args, utility=share_of_a, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [2, 4]


def test_a_validation_shows_outputs_parts_divergence_and_ties(make, rows, writes, capsys):
    def length(sources, candidates):
        return [len(text.split()) for text in candidates]

    writes("b c d", "a b c", "a a b c")
    trainer = make(utility=[share_of_a, length], reward_weights=[2, -0.1], eval_dataset=rows, **SAVING)
    trainer.train()
    last = [entry for entry in trainer.state.log_history if "eval_utility" in entry][-1]
    assert (last["eval_part_share_of_a"], last["eval_part_length"]) == (0.5, 4)
    assert last["eval_utility"] == pytest.approx(0.6) and last["eval_kl"] > 0 <= last["eval_tie_rate"]
    shown = capsys.readouterr().err.partition("Step 4")[2]
    for expected in ("share_of_a 0.500, length 4.000", "of groups tie", "divergence", "-> 'a a b c'"):
        assert expected in shown


def test_the_audit_is_silent_on_sound_summaries_and_on_german():
    sources = [
        f"On day {n} the council met for hours and did not agree on the new bridge." for n in range(40)
    ]
    for wanted in ("No deal on bridge {}.", "Am Tag {} einigte sich der Rat nicht auf die Brücke."):
        references = [wanted.format(n) for n in range(40)]
        start, found = (
            audit(sources, texts) | {"utility": u} for u, texts in enumerate([sources, references])
        )
        assert gaming_warning(start, found, audit(sources, references), 40) is None
        assert not spoilt(found, [start], audit(sources, references), 40)
    assert "invented_rate from 0% to 100%" in gaming_warning(start, found, {}, 40)
    assert gaming_warning(start, found | {"utility": -1}, {}, 40) is None
