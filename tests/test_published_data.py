"""Data sets in the layouts that they are published in."""

import bz2
import gzip
import json
import lzma
import os
import random
import threading
import tracemalloc

import openpyxl
import pytest

from pprlib import read_examples
from pprlib.data.examples import renamed
from pprlib.data.json_files import MAX_DEPTH
from pprlib.data.text_files import Text

PAIRS = [("The kettle is on.", ["Tea is coming."]), ("Mind the step.", ["Watch your feet."])]


@pytest.fixture
def read(tmp_path):
    def pairs(files, **options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = read_examples(tmp_path if "split" in options else tmp_path / name, **options)
        return list(zip(found["source"], found["references"], strict=True))

    return pairs


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("packer, ending", [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")])
def test_packed_files(read, packer, ending):
    lines = packer.compress(jsonl(*({"input": s, "output": r} for s, r in PAIRS)).encode())
    assert read({f"train.jsonl.{ending}": lines}, split="train") == PAIRS
    assert read({f"a.csv.{ending}": packer.compress(b'text,target\n"a, b",c\n')}) == [("a, b", ["c"])]
    with pytest.raises(ValueError, match=f"Can't read.*b.jsonl.{ending}"):
        read({f"b.jsonl.{ending}": lines[:-9]})


@pytest.mark.parametrize(
    "source, reference, options",
    [
        ("train.source", "train.target", {}),
        ("x.train.orig", "x.train.simp.0", {}),
        ("train.src", "train.ref0", {}),
        ("train_source.txt", "train_target.txt", {}),
        ("news.train.en", "news.train.de", {"source_column": "en", "reference_column": "de"}),
    ],
)
def test_parallel_files(read, source, reference, options):
    files = {
        source: "The kettle is on.\r\nMind the step.\r\n\r\n",
        reference: "Tea is coming.\nWatch your feet.",
    }
    assert read(files, split="train", **options) == PAIRS
    with pytest.raises(ValueError, match=f"{reference} has 1"):
        read({reference: "Tea is coming.\n"}, split="train", **options)


def test_parallel_files_keep_every_reference_on_its_line(read):
    files = {"x.valid.orig": "a\n\nc\n", "x.valid.simp.0": "d\ne\nf\n", "x.valid.simp.1": "\nh\ni\n"}
    assert read(files, split="validation") == [("a", ["d"]), ("c", ["f", "i"])]


def test_instructions(read):
    rows = [{"instruction": "Soften this.", "input": "Go away.", "output": "Later?"}]
    rows += [{"instruction": "Greet me.", "input": "", "output": "Hello."}]
    expected = [("Soften this.\n\nGo away.", ["Later?"]), ("Greet me.", ["Hello."])]
    assert read({"a.jsonl": jsonl(*rows)}) == expected
    assert (
        read({"a.csv": "Instruction,Context,Response\nSoften this.,Go away.,Later?\nGreet me.,,Hello."})
        == expected
    )
    assert read({"a.jsonl": jsonl(*rows)}, source_column="input") == [("Go away.", ["Later?"])]


def test_sharegpt(read):
    turns = [{"from": "human", "value": "Ping?"}, {"from": "gpt", "value": "Pong."}]
    assert read({"a.jsonl": jsonl({"conversations": turns})}) == [("Ping?", ["Pong."])]


def test_a_refusal_names_the_inner_columns(read):
    with pytest.raises(ValueError, match="source_column.*'translation.fr', 'translation.it'"):
        read({"a.jsonl": jsonl({"translation": {"fr": "Merci.", "it": "Grazie."}})})


def test_columns_by_number_under_a_header(read):
    table = {"a.tsv": "id\tsentence1\tsentence2\tlabel\n1\ta\tb\t1\n2\tc\td\t0\n"}
    assert read(table, source_column=2, reference_column=3) == read(table) == [("a", ["b"])]


@pytest.mark.parametrize("line", ["Text, summary, and index are the editor's own work.", "Question, answer"])
def test_a_sentence_is_no_header(read, line):
    lines = ["It began to snow.", line, "Then, at last, it stopped.", "We went out."]
    assert [source for source, _ in read({"a.txt": "\n".join(lines)})] == lines


def test_an_unknown_format_is_refused(read):
    with pytest.raises(ValueError, match=r"format \.m2 is unknown"):
        read({"a.m2": "S She go home .\nA 1 2|||R:VERB|||goes\n"})
    assert read({"a.en": "She goes home."}) == [("She goes home.", [])]


def test_columns_that_may_be_references_are_named(read, caplog):
    read({"a.csv": "id,text,target\n1,a,b\n"})
    assert not caplog.text
    read({"b.csv": "text,mine\na,This one is a whole sentence.\n"}), read({"c.csv": "text,corrected\na,b\n"})
    assert "'mine' may hold references" in caplog.text and "'corrected' may hold" in caplog.text


@pytest.mark.parametrize("opening, closing", [("[", "]"), ('{"k": ', "}")])
def test_the_stated_depth_of_json_is_the_real_one(read, opening, closing):
    def nested(depth):
        return {
            "a.jsonl": f'{{"source": "a", "more": {opening * (depth - 1)}1{closing * (depth - 1)}}}\n' * 2
        }

    assert len(read(nested(MAX_DEPTH))) == 2
    with pytest.raises(ValueError, match=f"nested over {MAX_DEPTH}"):
        read(nested(MAX_DEPTH + 1))


@pytest.mark.parametrize(
    "cells, expected",
    [
        (["12", "-3"], [12, -3]),
        (["12", ""], [12, None]),
        (["1", "2.50e-01"], [1.0, 0.25]),
        (["007", "8"], ["007", "8"]),
        (["5", "1.200"], ["5", "1.200"]),
        (["5.125", "1.200"], [5.125, 1.2]),
        (["1", "NA"], ["1", "NA"]),
        (["12345678901234567890", "1"], ["12345678901234567890", "1"]),
        (["", ""], ["", ""]),
    ],
)
def test_a_column_of_numbers_holds_numbers(tmp_path, cells, expected):
    (path := tmp_path / "mine.csv").write_text("source,reference,n\n1,2,{}\n3,4,{}\n".format(*cells))
    found = read_examples(path).to_dict()
    assert repr(found["n"]) == repr(expected)
    assert (found["source"], found["references"]) == (["1", "3"], [["2"], ["4"]])
    assert read_examples(path, verbatim=True).to_dict()["n"] == cells


@pytest.fixture
def whole(tmp_path):
    def rows(name, text, **options):
        (tmp_path / name).write_text(text)
        found = read_examples(tmp_path / name, **options)
        return found.remove_columns(renamed(found)).to_list()

    return rows


def test_identifiers_and_texts_in_json_are_no_numbers(whole):
    assert whole("mine.csv", "source,user_id,paid\na,1,2") == [
        {"source": "a", "references": [], "user_id": "1", "paid": 2}
    ]
    assert whole("mine.jsonl", jsonl({"source": "a", "n": "1"}, {"source": "b", "n": "2"}))[0]["n"] == "1"


def test_the_cell_that_keeps_numbers_as_text_is_named(whole, caplog):
    whole("mine.csv", "source,n\na,1\nb,2\nc,about 3")
    assert "the column 'n' stays text, since 'about 3'" in caplog.text


def test_accents_are_joined_to_their_letters(whole):
    text = jsonl({"source": "the\u0301", "target": "cafe\u0301"})
    assert whole("mine.json", text) == [{"source": "th\xe9", "references": ["caf\xe9"]}]
    assert whole("mine.json", text, verbatim=True)[0]["source"] == "the\u0301"


def test_what_only_a_late_row_shows(whole, monkeypatch):
    monkeypatch.setattr("pprlib.data.examples.BATCH", 2)
    early = [{"source": "a", "n": 1, "more": {"x": 1}}] * 4
    late = {"source": "b", "target": "c", "n": 0.5, "more": {"y": "z"}, "topic": "d"}
    *_, before, last = whole("mine.jsonl", jsonl(*early, late))
    assert before == {"source": "a", "references": [], "n": 1, "more": {"x": 1, "y": None}, "topic": None}
    assert last == {"source": "b", "references": ["c"], "n": 0.5, "more": {"x": None, "y": "z"}, "topic": "d"}
    with pytest.raises(ValueError, match="one kind of value.*Field n "):
        whole("mine.jsonl", jsonl(*early, {"source": "b", "n": "many"}))


def test_a_late_row_may_be_wider_when_columns_go_by_number(whole):
    rows = whole("mine.csv", "a,b\n" * 60 + "c,d,e\n", source_column=1, reference_column=2)
    assert rows[-1] == {"source": "c", "references": ["d"], "3": "e"}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(path := tmp_path / "mine.csv")
    threading.Thread(target=path.write_text, args=["source,target\na,b\n"], daemon=True).start()
    assert read_examples(path)["references"][:] == [["b"]]


@pytest.mark.parametrize("name", ["mine.csv", "mine.tsv", "mine.jsonl", "mine.txt"])
def test_rows_are_never_all_in_python_at_once(tmp_path, monkeypatch, name):
    monkeypatch.setattr("pprlib.data.examples.BATCH", 100)
    line = {"csv": "{},b", "tsv": '{}\t"b', "jsonl": '{{"source": "{}"}}', "txt": "{}"}[name[5:]] + "\n"
    header = {"csv": "source,target\n", "tsv": "source\ttarget\n"}.get(name[5:], "")
    peaks = []
    for count in (5000, 10_000):
        (tmp_path / name).write_text(header + line.format("word " * 200) * count)
        tracemalloc.start()
        assert len(read_examples(tmp_path / name)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 500_000  # of five million more characters


def test_a_json_list_is_read_a_piece_at_a_time(tmp_path, monkeypatch):
    chance, path = random.Random(0), tmp_path / "list.json"
    marks = ['"}, {"', "],", "\\", "é", "\n", " ", "[", "x"]
    items = [
        {"source": f"{n} " + "".join(chance.choices(marks, k=9)) + ".", "more": [{"a": n}] * (1 + n % 3)}
        for n in range(60)
    ]
    monkeypatch.setattr(Text, "whole", None)
    for size, indent in [(7, None), (30, 2), (31, None), (500, "\t")]:
        monkeypatch.setattr("pprlib.data.text_files.MAX_TEXT", size)
        path.write_text("\n" + json.dumps(items, indent=indent) + "\n", "utf-8-sig", newline="\r\n")
        assert read_examples(path).remove_columns("references").to_list() == items


@pytest.mark.parametrize(
    "end", ['{"source": "c"}', '{"source": "c"},]', '{"source": c}]', '"c"] []', '"c" "d"]']
)
def test_a_json_list_that_goes_wrong_late_is_refused_with_its_line(tmp_path, end):
    (tmp_path / "list.json").write_text('[{"source": "a"},\n{"source": "b"},\n' + end)
    with pytest.raises(ValueError, match="line 3 is not JSON"):
        read_examples(tmp_path / "list.json")


def test_a_trainer_leaves_its_rows_in_arrow(make):
    peaks = []
    for count in (5_000, 15_000):
        data = read_examples([{"source": "a b", "references": ["b a"], "more": "c" * 500}] * count)
        tracemalloc.start()
        trainer = make(data=data, max_steps=1)
        peaks.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 500_000  # of five million more characters
    assert trainer.train().global_step == 1 and trainer.train_dataset[-1]["more"] == "c" * 500


def test_a_stray_cell_far_down_a_sheet_adds_no_rows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["source", "reference"]), book.active.append(["a b", "b a"])
    book.active["D1048576"] = " "
    book.save(tmp_path / "stray.xlsx")
    assert read_examples(tmp_path / "stray.xlsx")["references"][:] == [["b a"]]
