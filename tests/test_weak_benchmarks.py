import json

import pytest

from pprlib.data.weak_benchmarks import SIZES
from pprlib.runs.data import find_data


@pytest.fixture
def small(monkeypatch):
    for name, sizes in SIZES.items():
        monkeypatch.setitem(SIZES, name, {split: size and size // 1000 for split, size in sizes.items()})


def test_quora(tmp_path, small):
    lines = [f"q{n}\tr{n}\t{n % 2}\nr{n}\tq{n}\t{n % 2}\n" for n in range(300)]
    (file := tmp_path / "quora.tsv").write_text("question1\tquestion2\tis_duplicate\n" + "".join(lines))
    assert find_data(f"quora-s:{file}").num_rows == {"train": 100, "validation": 3, "test": 30}
    splits = find_data(f"quora-u:{file}")
    assert splits.num_rows == {"train": 127, "validation": 3, "test": 20}
    assert sorted(int(text[1:]) for part in splits.values() for text in part["source"]) == list(
        range(1, 300, 2)
    )


def test_twitter_holds_out_only_what_people_labelled(tmp_path, small):
    (tmp_path / "auto.txt").write_text("".join(f"auto {n}\tother {n}\n" for n in range(120)))
    with pytest.raises(FileNotFoundError, match="one with votes"):
        find_data(f"twitter:{tmp_path}")
    (tmp_path / "test.txt").write_text("".join(f"voted {n}\tother {n}\t(5,6)\tlink\n" for n in range(9)))
    splits = find_data(f"twitter:{tmp_path}")
    assert splits.num_rows == {"train": 110, "validation": 1, "test": 5}
    assert [{text.split()[0] for text in part["source"]} for part in splits.values()] == [
        {"auto"},
        {"voted"},
        {"voted"},
    ]


def test_mscoco(tmp_path, small):
    for part in ("train", "val"):
        captions = [{"image_id": n // 5, "caption": f"{part} {n}"} for n in range(150)]
        (tmp_path / f"captions_{part}2014.json").write_text(json.dumps({"annotations": captions}))
    splits = find_data(f"mscoco:{tmp_path}")
    assert splits.num_rows == {"train": 30, "validation": 3, "test": 20}
    assert len(splits["test"][0]["references"]) == 4 and splits["test"][0]["source"].startswith("val")


def test_too_small_a_copy(tmp_path):
    (tmp_path / "quora.csv").write_text("sentence1,sentence2,label\na,b,1\n")
    with pytest.raises(ValueError, match="take 133,000"):
        find_data(f"quora-s:{tmp_path / 'quora.csv'}")
