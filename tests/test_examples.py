import pytest

from pprlib import read_examples
from pprlib.data.examples import to_dataset, with_held_out
from pprlib.data.sample import sample_examples


def test_a_file(tmp_path):
    file = tmp_path / "pairs.jsonl"
    text = '\ufeff{"source": "007", "references": "NA"}\r\n\r\n{"source": "a\u2028b", "id": 3}'
    file.write_bytes(text.encode())
    assert read_examples(file).to_list() == [
        {"source": "007", "references": ["NA"], "id": None},
        {"source": "a\u2028b", "references": [], "id": 3},
    ]


def test_a_folder(data_folder):
    assert read_examples(data_folder).num_rows == {"train": 16, "validation": 4, "test": 4}
    assert len(read_examples(data_folder, split="train")) == 16
    with pytest.raises(ValueError, match="train, validation, test"):
        read_examples(data_folder, split="dev")


@pytest.mark.parametrize(
    "line, message",
    [
        (b"{oops", "line 2 is not JSON"),
        (b"[" * 100_000, "line 2 is not JSON"),
        (b'["a"]', "line 2.*not an object"),
        (b'{"text": "a"}', "line 2.*only 'text'"),
        (b'{"source": " "}', "line 2.*not empty"),
        (b'{"source": "a", "references": [1]}', "line 2.*list of texts"),
        (b'{"source": "caf\xe9"}', "line 2 is not UTF-8"),
        (b'{"source": "a", "id": "x"}', "column 'id'"),
    ],
    ids=range(8),
)
def test_bad_lines_are_located(tmp_path, line, message):
    (tmp_path / "bad.jsonl").write_bytes(b'{"source": "fine", "id": 1}\n' + line)
    with pytest.raises(ValueError, match=f"bad.jsonl.*{message}"):
        read_examples(tmp_path / "bad.jsonl")


def test_nothing_to_read(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        read_examples(tmp_path / "missing.jsonl")
    with pytest.raises(FileNotFoundError, match="train.jsonl"):
        read_examples(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(ValueError, match="no examples"):
        read_examples(tmp_path / "empty.jsonl")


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
