"""`tgd api` as a process: who may use it, its queue, its hosts, and its end."""

import contextlib
import signal
import socket

import openai
import psutil
import pytest
from support.api import running_api
from support.daemons import assert_refused, eventually, family, run_tgd, serving

LONG = {"max_tokens": 900, "logit_bias": {1: -100}, "stream": True}


@contextlib.contextmanager
def frozen(daemon):
    """Answers cannot end meanwhile, however fast the model is."""
    engines = family(daemon.pid)
    try:
        for engine in engines:
            engine.suspend()
        yield
    finally:
        for engine in engines:
            with contextlib.suppress(psutil.NoSuchProcess):
                engine.resume()


def text_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--listen", "0.0.0.0:0"], "--api-key"),
        (["--api-key", ""], "not empty"),
        (["--api-key", "k", "--insecure"], "not both"),
        (["--allow-origin", "example.com"], "http://localhost:3000"),
        (["--slots", "0"], "slots"),
        (["--timeout", "0"], "timeout"),
        (["--context", "2000"], "1024"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(tiny, flags, word):
    assert_refused(run_tgd("api", tiny[0], "--listen", "127.0.0.1:0", *flags), word)


def test_a_taken_port_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_refused(run_tgd("api", tiny[0], "--listen", address), address, "in use")


def test_keys_origins_the_queue_and_the_last_answers(tiny, tmp_path):
    flags = "--slots", 1, "--queue", 1, "--timeout", 60, "--allow-origin", "http://localhost:3000/"
    with (
        serving() as (daemon, address),
        (tmp_path / "log").open("w") as log,
        running_api(tiny[0], *flags, "--hosts", address, key="sesame", log=log) as api,
    ):
        for path, status in (("/v1/models", 401), ("/metrics", 401), ("/health", 200)):
            assert api.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == status
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for origin, is_allowed in (("http://localhost:3000", True), ("http://localhost:3001", False)):
            for method, headers in (("OPTIONS", asking | {"Authorization": ""}), ("GET", {})):
                response = api.http.request(method, "/v1/models", headers=headers | {"Origin": origin})
                assert response.is_success == ("access-control-allow-origin" in response.headers) == is_allowed

        with pytest.raises(openai.BadRequestError, match="at most 2"):
            api.chat(n=3)
        expected = text_of(api.text("a private matter", **LONG))
        with frozen(daemon):
            first, second = (api.text("a private matter", **LONG) for _ in range(2))
            with pytest.raises(openai.RateLimitError, match="slots are taken"):
                api.text("a private matter")
            second.close()
            eventually(lambda: api.metric("tgd_api_requests_running") + api.metric("tgd_api_requests_waiting") == 1)
            with pytest.raises(openai.APITimeoutError):
                api.text("a private matter", timeout=0.5)
            eventually(lambda: api.metric("tgd_api_requests_running") + api.metric("tgd_api_requests_waiting") == 1)
            third = api.text("a private matter", **LONG)
        assert text_of(third) == expected  # while nobody reads the first
        assert text_of(first) == expected

        with frozen(daemon):
            last = api.text("a private matter", **LONG)
            api.process.send_signal(signal.SIGTERM)
        assert text_of(last) == expected
        assert api.process.wait(30) == 0
    assert len((tmp_path / "log").read_text().splitlines()) == 1
    assert "private" not in (tmp_path / "log").read_text()


def test_streams_outlive_a_host_and_service_resumes_when_one_returns(tiny):
    with contextlib.ExitStack() as stack:
        (one, first), (other, second) = (stack.enter_context(serving()) for _ in range(2))
        flags = "--slots", 1, "--hosts", f"{first},{second}", "--drain", 0, "--layers", "1,2"
        api = stack.enter_context(running_api(tiny[0], *flags))
        expected = text_of(api.text("a", **LONG))
        stream = api.text("a", **LONG)
        start = next(stream).choices[0].text
        one.kill()
        assert start + text_of(stream) == expected
        other.kill()
        eventually(lambda: api.http.get("/health").status_code == 503, 60)
        with pytest.raises(openai.InternalServerError, match="cannot be loaded again") as refusal:
            api.text("a", **LONG)
        assert refusal.value.status_code == 503
        daemon, _ = stack.enter_context(serving("--listen", first, "--insecure", "--cpu-devices", "1"))
        eventually(lambda: api.http.get("/health").json() == {"status": "ok"}, 60)
        assert text_of(api.text("a", **LONG)) == expected

        with frozen(daemon):
            stream = api.text("a", **LONG)
            api.process.terminate()
            with pytest.raises(openai.APIError, match="has stopped"):
                text_of(stream)
        assert api.process.wait(30) == 0


def test_a_second_ctrl_c_cuts_the_answers_off_and_tells_their_clients(tiny, tmp_path):
    with (
        serving() as (daemon, address),
        (tmp_path / "log").open("w") as log,
        running_api(tiny[0], "--slots", 1, "--timeout", 60, "--hosts", address, log=log) as api,
        frozen(daemon),
        socket.create_connection(("127.0.0.1", api.http.base_url.port)) as stalled,
    ):
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        stream = api.text("a", **LONG)
        api.process.send_signal(signal.SIGINT)
        eventually(lambda: "Another Ctrl-C" in (tmp_path / "log").read_text())
        api.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="has stopped"):
            text_of(stream)
        assert api.process.wait(30) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_clients_are_told_of_the_end_while_a_silent_host_is_waited_for(tiny, tmp_path):
    with (
        serving() as (daemon, address),
        (tmp_path / "log").open("w") as log,
        running_api(tiny[0], "--slots", 1, "--timeout", 60, "--drain", 0, "--hosts", address, log=log) as api,
        frozen(daemon),
    ):
        daemon.send_signal(signal.SIGSTOP)
        stream = api.text("a", **LONG)
        api.process.terminate()
        with pytest.raises(openai.APIError, match="has stopped"):
            text_of(stream)
        assert api.process.wait(90) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()
