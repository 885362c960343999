"""Files as people save them must give the same examples as a clean one."""

import csv
import io
import json
import random

import datasets
import openpyxl
import pandas as pd
import pytest

from pprlib import read_examples
from pprlib.data.examples import renamed

PAIRS = [
    ("How do I order a café au lait?", "What’s the way to get one?"),
    ("NA", "null"),
    ("007", "Bond, James"),
    ('He said "no"; twice.', '"Twice", he said.'),
    ("Where is the naïve señor going?", "Where does the señor go?"),
]
EXPECTED = [{"source": source, "references": [reference]} for source, reference in PAIRS]
FRAME = pd.DataFrame(PAIRS, columns=["input", "output"])


def examples_in(*args, **options):
    """The rows, less the columns that repeat the source and references under their own names."""
    found = read_examples(*args, **options)
    return found.remove_columns(renamed(found)).to_list()


@pytest.fixture
def read(tmp_path):
    def examples(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return examples_in(tmp_path / name, **options)

    return examples


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_habits(read, seed):
    pick = random.Random(seed).choice
    header = pick([["source", "reference"], ["QUESTION 1", "Question 2"], [" Text ", "Paraphrase"]])
    above, gap = pick([[], [["Sentences"], []], [["Export, March", ""]]]), pick([[], [[]], [["", ""]]])
    rows = [*above, header, *PAIRS[:2], *gap, *PAIRS[2:], *gap]
    text = table(
        [[*row, ""] for row in rows] if pick([0, 1]) else rows,
        delimiter=pick(",;\t|"),
        lineterminator=pick(["\n", "\r\n", "\r"]),
        quoting=pick([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    encoding = pick(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
    assert read(pick(["a.csv", "a.tsv", "A.CSV", "a.txt"]), text.encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    "encoding, text",
    [
        ("cp1251", "Как мне научиться готовить дома и не тратить на это много времени?"),
        ("cp932", "家で料理を学ぶには、どうすればいいですか。時間はあまりありません。"),
        ("gb18030", "我怎样才能在家里学会做饭，而且不用花很多时间？"),
        ("cp1252", "Größere Äpfel kosten 3 € – natürlich."),
    ],
)
def test_other_scripts(read, caplog, encoding, text):
    assert read("a.txt", text.encode(encoding))[0]["source"] == text and "was read as" in caplog.text
    assert read("a.txt", text.encode(encoding), encoding=encoding)[0]["source"] == text


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", FRAME.to_json(orient="records", lines=True)),
        ("a.json", FRAME.to_json(orient="records", lines=True)),
        ("a.jsonl", FRAME.to_json(orient="records", indent=1)),
        ("a.json", FRAME.to_json()),
        ("a.json", json.dumps(FRAME.to_dict("list"))),
        ("a.json", json.dumps({"version": 1, "data": EXPECTED})),
        ("a.json", json.dumps([{"Source": s, "targets": [r]} for s, r in PAIRS])),
        ("a.parquet", FRAME.to_parquet()),
        ("a.csv", FRAME.to_csv()),
        ("a.csv", pd.DataFrame(EXPECTED).to_csv(index=False)),
        ("a.csv", "sep=;\n" + FRAME.to_csv(sep=";", index=False)),
        ("a.csv", f"```csv\n{FRAME.to_csv(index=False)}```\n"),
        ("a.csv", table(PAIRS)),
    ],
    ids=range(13),
)
def test_formats(read, name, content):
    assert read(name, content) == EXPECTED


def test_rows_in_memory_and_on_the_hub(monkeypatch, tmp_path):
    dataset, asked = datasets.Dataset.from_pandas(FRAME), []
    dataset.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: asked.append(name) or {"dev": dataset})
    for data in (FRAME, dataset, FRAME.to_dict("records"), tmp_path / "saved"):
        assert examples_in(data) == EXPECTED
    assert examples_in("someone/pairs#en", "validation") == EXPECTED
    assert asked == [("someone/pairs", "en")]


def test_a_workbook(tmp_path):
    book, file = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes on the data"])
    sheet = book.create_sheet("March")
    for row in [
        ["Our pairs"],
        [],
        [None, "Text", "Rewrite"],
        *((None, *pair) for pair in PAIRS),
        [None, 42, 0.5],
    ]:
        sheet.append(row)
    book.save(file)
    assert examples_in(file) == [*EXPECTED, {"source": "42", "references": ["0.5"]}]
    book.copy_worksheet(sheet), book.save(file)
    with pytest.raises(ValueError, match="several sheets.*#March"):
        read_examples(file)
    assert len(read_examples(f"{file}#March")) == 6


def test_stray_quotes_in_a_tsv_are_text(read):
    pairs = [('"Open quote', "b"), ("c", 'closed later"'), ('"Whole"', '5" nails')]
    found = read("a.tsv", "source\treference\n" + "".join(f"{s}\t{r}\n" for s, r in pairs))
    assert [(row["source"], *row["references"]) for row in found] == pairs
    assert read("a.tsv", 'source\treference\n"two\nlines"\tb\nc\td\n')[0]["source"] == "two\nlines"


def test_a_line_is_one_sentence(read):
    lines = ["Well, yes; and no.", '"Quoted" at the start.', "text", "a\u2028b"]
    assert [row["source"] for row in read("a.txt", "\n".join(lines))] == lines
    assert [row["source"] for row in read("a.csv", "\n".join(["Sentence", *lines[:2]]))] == lines[:2]


def test_a_label_keeps_the_ones_and_dropped_rows_are_counted(read, caplog):
    glue = (
        "id\tquestion1\tquestion2\tis_duplicate\n1\ta\tb\t1\n2\tc\td\t0\n3\t\te\t1\n4\tf\tg\n5\th\ti\t1E+00\n"
    )
    assert [row["id"] for row in read("a.tsv", glue)] == ["1", "5"]
    assert (
        "dropped 3 of 5 rows: 1 labelled as no paraphrase, 1 with no source, 1 with no label" in caplog.text
    )
    assert len(read("a.tsv", glue, label_column="none")) == 4
    assert read("a.csv", "text,target,label\na,b,sport\n")[0]["label"] == "sport"
    assert len(read("a.csv", "text,label\na,0\nb,1\n")) == 2  # no pairs, so no paraphrase label


def test_twitter_and_coco(read, caplog):
    tweets = "Tea &amp; cake \tCake and tea \t(5,6)\tlink\n\na\tb\t(3,6)\tlink\na\tc\t(1,6)\tlink\n"
    tweets += "a\t\td\t(4,6)\tlink\na\te\tf\t(6,6)\tlink\n"
    assert [(row["source"], *row["references"]) for row in read("a.txt", tweets)] == [
        ("Tea & cake", "Cake and tea"),
        ("a", "d"),
    ]
    assert "dropped 3 of 5" in caplog.text
    captions = [{"image_id": n % 2, "caption": f"Photo {n}. \n"} for n in range(5)]
    first, _ = read("a.json", json.dumps({"images": [{}], "annotations": captions}))
    assert first == {"source": "Photo 0.", "references": ["Photo 2.", "Photo 4."]}


def test_named_and_numbered_columns(read):
    text = "Source,Before,After A,After B,Key Word\nweb,a,b,c,d\n"
    assert read("a.csv", text, source_column="before", reference_column="After A,After B") == [
        {"source": "a", "references": ["b", "c"], "source_2": "web", "key_word": "d"}
    ]
    assert read("a.csv", "text,ref 1,ref 2,constraints\na,b,,x; y\n") == [
        {"source": "a", "references": ["b"], "constraints": ["x", "y"]}
    ]
    assert read("a.tsv", "7\ta\tb\n", source_column=2, reference_column=3)[0]["references"] == ["b"]
    nested = {"source_column": "translation.en", "reference_column": "translation.ro"}
    assert read("a.jsonl", '{"translation": {"en": "a", "ro": "b"}}', **nested) == [
        {"source": "a", "references": ["b"]}
    ]


FINE = b'{"source": "fine", "id": 1}\n'


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", FINE + b"{oops", "line 2 is not JSON"),
        ("a.jsonl", FINE + b"[" * 100_000, "line 2.*nested over 63"),
        ("a.json", b"[" * 101 + b"]" * 101, "nested over 63"),
        ("a.jsonl", FINE + b'["a"]', "line 2.*not an object"),
        ("a.jsonl", FINE + b'{"source": "a", "references": [1]}', "line 2.*list of texts"),
        ("a.jsonl", FINE + b'{"source": "a", "id": "x"}', "column 'id'"),
        ("a.jsonl", b"", "no examples"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists.*#train"),
        ("a.txt", "é é é\n".encode() + b"caf\xe9", "line 2 is not valid utf-8"),
        ("a.txt", b"a\n" + b"b" * 1_000_001, "line 2 is longer than 1,000,000"),
        ("a.txt", b"b" * 5_000_000, "line 1 is longer than"),
        ("a.txt", bytes(range(256)) * 9, "NUL"),
        ("a.csv", b"text,target\na,b\nWell, yes,c\n", "line 3 has more cells"),
        ("a.csv", b'text,target\na,b\n"c,d\ne,f\n', "line 3: a quoted cell"),
        ("a.csv", b"text,source,target\na,b,c\n", "could each be meant. Set source_column"),
        ("a.csv", b"text,Text\na,b\n", "two columns are called"),
        ("a.csv", b"before,after\na,b\n", "line 1.*'before', 'after'.*source_column"),
        ("a.csv", b"text,target,label\na,b,1\nc,d,2\n", "line 3.*0 or 1.*label_column"),
        ("a.csv", b"kind,body\nnote,a\nquestion,b\nnote,c\n", "line 1.*'kind', 'body'"),
        ("a.xlsx", b"text,target", "as a workbook"),
        ("a.parquet", b"text,target", "as Parquet"),
    ],
    ids=range(21),
)
def test_refusals_name_the_file_the_place_and_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content)


def test_folders(data_folder):
    (data_folder / "validation.jsonl").unlink()
    FRAME.to_csv(data_folder / "Dev.csv", index=False)
    assert read_examples(data_folder).num_rows == {"train": 16, "validation": 5, "test": 4}
    assert examples_in(data_folder, split="validation") == EXPECTED
    with pytest.raises(ValueError, match="train, validation, test"):
        read_examples(data_folder, split="extra")
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        read_examples(data_folder / "missing.jsonl")
    with pytest.raises(FileNotFoundError, match="train.jsonl"):
        read_examples(data_folder.parent)
    FRAME.to_csv(data_folder / "train.csv")
    with pytest.raises(ValueError, match="both the train split"):
        read_examples(data_folder)
