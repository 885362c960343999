import csv
import json

import pytest

from pprlib import side_by_side, tally_ab_sheet, write_ab_sheet


@pytest.fixture
def runs(tmp_path):
    for name, numbers, mark in [("first", range(21), "=good"), ("second", reversed(range(20)), "poor é")]:
        (tmp_path / name).mkdir()
        lines = (json.dumps({"source": f"s{n}", "prediction": f'{mark}, "{n}";'}) + "\n" for n in numbers)
        (tmp_path / name / "predictions.jsonl").write_text("".join(lines))
    return tmp_path / "first", tmp_path / "second"


@pytest.fixture
def sheet(runs, tmp_path):
    write_ab_sheet(*runs, tmp_path / "sheet.csv", seed=0)
    with open(tmp_path / "sheet.csv", newline="", encoding="utf-8-sig") as file:
        return tmp_path / "sheet.csv", list(csv.DictReader(file))


def fill(path, rows, encoding="utf-8", delimiter=","):
    with open(path, "w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def test_outputs_are_matched_by_source(runs):
    table = side_by_side(*runs)
    assert len(table) == 20 and list(table.loc["s3"]) == ['=good, "3";', 'poor é, "3";']


def test_the_sheet_is_blind_shuffled_inert_and_never_overwritten(runs, sheet):
    path, rows = sheet
    assert "first" not in path.read_text() and [row["source"] for row in rows] != [f"s{n}" for n in range(20)]
    assert sum(row["A"].startswith("'=good") for row in rows) == 10
    with pytest.raises(FileExistsError):
        write_ab_sheet(*runs, path)


@pytest.mark.parametrize("encoding, delimiter", [("utf-8-sig", ","), ("cp1252", ";"), ("utf-16", "\t")])
def test_tally(sheet, encoding, delimiter):
    path, rows = sheet
    answers = ["good"] * 12 + ["poor"] * 3 + ["Tie"] * 2 + [""] * 3
    for row, answer in zip(rows, answers, strict=True):
        row["better"] = (" a" if answer in row["A"] else "B") if answer in ("good", "poor") else answer
    fill(path, rows[-2::-1], encoding, delimiter)  # in another order, and without the last row
    assert tally_ab_sheet(path) == {"wins": {"first": 12, "second": 3}, "ties": 2, "unanswered": 3}


@pytest.mark.parametrize(
    "change, message", [({"better": "both"}, "id 1: 'better' must be"), ({"id": "2"}, "twice")]
)
def test_a_spoilt_sheet(sheet, change, message):
    path, rows = sheet
    fill(path, [rows[0] | change, *rows[1:]])
    with pytest.raises(ValueError, match=message):
        tally_ab_sheet(path)
