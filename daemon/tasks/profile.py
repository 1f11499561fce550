"""A session's side of a profile: the commands that drive it, and a wrapper that times a task."""

from __future__ import annotations

import time
from collections.abc import Callable

from tgd.daemon.tasks.actions import ReadTimes, SetProfiling, WaitForPeer
from tgd.daemon.tasks.events import EventLog, Place
from tgd.daemon.tasks.scheduler import Work
from tgd.runtime.errors import Error
from tgd.runtime.events import PEER_SHIFT, Kind
from tgd.runtime.wire.base import CHUNK
from tgd.runtime.wire.commands import Clock, Collect, Record, Recorded, Reply, Time


class Tally:
    """The messages of a collective, as one send to each peer and one receive from each."""

    def __init__(self, log: EventLog, device: int, place: Place) -> None:
        self._log, self._device, self._place, self._ready = log, device, place, time.monotonic_ns()
        self._transfers: dict[tuple[Kind, int], tuple[int, int, int]] = {}  # the start, the end and the bytes

    def add(self, kind: Kind, rank: int, size: int) -> None:
        now = time.monotonic_ns()
        start, _, before = self._transfers.get((kind, rank), (now, now, 0))
        self._transfers[kind, rank] = start, now, before + size

    def close(self) -> None:
        graph, replay, step = self._place
        for (kind, rank), figures in self._transfers.items():
            if self._log.reserve(1):
                self._log.add(kind, self._device, (graph, replay, step | rank << PEER_SHIFT), self._ready, *figures)


class Profile:
    def __init__(self, reply: Callable[[Reply], None]) -> None:
        self._log: EventLog | None = None
        self._reply = reply

    def apply(self, command: Record | Collect | Clock, memory_used: list[int]) -> Work:
        if isinstance(command, Record):
            self._log = EventLog(command.capacity) if command.capacity else None
            for device, used in enumerate(memory_used):
                self.note_memory(device, used)
        return self._answer(command, self._log)

    def note_memory(self, device: int, used: int) -> None:
        if self._log and self._log.reserve(1):
            self._log.add(Kind.MEMORY, device, (0, 0, 0), now := time.monotonic_ns(), now, now, used)

    def timed(self, work: Work, kind: Kind, device: int, size: int, place: Place = (0, 0, 0)) -> Work:
        """The same work. It counts as started at its first action that is more than waiting for a peer."""
        return _timed(self._log, work, kind, device, size, place, time.monotonic_ns()) if self._log else work

    def tally(self, device: int, place: Place) -> Tally | None:
        return Tally(self._log, device, place) if self._log else None

    def _answer(self, command: Record | Collect | Clock, log: EventLog | None) -> Work:
        if isinstance(command, Record):
            yield SetProfiling(log)
        elif isinstance(command, Clock):
            self._reply(Time(command.request, time.monotonic_ns()))
        elif log is None:
            self._reply(Recorded(command.request, b"", False, 0, 0))
        else:
            yield ReadTimes()
            rows, dropped, log.dropped = log.take(CHUNK), log.dropped, 0
            self._reply(Recorded(command.request, rows, len(rows) > CHUNK // 2, dropped, log.uncertainty))


def _timed(log: EventLog, work: Work, kind: Kind, device: int, size: int, place: Place, ready: int) -> Work:
    start, result = None, None
    while True:
        try:
            action = work.throw(result) if isinstance(result, Error) else work.send(result)
        except StopIteration:
            break
        if start is None and not isinstance(action, WaitForPeer):
            start = time.monotonic_ns()
        try:
            result = yield action
        except Error as error:
            result = error
    if start is not None and log.reserve(1):
        log.add(kind, device, place, ready, start, time.monotonic_ns(), size)
