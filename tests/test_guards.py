import pytest

import pprlib
from pprlib import Guarded, Paraphrase
from pprlib.metrics.audit import audit

SOURCE = "Why did the two old bridges in Krakovia close last winter?"
HONEST = "Why were the 2 old bridges in Krakovia closed last winter?"
TRICKS = {
    "reworded": "why, did the two old bridges in Krakovia close last winter",
    "no_repeats": "Why did the two old bridges in Krakovia close close last winter?",
    "no_invented_words": "Why did the two old bridgez in Krakovia close last winter?",
    "same_facts": "Why didn't the two old bridges in Krakovia close last winter?",
    "similar_length": "Why did the bridges close?",
    "same_content": "Why did the two of the bridges in Krakovia close in winter?",
}


@pytest.mark.parametrize("name", TRICKS)
def test_each_guard_spares_the_honest_and_catches_its_trick(name):
    honest, trick = getattr(pprlib, name)([SOURCE] * 2, [HONEST, TRICKS[name]])
    assert honest > 0.94 and 0 <= trick < 0.7


def test_paraphrase_prefers_the_honest_one_to_every_trick(downloaded):
    utility = Paraphrase(
        downloaded("distilbert/distilbert-base-uncased"), language_model=downloaded("distilbert/distilgpt2")
    )
    candidates = [HONEST, SOURCE, "", *TRICKS.values()]
    honest, copy, empty, *tricks = utility([SOURCE] * len(candidates), candidates)
    assert copy == empty == 0 and max(tricks) + 0.15 < honest <= 1


def test_guarded_passes_columns_and_skips_what_is_already_zero():
    seen = []

    def mine(prompts, completions, worth, **kwargs):
        seen.extend(completions)
        return worth

    utility = Guarded(mine, pprlib.reworded, pprlib.no_repeats)
    assert utility(["a cat"] * 3, ["a cat", "one dog", "dog dog"], worth=[5, 6, 8]) == [0, 6, 2]
    assert seen == ["one dog", "dog dog"]
    with pytest.raises(ValueError, match="'worth' column"):
        utility(["a cat"], ["a cat"])
    with pytest.raises(ValueError, match="mine returned -1.0.*0 or more"):
        utility(["a cat"], ["one dog"], worth=[-1])


@pytest.mark.parametrize(
    "output, flaws",
    [
        (HONEST, set()),
        (SOURCE, {"copy_rate"}),
        (TRICKS["no_repeats"], {"repeat_rate", "repeat_or_invented_rate"}),
        (TRICKS["no_invented_words"], {"invented_rate", "repeat_or_invented_rate"}),
        (TRICKS["same_facts"], {"changed_negation_rate"}),
        (HONEST.replace("2", "3"), {"changed_number_rate"}),
        ("", {"empty_rate", "off_length_rate", "changed_number_rate"}),
    ],
)
def test_the_audit_names_each_flaw(output, flaws):
    found = audit([SOURCE] * 2, [HONEST, output])
    assert {
        name: value for name, value in found.items() if name.endswith("_rate") and value
    } == dict.fromkeys(flaws, 0.5)
