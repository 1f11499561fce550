"""Has a cluster's engines record, and turns their rows into events with names, on the client's clock."""

from __future__ import annotations

import contextlib
import itertools
import struct
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from tgd.client.cluster.link import Link
from tgd.client.cluster.network import Network
from tgd.client.cluster.replays import Replays
from tgd.client.cluster.spans import Mark
from tgd.runtime.errors import Error
from tgd.runtime.events import ROW_FORMAT, Kind, Row
from tgd.runtime.expr import evaluate
from tgd.runtime.wire.commands import Clock, Collect, Record, Recorded, Time

_ROUND_TRIPS = 12
_numbers = itertools.count()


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


class Offset(NamedTuple):
    """Of a host's clock from the client's, at a time on the host's."""

    at: int
    ahead: int
    uncertainty: int


class Haul(Struct):
    """What one listener has been given so far."""

    events: list[Event] = []
    dropped: Counter[str] = field(default_factory=Counter)
    offsets: dict[str, Offset] = {}
    lost: set[str] = set()  # hosts


class Recorder:
    """One for each cluster. Engines record while it has a listener."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._number = next(_numbers)  # a profile can outlast a cluster, whose id() then goes to the next
        self._lock = threading.RLock()  # a signal handler may close the cluster
        self._hauls: list[Haul] = []
        self._offsets: defaultdict[Link, list[Offset]] = defaultdict(list)

    def listen(self, haul: Haul, capacity: int) -> None:
        """The first listener's `capacity` holds: how many events each host keeps until they are collected."""
        self.collect()
        with self._lock:
            if not self._hauls:
                self._switch(capacity)
            self._hauls.append(haul)

    def leave(self, haul: Haul) -> None:
        try:
            self.collect()
        finally:
            with self._lock:
                self._hauls = [other for other in self._hauls if other is not haul]
                if not self._hauls:
                    self._switch(0)

    def collect(self) -> None:
        """Gives the listeners all events that have ended."""
        with self._lock:
            if not (self._hauls and (replays := self._network.replays)):
                return
            known = replays.count()
            for link in self._network.links:
                try:
                    self._collect(link, replays)
                except Error:
                    for haul in self._hauls:
                        haul.lost.add(link.name)
            replays.forget_most(known)

    def _switch(self, capacity: int) -> None:
        network = self._network
        self._offsets.clear()
        with network.lock:
            network.replays = Replays(capacity * len(network.links)) if capacity else None
            for link in network.links:
                link.add(Record(capacity))
        for link in network.links:
            with contextlib.suppress(Error):
                self._offsets[link].append(self._measure(link))

    def _measure(self, link: Link) -> Offset:
        """The host read its clock during the round trip, so the shortest one pins it down best."""
        samples = []
        for _ in range(_ROUND_TRIPS):
            before = time.monotonic_ns()
            answer = self._network.question(link, Clock)
            after = time.monotonic_ns()
            assert isinstance(answer, Time)
            samples.append(Offset(answer.now, answer.now - (before + after) // 2, (after - before) // 2))
        return min(samples, key=lambda sample: sample.uncertainty)

    def _collect(self, link: Link, replays: Replays) -> None:
        parts: list[Recorded] = []
        while not parts or parts[-1].has_more:
            answer = self._network.question(link, Collect)
            assert isinstance(answer, Recorded)
            parts.append(answer)
        rows = np.array(list(struct.iter_unpack(ROW_FORMAT, b"".join(part.rows for part in parts))), np.int64)
        events: list[Event] = []
        offsets = self._offsets[link]
        if len(rows):
            offsets[:] = [*offsets[-8:], self._measure(link)]
            # Clocks drift, so the offset is interpolated. That is done on its changes, which a float holds exactly.
            times, base = rows[:, 5:8], offsets[0].ahead
            drift = np.interp(times, [offset.at for offset in offsets], [offset.ahead - base for offset in offsets])
            times -= base + drift.astype(np.int64)
            events = list(self._events(link, itertools.starmap(Row, rows.tolist()), replays))
        for haul in self._hauls:
            haul.events += events
            haul.dropped[link.name] += sum(part.dropped for part in parts)
            if offsets:
                worst = max(offset.uncertainty for offset in offsets) + parts[-1].uncertainty
                haul.offsets[link.name] = offsets[-1]._replace(uncertainty=worst)

    def _events(self, link: Link, rows: Iterator[Row], replays: Replays) -> Iterator[Event]:
        """Those of a replay that was sent before the profile began are left out."""
        for row in rows:
            kind = Kind(row.kind)
            event = Event(kind, link.name, f"{link.name}#{row.device}", kind.name.lower(), *row[5:])
            if row.graph:
                if (found := replays.find(link.number, row)) is None:
                    continue
                note, values, event.mark = found
                event.name, event.origin, event.source = note.name, note.origin, note.source
                event.operations = evaluate(note.estimates.operations, values)
                event.bytes = evaluate(note.estimates.bytes, values)
                if kind in (Kind.SEND, Kind.RECEIVE):
                    event.transfer = self._number, row.graph, row.replay, note.item
            yield event
