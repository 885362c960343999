import math
from statistics import fmean

import pytest
from scipy.stats import ttest_ind

from pprlib.core.records import write_record
from pprlib.report import beyond, mbrpg, ppr, tasks
from pprlib.report.noise import noisy_runs
from pprlib.report.noise_tables import other_noise_rows
from pprlib.report.page import Page, fill_in, lead, method_line, verdict
from pprlib.report.study import Study
from pprlib.runs.settings import NAMES, resolve


def made_up(folder, runs, scores, sha="same", **more):
    """A study whose records hold these (greedy, beam 4) scores."""
    study = Study(runs, "cpu", folder)
    (folder / "data").mkdir(exist_ok=True)
    for name, (greedy, wide) in scores.items():
        record = {
            "settings": {key: getattr(resolve(study.parameters(name)), key) for key in NAMES},
            "steps": 1,
            "data": {"test": {"rows": 4, "sha256": sha or name}},
            "scores": {"bert_ibleu": {"beam_1": greedy, "beam_4": wide}},
        } | more.get(name, {})
        write_record(study.path(name), record)
    return study


def test_a_lead_is_judged_by_welchs_statistic():
    ours, theirs = [88.0, 89.5, 87.1], [85.2, 86.9, 83.0, 86.0]
    found = lead(ours, theirs)
    assert 2 * found.size / found.noise == pytest.approx(ttest_ind(ours, theirs, equal_var=False).statistic)
    assert lead([3], [1, 2]).noise == math.inf


def test_verdicts():
    ahead, behind, missing = lead([9, 10], 0), lead([-9, -10], 0), lead([], [1, 2])
    assert verdict([ahead, ahead]) == "holds"
    assert verdict([ahead, behind]) == verdict([missing, behind]) == "does not hold"
    assert {verdict(leads) for leads in ([], [ahead, missing], [lead([100], [0])])} == {
        "can't tell at this budget"
    }


def test_seeds_are_pooled_and_a_tuned_run_is_not_among_them(tmp_path):
    runs = {
        "qqp_t5_ppr": {},
        "qqp_t5_ppr_seed1": {"seed": 1},
        "qqp_t5_ppr_tuned": {"margin": 1},
        "qqp_t5_mrt": {},
    }
    study = made_up(tmp_path, runs, dict(zip(runs, [(0.80, 0), (0.84, 0), (0.9, 0)], strict=False)))
    assert fmean(ppr.scores(study, "qqp_t5_ppr")) == pytest.approx(82)
    text = ppr.by_decoding(Page(study), ppr.methods_of(study, "qqp_t5"))
    assert (
        "| PPR |  | 82.0 ± 2.8 |" in text
        and "| PPR, tuned |  | 90.0 |" in text
        and "MRT: not run yet" in text
    )


@pytest.mark.parametrize("change", [{"margin": 1}, {"seed": 1}, {"log_hinge": True}])
def test_a_record_of_other_settings_is_refused(tmp_path, change):
    made_up(tmp_path, {"one": {"recipe": "paper"}}, {"one": (1, 1)})
    with pytest.raises(ValueError, match=f"one was made with another {next(iter(change))}"):
        Study({"one": change | {"recipe": "paper"}}, "cpu", tmp_path).seeds("one")


def test_runs_on_different_rows_share_no_table(tmp_path):
    study = made_up(tmp_path, {"a": {}, "b": {}}, {"a": (1, 1), "b": (1, 1)}, sha=None)
    with pytest.raises(ValueError, match="different rows"):
        method_line(study, ["a", "b"])


def test_the_best_trial_is_best_with_a_beam_too_and_waits_for_the_others(tmp_path):
    runs = {name: {} for name in ("trial_ppr_0", "trial_ppr_1", "trial_mrt_0", "trial_mrt_1")}
    study = made_up(tmp_path, runs, dict(zip(runs, [(0.9, 0.7), (0.85, 0.85), (1, 1)], strict=False)))
    assert beyond.winners(study, {"ppr": [{}, {}], "mrt": [{}, {}]}) == {"ppr": 1}


def test_only_runs_alone_on_the_same_machine_are_timed(tmp_path):
    machines = {"qqp_t5_mle": ("A", 2), "qqp_t5_mrt": ("B", 2), "qqp_t5_brio": ("A", 1)}
    machines |= {"qqp_t5_ppr": ("B", 2), "qqp_t5_ppr_seed1": ("A", 2)}
    study = made_up(tmp_path, dict.fromkeys(machines, {}), dict.fromkeys(machines, (1, 1)))
    for name, (processor, threads) in machines.items():
        hardware = {"device": "cpu", "processor": processor, "instructions": "AVX2", "threads": threads}
        study.records[name] |= {"hardware": hardware, "log": [{"seconds": 1}]}
    assert beyond.timed(study, ppr.methods_of(study, "qqp_t5")) == {
        "qqp_t5_mle": study.records["qqp_t5_mle"],
        "qqp_t5_ppr": study.records["qqp_t5_ppr_seed1"],
    }


def test_a_study_with_no_records_gives_a_page_and_no_verdict(tmp_path):
    groups = [*ppr.CELLS, "bip", "wmt"]
    names = [f"{group}_{method}" for group in groups for method in ppr.METHODS] + [
        *ppr.MIXES,
        "paraphrase_ppr",
    ]
    names += [f"weak_{data}_{variant}" for data in ("qqp", "mscoco") for variant in mbrpg.VARIANTS]
    page = Page(Study({name: {} for name in names}, "paper", tmp_path))
    sections = [ppr.main_tables, ppr.beam_figures, ppr.ablation, ppr.bip, ppr.translation, ppr.examples]
    for section in [
        *sections,
        mbrpg.on_qqp,
        mbrpg.selectors,
        mbrpg.elsewhere,
        beyond.against_time,
        beyond.quality,
    ]:
        section(page)
    assert {row["Verdict"] for row in page.claims.values()} == {"**can't tell at this budget**"}


def test_a_readme_without_its_marks_is_not_rewritten():
    with pytest.raises(ValueError, match="needs a line <!-- headlines -->"):
        fill_in("# Title\n<!-- end -->\n", "headlines", "new")


def test_a_tasks_lead_pairs_the_rows_and_needs_equal_time(tmp_path):
    runs = {"a": {}, "a_seed1": {"seed": 1}, "b": {}, "longer": {"minutes": 30}}
    rows = {"a": [0.2, 0.9], "a_seed1": [0.4, 0.7], "b": [0.25, 0.75], "longer": [0, 0]}
    more = {name: {"utilities": own, "hardware": {"device": "cuda"}} for name, own in rows.items()}
    study = made_up(tmp_path, runs, dict.fromkeys(runs, (0, 0)), **more)
    assert tasks.paired_lead(study, "a", "b") == "+5.0 (+5.0 to +5.0)"
    assert tasks.paired_lead(study, "a", "missing") == ""
    with pytest.raises(ValueError, match="differ in their test rows, minutes or machine"):
        tasks.paired_lead(study, "a", "longer")


def test_a_tasks_lead_over_seeds_needs_several_on_both_sides(tmp_path):
    means = {"t_ppr": 0.5, "t_ppr_seed1": 0.56, "t_mle": 0.4, "t_mle_seed1": 0.48}
    runs = {name: {"seed": int("seed" in name)} for name in means}
    more = {name: {"after": {"utility": mean}} for name, mean in means.items()}
    study = made_up(tmp_path, runs, dict.fromkeys(runs, (0, 0)), **more)
    (said,) = tasks.over_seeds(study, "t")
    assert "Over 2 seeds" in said and "+9.0 ± 10.0" in said  # standard errors of 3 and 4

    del runs["t_mle_seed1"]
    assert tasks.over_seeds(Study(runs, "cpu", tmp_path), "t") == []


def test_each_noise_has_its_own_row_and_shares_the_true_pairs_of_its_rate(tmp_path):
    scores = {"gold": [0.12, 0.14], "loss": [0.01, 0.03], "true": [0.15]}
    runs = {asked: name for name, asked in noisy_runs().items()}
    for way, own in scores.items():
        for seed, score in enumerate(own):
            write_record(tmp_path / f"{runs['commongen', way, seed, 'copied', 0.6]}.json", {"score": score})
    rows = other_noise_rows(tmp_path)
    assert rows["60% copied"]["Sifting's lead over dropping"] == "+11.0 ± 2.8"  # twice the root of 1 + 1
    assert rows["60% cut short"] == {"True pairs alone": [15], "Sifting's lead over dropping": "not run yet"}
    assert "True pairs alone" not in rows["20% copied"]


def test_a_claim_shows_the_papers_lead_and_is_judged_without_it(tmp_path):
    scores = {
        "mscoco_t5_ppr": 0.80,
        "mscoco_t5_ppr_seed1": 0.81,
        "mscoco_t5_brio": 0.9,
        "mscoco_t5_brio_seed1": 0.91,
    }
    runs = {name: {"seed": int("seed" in name)} for name in scores}
    page = Page(made_up(tmp_path, runs, {name: (score, 0) for name, score in scores.items()}), ["## Here"])
    page.claim("PPR leads", ppr.over_rivals(page, "mscoco_t5_{}", ["brio"]))
    (row,) = page.claims.values()
    assert row["Verdict"] == "**does not hold**"
    assert row["In the paper"] == "*+14.2*"  # 95.96 against 81.74
