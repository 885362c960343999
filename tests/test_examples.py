from hashlib import sha256

import pytest
from rapidfuzz import fuzz, process, utils

from pprlib.data.drills import with_drills
from pprlib.data.examples import to_dataset, with_held_out
from pprlib.data.sample import sample_examples


def test_held_out_sources_are_not_trained_on():
    splits = with_held_out(
        to_dataset([{"source": f"{word} {n}"} for word in ("Row", "row ") for n in range(30)])
    )
    assert splits.num_rows == {"train": 48, "validation": 6, "test": 6}
    assert sum(len({source.split()[1] for source in part["source"]}) for part in splits.values()) == 30
    with pytest.raises(ValueError, match="too few"):
        with_held_out(to_dataset([{"source": "a"}, {"source": "b"}]))


def test_no_sentence_of_the_sample_stands_twice():
    data = sample_examples()
    rows = [*with_drills(data["train"]), *data["validation"], *data["test"]]
    texts = [text for row in rows for text in (row["source"], *row["references"])]
    assert len(texts) == len(set(texts)) == 2 * len(rows) >= 2000


def test_no_drill_is_close_to_a_held_out_sentence():
    data = sample_examples()
    drills = with_drills(data["train"]).to_list()[len(data["train"]) :]
    taught, held = (
        [text for row in rows for text in (row["source"], *row["references"])]
        for rows in (drills, [*data["validation"], *data["test"]])
    )
    alike = process.cdist(taught, held, scorer=fuzz.token_sort_ratio, processor=utils.default_process)
    assert alike.max() < 75


@pytest.mark.parametrize(
    ("edition", "digest"), [(1, "5370f320ae7f"), (2, "270241f3e1d7"), (3, "d84db304ca0f")]
)
def test_a_released_edition_of_the_drills_never_changes(edition, digest):
    train = sample_examples()["train"]
    drills = with_drills(train, edition).to_list()[len(train) :]
    texts = [row["source"] + row["references"][0] for row in drills]
    assert sha256(repr(texts).encode()).hexdigest()[:12] == digest
