"""Which daemon of this user's admits invited clients on this machine, for `tgd invite`, `up` and `down`.

A daemon keeps its record locked while it lives, so a stale one never names another process.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from tgd.runtime import settings
from tgd.runtime.errors import FormatError
from tgd.runtime.files import records


class RunningDaemon(records.Record, frozen=True):
    pid: int
    port: int
    address: str  # as near as it knows what clients should dial
    local: str  # and what this machine should


@contextlib.contextmanager
def announced(port: int, address: str, local: str) -> Iterator[None]:
    path = _folder() / f"{os.getpid()}.json"
    records.write(path, RunningDaemon(os.getpid(), port, address, local))
    with path.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def find() -> list[RunningDaemon]:
    found = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(FileNotFoundError, FormatError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(records.read(path, RunningDaemon))
    return sorted(found, key=lambda running: running.port)


def _folder() -> Path:
    return settings.home() / "running" / socket.gethostname()  # machines may share a home
