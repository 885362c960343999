from dataclasses import asdict
from types import SimpleNamespace

import pytest
from transformers import TrainerControl, TrainerState

from pprlib import MLEConfig, PPRConfig
from pprlib.training import budget
from pprlib.training.budget import Budget, budget_for


@pytest.fixture
def play(monkeypatch):
    """Run a budget on a made-up clock, where a warm-up step takes 1 second and a later one 3."""

    def play(args, one_pass=10**6, validation=0, own=None):
        run = SimpleNamespace(clock=0, validated=[], saved=[], budget=own or budget_for(args))
        monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: run.clock))
        state = TrainerState()
        run.budget.on_train_begin(args, state, None)
        run.clock += validation  # of step 0
        while state.global_step < run.budget.steps:
            run.budget.on_step_begin(args, state, None)
            run.clock += 1 if state.global_step < run.budget.warmup else 3
            state.global_step += 1
            state.epoch = state.global_step / one_pass
            run.budget.on_step_end(args, state, control := TrainerControl())
            run.saved += [state.global_step] * control.should_save
            run.validated += [state.global_step] * control.should_evaluate
            run.clock += validation * control.should_evaluate
        return run

    return play


def config(kind=PPRConfig, **settings):
    return kind("unused", eval_strategy="steps", **{"minutes": 10} | settings)


@pytest.mark.parametrize(
    "settings, one_pass, warmup",
    [
        ({}, 250, 300),  # every row was seen by half time
        ({}, 380, 380),
        ({}, 10_000, 480),
        ({"minutes": 5}, 10_000, 150),  # too short a run
        ({"mle_warmup_steps": 0.5}, 10_000, 300),
        ({"mle_warmup_steps": 20}, 10_000, 20),
        ({"recipe": "paper", "minutes": 20}, 10_000, 240),
    ],
)
def test_only_the_default_warmup_of_a_long_run_waits_for_unseen_rows(play, settings, one_pass, warmup):
    run = play(args := config(**settings), one_pass)
    assert run.budget.warmup == warmup
    assert run.clock == pytest.approx(60 * args.minutes, abs=3)


def test_a_budget_from_an_earlier_release_ends_its_warmup_at_half_time(play):
    stored = asdict(budget_for(config()))
    del stored["first_pass_seconds"]
    assert play(config(), own=Budget(**stored)).budget.warmup == 300


@pytest.mark.parametrize(
    "kind, validation, saves, validations",
    [(PPRConfig, 5, 4, 4), (PPRConfig, 30, 4, 3), (MLEConfig, 30, 3, 3)],
)
def test_a_costly_validation_is_not_repeated_right_after_the_warmup(
    play, kind, validation, saves, validations
):
    run = play(config(kind), one_pass=100, validation=validation)
    assert (len(run.saved), len(run.validated)) == (saves, validations)
    assert set(run.validated) <= set(run.saved) and run.validated[-1] == run.budget.steps
    assert run.clock == pytest.approx(600, abs=3)


def test_a_longer_warmup_leaves_a_fifth_of_the_time_to_explore_whatever_validation_costs(play):
    run = play(config(), validation=30)
    assert run.budget.warmup > 300 and 3 * (run.budget.steps - run.budget.warmup) == 120
