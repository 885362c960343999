"""Downloads, from a local server that holds model-written rows in the publishers' layouts."""

import json
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet
import pytest

from pprlib.data.benchmarks import BENCHMARKS, git_hash
from pprlib.data.tasks import TASKS, Task
from pprlib.runs.data import find_data
from pprlib.runs.settings import resolve

PAIRS = [("The tea is hot.", "Ceaiul este fierbinte."), ("It rains.", "Plouă."), ("", "Gol.")]


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("PPRLIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def stop():
        server.shutdown()
        server.server_close()

    yield site, f"http://127.0.0.1:{server.server_port}", stop
    stop()


@pytest.fixture(params=BENCHMARKS)
def served(request, publisher, tmp_path, monkeypatch):
    name, (site, address, stop) = request.param, publisher
    expected = []
    for file in BENCHMARKS[name].files:
        if name == "wmt16":
            table = pyarrow.table({"translation": [{"en": en, "ro": ro} for en, ro in PAIRS]})
            pyarrow.parquet.write_table(table, site / file)
            expected.append(len(PAIRS))
        else:
            (site / file).write_text(json.dumps([{"id": 1, "source": a, "targets": [b]} for a, b in PAIRS]))
            expected.append(git_hash((site / file).read_bytes()))
    monkeypatch.setitem(BENCHMARKS, name, replace(BENCHMARKS[name], address=address, expected=expected))
    return name, site, tmp_path / "cache" / name, stop


def test_download_then_cache(served, caplog):
    name, _, cache, stop = served
    rows = [{"source": a, "references": [b]} for a, b in PAIRS[:2]]
    assert find_data(name)["validation"].to_list() == rows and "Left out 1 rows" in caplog.text
    assert {path.name for path in cache.iterdir()} == set(BENCHMARKS[name].files)
    stop()
    assert find_data(name)["test"].to_list() == rows


def test_a_wrong_download_is_refused_and_not_kept(served):
    name, site, cache, _ = served
    first = site / BENCHMARKS[name].files[0]
    first.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(OSError, match=f"Can't download .*{first.name}"):
        find_data(name)
    assert not list(cache.iterdir())


def test_offline_the_error_says_which_file_to_put_where(served):
    name, site, cache, stop = served
    stop()
    for file in BENCHMARKS[name].files:
        with pytest.raises(OSError, match=f"save it as {cache / file}"):
            find_data(name)
        (cache / file).write_bytes((site / file).read_bytes())
    assert len(find_data(name)["train"]) == 2
    (cache / file).write_text("<html>")
    with pytest.raises(ValueError, match="not the expected file.*Delete it"):
        find_data(name)


@pytest.mark.parametrize(
    "name, utility", [("asset", "sari"), ("jfleg", "gleu"), ("commongen", "bleu+coverage")]
)
def test_a_task_comes_from_its_parallel_files(publisher, monkeypatch, name, utility):
    site, address, _ = publisher
    splits = {split: (source, references, 3) for split, (source, references, _) in TASKS[name].splits.items()}
    monkeypatch.setitem(TASKS, name, Task(address, splits))
    for source, references, _ in splits.values():
        (site / source).parent.mkdir(exist_ok=True)
        (site / source).write_text("cook soup \ncook soup\nrun dog\n")
        for number, file in enumerate(references):
            (site / file).write_text(f"One {number}.\nTwo {number}.\nThree\u2028{number}.", encoding="utf-8")
    (site / file).write_text("<html>")
    with pytest.raises(OSError, match="1 lines, not 3"):
        find_data(name)
    (site / file).write_text("One.\nTwo.\nThree.")
    first, second = find_data(name)["train"]
    assert second["references"] == [f"Three\u2028{n}." for n in range(len(references))]
    assert first["source"] == "cook soup" and len(first["references"]) == 2 * len(references)
    assert second.get("concepts") == (["run", "dog"] if name == "commongen" else None)
    assert resolve({"dataset": name}).utility == utility
