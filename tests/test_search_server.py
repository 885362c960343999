"""Against a real OpenSearch at PPRLIB_TEST_SEARCH_SERVER, and a local stand-in that misbehaves."""

import json
import os
import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pprlib import retrieve_pairs
from pprlib.data.sample import sample_examples
from pprlib.mbrpg import search_server

SENTENCES = ["a b", "b c", "c d"]


@pytest.fixture
def real():
    if not (url := os.environ.get("PPRLIB_TEST_SEARCH_SERVER")):
        pytest.skip("needs an OpenSearch server: set PPRLIB_TEST_SEARCH_SERVER to its URL")
    return url


def test_the_server_agrees_with_the_built_in_search_and_leaves_other_indices_alone(real):
    client, train = search_server.connect(real), sample_examples()["train"]
    client.index(index="pprlib-bystander", id=1, body={"words": "how do i"}, refresh=True)
    try:
        before = set(client.indices.get(index="pprlib-*"))
        ours, theirs = (retrieve_pairs(train, k=1, search_server=url).to_list() for url in (None, real))
        assert sum(
            a["references"] == b["references"] for a, b in zip(ours, theirs, strict=True)
        ) > 0.98 * len(ours)
        assert set(client.indices.get(index="pprlib-*")) == before
        assert client.count(index="pprlib-bystander")["count"] == 1
    finally:
        client.indices.delete(index="pprlib-bystander")


def test_the_index_is_deleted_after_an_interruption(real):
    client = search_server.connect(real)
    before = set(client.indices.get(index="pprlib-*"))
    with pytest.raises(KeyboardInterrupt), search_server.server_search(real, SENTENCES) as search:
        assert [[place for place, _ in hits] for hits in search(["d", "unknown"], 2)] == [[2], []]
        raise KeyboardInterrupt
    assert set(client.indices.get(index="pprlib-*")) == before


class StandIn(BaseHTTPRequestHandler):
    def answer(self):
        state, action = self.server, self.path.rpartition("/")[2]
        lines = self.rfile.read(int(self.headers.get("Content-Length", 0))).splitlines()
        state.requests.append((self.command, self.path, self.headers.get("Authorization")))
        status, body = (
            state.statuses.get(action, [200]).pop(0) if state.statuses.get(action) else 200,
            {"count": 3},
        )
        failing, state.failures[action] = (
            state.failures.get(action, 0),
            max(0, state.failures.get(action, 0) - 1),
        )
        if action == "_bulk":
            body = {
                "items": [
                    {"index": {"error": "queue full"} if failing and not n else {}}
                    for n in range(len(lines) // 2)
                ]
            }
        if action == "_msearch":
            hits = {"hits": [{"_id": "1", "_score": 1.0}]}
            body = {
                "responses": [
                    {"hits": hits, "_shards": {"failed": failing and not n}} for n in range(len(lines) // 2)
                ]
            }
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_GET = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(search_server.time, "sleep", lambda seconds: None)
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.requests, server.statuses, server.failures = [], {}, {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_passing_failures_are_retried_with_credentials_from_the_environment(stand_in, monkeypatch):
    monkeypatch.setenv("PPRLIB_SEARCH_USER", "user")
    monkeypatch.setenv("PPRLIB_SEARCH_PASSWORD", "word")
    stand_in.statuses, stand_in.failures = {"_bulk": [429], "_msearch": [503]}, {"_bulk": 3, "_msearch": 3}
    assert retrieve_pairs(SENTENCES, k=1, search_server=stand_in.url)["source"] == ["a b", "c d"]
    methods, paths, credentials = zip(*stand_in.requests, strict=True)
    assert set(credentials) == {"Basic dXNlcjp3b3Jk"} and (methods[0], methods[-1]) == ("PUT", "DELETE")
    assert {path.split("/")[1] for path in paths} == {paths[0][1:]}


@pytest.mark.parametrize(
    "action, message", [("_bulk", "1 of 3 sentences.*queue full"), ("_msearch", "1 of 3 queries")]
)
def test_lasting_failures_are_counted(stand_in, action, message):
    stand_in.failures = {action: 99}
    with pytest.raises(OSError, match=message):
        retrieve_pairs(SENTENCES, k=1, search_server=stand_in.url)
    assert stand_in.requests[-1][0] == "DELETE"


def test_refusals(stand_in):
    stand_in.statuses = {"_bulk": [401]}
    with pytest.raises(OSError, match="Set PPRLIB_SEARCH_USER"):
        retrieve_pairs(SENTENCES, k=1, search_server=stand_in.url)
    with pytest.raises(ValueError, match="out of the URL") as refusal:
        retrieve_pairs(SENTENCES, k=1, search_server=stand_in.url.replace("//", "//user:secret@"))
    assert "secret" not in str(refusal.value)
    with pytest.raises(ValueError, match="must be a URL"):
        retrieve_pairs(SENTENCES, k=1, search_server="localhost")


def test_a_rejected_key_is_named(stand_in, monkeypatch):
    monkeypatch.setenv("PPRLIB_SEARCH_API_KEY", "made-up")
    stand_in.statuses = {"_bulk": [401]}
    with pytest.raises(OSError, match="rejected the key"):
        retrieve_pairs(SENTENCES, k=1, search_server=stand_in.url)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_the_hint_for_a_self_signed_certificate_works(monkeypatch, tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.requests, server.statuses, server.failures = [], {}, {}
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}"
        with pytest.raises(OSError, match="SSL_CERT_FILE"):
            retrieve_pairs(SENTENCES, k=1, search_server=url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert retrieve_pairs(SENTENCES, k=1, search_server=url)["source"] == ["a b", "c d"]
        server.shutdown()
