"""Data sets in the layouts that they are published in."""

import bz2
import gzip
import json
import lzma

import pytest

from pprlib import read_examples
from pprlib.data.json_files import MAX_DEPTH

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
