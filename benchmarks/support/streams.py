"""`tgd api` and llama-server as processes on the loopback, and one light client for both."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.harness import TGD
from benchmarks.support.machine import HUGE_PAGES
from benchmarks.support.workloads import PEERS

SLOTS = 8
LLAMA_SERVER = PEERS / "llama" / "build" / "bin" / "llama-server"
_CONTEXT = 2048  # of each of llama-server's slots


class Stream(NamedTuple):
    text: str
    tokens: int
    times: list[float]  # of the request, and then of each piece of text


def complete(port: int, prompt: list[int], count: int, hear: Callable[[int], object] = lambda _: None) -> Stream:
    """Greedy and streamed. `hear` is told how many pieces have come."""
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "stream": True}
    times, pieces, tokens = [time.perf_counter()], [], 0
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream_options": {"include_usage": True}}))
        for line in (response := connection.getresponse()):
            assert response.status == 200, line
            chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {"choices": []}
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            for choice in chunk["choices"]:
                times.append(time.perf_counter())
                pieces.append(choice["text"])
                hear(len(pieces))
    return Stream("".join(pieces), tokens, times)


@contextlib.contextmanager
def tgd_api(model: str | Path, quantize: str | None, hosts: Sequence[str]) -> Iterator[int]:
    """Its port."""
    flags = ["--listen", "127.0.0.1:0", "--slots", str(SLOTS), *(["--quantize", quantize] if quantize else ())]
    flags += "--split", "pipeline"  # so that every host has a part
    environment = os.environ | {"TGD_HOSTS": ",".join(f"{host}#0" for host in hosts)}
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*TGD, "api", model, *flags], text=True, env=environment, **quiet) as server:
        try:
            if not (line := server.stdout.readline()):
                raise SystemExit("`tgd api` did not start: run it to see why")
            yield int(line.rpartition(":")[2].partition("/")[0])
        finally:
            server.terminate()


@contextlib.contextmanager
def llama_server(file: Path, has_flash: bool) -> Iterator[int]:
    """Its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"model": file, "host": "127.0.0.1", "port": port, "parallel": SLOTS, "ctx-size": SLOTS * _CONTEXT}
    settings |= {"threads": len(os.sched_getaffinity(0)), "flash-attn": "on" if has_flash else "off"}
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [LLAMA_SERVER, *flags, "--load-mode", "none", "--offline"]
    with subprocess.Popen(command, env=os.environ | HUGE_PAGES, **quiet) as server:
        try:
            while not _is_healthy(port):
                time.sleep(0.1)
                if server.poll() is not None:
                    raise SystemExit("llama-server did not start: run it to see why")
            yield port
        finally:
            server.kill()


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection, contextlib.suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
