"""`pprlib generate`: a row out for each row in, and no finished row lost."""

import csv
import io
import json
import sys

import pytest

from pprlib.__main__ import main
from pprlib.core.terminal import say
from pprlib.runs import rewriting
from pprlib.training.trained import Rewriter


@pytest.fixture
def command(saved, rows, tmp_path):
    lines = [f"{n:03},{'' if n == 2 else row['source']},old" for n, row in enumerate(rows[:10])]
    (tmp_path / "in.csv").write_text("\n".join(["id,text,prediction", *lines]))
    return lambda name: [
        "generate",
        saved("bart"),
        str(tmp_path / "in.csv"),
        "--output",
        str(tmp_path / name),
    ]


def test_every_row_keeps_its_place_and_its_columns(command, tmp_path):
    assert main(command("a.csv")) == main(command("a.jsonl")) == main(command("a.txt")) == 0
    table = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert table == [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in table] == (tmp_path / "a.txt").read_text().splitlines()
    assert [row["id"] for row in table] == [f"{n:03}" for n in range(10)]
    assert table[2] == {"source": "", "prediction": "", "id": "002", "prediction_2": "old"}


@pytest.mark.parametrize("ending", ["csv", "jsonl", "txt"])
def test_a_stopped_job_keeps_its_rows_and_goes_on(command, tmp_path, monkeypatch, capsys, ending):
    calls, cut, whole = [], tmp_path / f"cut.{ending}", tmp_path / f"whole.{ending}"

    def counted(self, rows, num_beams, call=Rewriter.__call__):
        calls.append(len(rows))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return call(self, rows, num_beams)

    monkeypatch.setattr(rewriting, "AT_ONCE", 3)
    monkeypatch.setattr(Rewriter, "__call__", counted)
    assert main(command(cut.name)) == 130 and cut.read_text().count("\n") == 6 + (ending == "csv")
    cut.write_bytes(cut.read_bytes() + b"half a ro")
    assert main([*command(cut.name), "--num-beams=2"]) == 1 and "another num_beams" in capsys.readouterr().err
    assert main(command(cut.name)) == 0 and calls[3:] == [3, 1]
    assert main(command(whole.name)) == 0 and cut.read_bytes() == whole.read_bytes()
    assert not list(tmp_path.glob("*.json"))


def test_text_reaches_the_terminal_as_text(command, monkeypatch, capsys):
    say("a\x1b[2Jb\x9b\n")
    assert capsys.readouterr().err == "a\\x1b[2Jb\\x9b\n\n"
    monkeypatch.setattr(Rewriter, "__call__", lambda self, rows, num_beams: ["școală"] * len(rows))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert main(command("unused")[:3]) == 0 and written.getvalue().decode().startswith("școală\n")
