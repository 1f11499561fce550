import codecs
import gzip
import http.client
import json
import re
from urllib.parse import urlsplit

import pytest
from viz.browser import viewing

from tgd import FormatError
from tgd.viz import files
from tgd.viz.server import Viewer


def get(url, path, host=None):
    address = urlsplit(url).netloc
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.request("GET", path, headers={"Host": host or address})
    with connection.getresponse() as response:
        return response.status, response.read()


def test_it_serves_the_page_and_the_one_file_on_loopback(run):
    with Viewer(run / "trace.json") as viewer:
        assert viewer.socket.getsockname()[0] == "127.0.0.1"
    with viewing(run / "trace.json") as url:
        assert get(url, "/")[1].startswith(b"<!doctype html>")
        assert json.loads(get(url, "/file")[1]) == json.loads((run / "trace.json").read_text())
        for path in ("/recording.json", "/../server.py", "/%2e%2e/server.py", "/trace/", str(run / "recording.json")):
            assert get(url, path)[0] == 404


def test_it_answers_only_to_this_machines_names(run):
    with viewing(run / "trace.json") as url:
        assert [get(url, "/file", host)[0] for host in ("localhost:9000", "127.0.0.1")] == [200, 200]
        for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:80"):
            assert [get(url, path, host)[0] for path in ("/", "/file")] == [403, 403]


def test_a_port_in_use_is_named(run):
    with Viewer(run / "trace.json") as viewer, pytest.raises(OSError, match=f"port {viewer.server_address[1]}"):
        Viewer(run / "trace.json", viewer.server_address[1])


@pytest.mark.parametrize("name", ["trace.json", "recording.json"])
def test_a_file_that_is_cut_anywhere_says_so(run, tmp_path, name):
    whole = (run / name).read_bytes().strip()
    decimals = [match.end() for match in re.finditer(rb":\d+\.", whole)]
    for length in {*range(1, 200), *range(1, len(whole), len(whole) // 97), *decimals, len(whole) - 1}:
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(FormatError, match="is cut short"):
            files.read(tmp_path / name)


def test_a_file_that_an_editor_saved_again_is_read(run, tmp_path):
    trace = json.loads((run / "trace.json").read_text())
    (tmp_path / "t").write_bytes(codecs.BOM_UTF8 + json.dumps(trace, indent=2).replace("\n", "\r\n").encode())
    assert json.loads(files.read(tmp_path / "t")) == trace


@pytest.mark.parametrize("name", ["trace.json", "recording.json"])
def test_a_gzipped_file_is_read_within_the_same_limit(run, tmp_path, name, monkeypatch):
    (path := tmp_path / "t.gz").write_bytes(packed := gzip.compress((run / name).read_bytes()))
    assert files.read(path) == files.read(run / name)
    for content, message in [(packed[:-20], "is cut short"), (packed[:-8] + bytes(8), "is damaged")]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(FormatError, match=message):
            files.read(tmp_path / "bad")
    monkeypatch.setattr(files, "_MAX_BYTES", len(packed))
    with pytest.raises(FormatError, match="too much for a browser"):
        files.read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"\x89PNG\r\n\xff", "is neither a trace nor a recording"),
        (b'{"model_type": "llama"}', "is neither a trace nor a recording"),
        (b"[1, 2]", "is neither a trace nor a recording"),
        (b'{"traceEvents": []}', "Chrome trace that tgd did not write"),
        (b'{"traceEvents": [], "tgd": {"version": 2}}', "trace of version 2, and this tgd reads version 1"),
        (b'{"tgd_recording": 2, "nodes": 0}', "recording of version 2, and this tgd reads version 1"),
        (b'{"traceEvents": [{"ph": "X", "pid": 1, "ts": "1"}], "tgd": {"version": 1}}', "$.traceEvents[0].ts"),
        (b'{"tgd_recording": 1, "nodes": [["NEG", "int32", "", [0]]]}', "refers to something that it does not hold"),
        (b'{"a": ' + b"[" * 100_000, "is damaged"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_foreign_file_is_told_what_it_is(tmp_path, content, message):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(FormatError, match=f"^{re.escape(str(path))} .*{re.escape(message)}"):
        files.read(path)
