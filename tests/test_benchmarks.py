"""Downloads, from a local server that holds model-written rows in the publishers' layouts."""

import json
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet
import pytest

from pprlib.data.benchmarks import BENCHMARKS, git_hash
from pprlib.runs.data import find_data

PAIRS = [("The tea is hot.", "Ceaiul este fierbinte."), ("It rains.", "Plouă."), ("", "Gol.")]


@pytest.fixture(params=BENCHMARKS)
def served(request, tmp_path, monkeypatch):
    name, site = request.param, tmp_path / "site"
    site.mkdir()
    expected = []
    for file in BENCHMARKS[name].files:
        if name == "wmt16":
            table = pyarrow.table({"translation": [{"en": en, "ro": ro} for en, ro in PAIRS]})
            pyarrow.parquet.write_table(table, site / file)
            expected.append(len(PAIRS))
        else:
            (site / file).write_text(json.dumps([{"id": 1, "source": a, "targets": [b]} for a, b in PAIRS]))
            expected.append(git_hash((site / file).read_bytes()))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setitem(BENCHMARKS, name, replace(BENCHMARKS[name], address=address, expected=expected))
    monkeypatch.setenv("PPRLIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def stop():
        server.shutdown()
        server.server_close()

    yield name, site, tmp_path / "cache" / name, stop
    stop()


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
