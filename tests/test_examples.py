import pytest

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
    rows = [row for part in sample_examples().values() for row in part]
    texts = [text for row in rows for text in (row["source"], *row["references"])]
    assert len(texts) == len(set(texts)) == 2 * len(rows) >= 800
