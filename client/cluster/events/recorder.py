"""Has a cluster's engines record, and turns their rows into events with names, on the client's clock."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import struct
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from tgd.client.cluster.connections.engine import EngineConnection
from tgd.client.cluster.connections.pool import ConnectionPool
from tgd.client.cluster.events.replays import Replays
from tgd.client.cluster.events.spans import Mark
from tgd.runtime.errors import Error
from tgd.runtime.events import PEER_SHIFT, ROW_FORMAT, Kind, Row
from tgd.runtime.expr import evaluate
from tgd.runtime.wire.commands import Clock, Collect, Record, Recorded, Time

_ROUND_TRIPS = 12


class Event(Struct):
    kind: Kind
    host: str
    device: str
    name: str
    ready: int
    start: int
    end: int
    bytes: int
    operations: int = 0
    origin: str = ""
    source: str | None = None  # of a kernel's program
    transfer: tuple[int, ...] | None = None  # the same for a send and its receive
    mark: Mark | None = None


class ClockOffset(NamedTuple):
    """How far a host's clock is ahead of the client's, at a time on the host's clock."""

    at: int
    ahead: int
    uncertainty: int


class Collected(Struct):
    """What one listener has been given so far."""

    events: list[Event] = []
    dropped: Counter[str] = field(default_factory=Counter)
    offsets: dict[str, ClockOffset] = {}
    lost: set[str] = set()  # hosts


class EventRecorder:
    """One for each cluster. Engines record while it has a listener."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._number = secrets.randbits(63)  # a profile can outlast a cluster, whose id() then goes to the next
        self._lock = threading.RLock()  # a signal handler may close the cluster
        self._capacity = 0  # events that each host keeps; 0 while they do not record
        self._collections: list[Collected] = []
        self._offsets: defaultdict[EngineConnection, list[ClockOffset]] = defaultdict(list)

    def listen(self, collected: Collected, capacity: int) -> None:
        """The first listener's `capacity` holds: how many events each host keeps until they are collected."""
        self.collect()
        with self._lock:
            if not self._collections:
                self._switch(capacity)
            self._collections.append(collected)

    def leave(self, collected: Collected) -> None:
        try:
            self.collect()
        finally:
            with self._lock:
                self._collections = [other for other in self._collections if other is not collected]
                if not self._collections:
                    self._switch(0)

    def include(self, connection: EngineConnection) -> None:
        """Has a host that has come back record as the others do."""
        with self._lock, self._pool.lock:
            if self._capacity:
                connection.add(Record(self._capacity))

    def collect(self) -> None:
        """Gives the listeners all events that have ended."""
        with self._lock:
            if not (self._collections and (replays := self._pool.replays)):
                return
            known = replays.count()
            for connection in self._pool.connections:
                try:
                    self._collect(connection, replays)
                except Error:
                    for collected in self._collections:
                        collected.lost.add(connection.name)
            replays.forget_ended(known)

    def _switch(self, capacity: int) -> None:
        pool = self._pool
        self._offsets.clear()
        self._capacity = capacity
        with pool.lock:
            pool.replays = Replays(capacity * len(pool.connections)) if capacity else None
            for connection in pool.connections:
                connection.add(Record(capacity))
        for connection in pool.connections:
            with contextlib.suppress(Error):
                self._offsets[connection].append(self._measure(connection))

    def _measure(self, connection: EngineConnection) -> ClockOffset:
        """The host read its clock during the round trip, so the shortest one pins it down best."""
        samples = []
        for _ in range(_ROUND_TRIPS):
            before = time.monotonic_ns()
            answer = self._pool.request(connection, Clock)
            after = time.monotonic_ns()
            assert isinstance(answer, Time)
            samples.append(ClockOffset(answer.now, answer.now - (before + after) // 2, (after - before) // 2))
        return min(samples, key=lambda sample: sample.uncertainty)

    def _collect(self, connection: EngineConnection, replays: Replays) -> None:
        parts: list[Recorded] = []
        while not parts or parts[-1].has_more:
            answer = self._pool.request(connection, Collect)
            assert isinstance(answer, Recorded)
            parts.append(answer)
        rows = np.array(list(struct.iter_unpack(ROW_FORMAT, b"".join(part.rows for part in parts))), np.int64)
        events: list[Event] = []
        offsets = self._offsets[connection]
        if len(rows):
            offsets[:] = [*offsets[-8:], self._measure(connection)]
            # Clocks drift, so the offset is interpolated. That is done on its changes, which a float holds exactly.
            times, base = rows[:, 5:8], offsets[0].ahead
            drift = np.interp(times, [offset.at for offset in offsets], [offset.ahead - base for offset in offsets])
            times -= base + drift.astype(np.int64)
            events = list(self._events(connection, itertools.starmap(Row, rows.tolist()), replays))
        for collected in self._collections:
            collected.events += events
            collected.dropped[connection.name] += sum(part.dropped for part in parts)
            if offsets:
                worst = max(offset.uncertainty for offset in offsets) + parts[-1].uncertainty
                collected.offsets[connection.name] = offsets[-1]._replace(uncertainty=worst)

    def _events(self, connection: EngineConnection, rows: Iterator[Row], replays: Replays) -> Iterator[Event]:
        """The rows of a replay that was sent before the profile began are left out."""
        for row in rows:
            kind = Kind(row.kind)
            event = Event(kind, connection.name, f"{connection.name}#{row.device}", kind.name.lower(), *row[5:])
            if row.graph:
                if (found := replays.find(connection.number, row)) is None:
                    continue
                info, values, event.mark = found
                event.name, event.origin, event.source = info.name, info.origin, info.source
                event.operations = evaluate(info.estimates.operations, values)
                event.bytes = evaluate(info.estimates.bytes, values)
                if info.members:
                    peer, is_sent = row.step >> PEER_SHIFT, kind is Kind.SEND
                    event.name = f"{'send to' if is_sent else 'receive from'} {info.members[peer]} in {info.name}"
                    pair = (info.rank, peer) if is_sent else (peer, info.rank)
                    event.bytes, event.transfer = row.bytes, (self._number, row.graph, row.replay, info.item, *pair)
                elif kind in (Kind.SEND, Kind.RECEIVE):
                    event.transfer = self._number, row.graph, row.replay, info.item
            yield event
