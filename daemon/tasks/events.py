"""A bounded log of events, which counts what it has no room for."""

from __future__ import annotations

import struct

from tgd.runtime.events import ROW_FORMAT, Kind

_ROW = struct.Struct(ROW_FORMAT)
Place = tuple[int, int, int]  # a graph, a replay and a step


class EventLog:
    def __init__(self, capacity: int) -> None:
        self.dropped = 0
        self.uncertainty = 0  # of the devices' clocks against the host's
        self._room = capacity
        self._rows = bytearray()

    def reserve(self, count: int) -> bool:
        """Makes room for rows that are yet to be added, or counts them as dropped."""
        if count > self._room:
            self.dropped += count
            return False
        self._room -= count
        return True

    def add(self, kind: Kind, device: int, place: Place, ready: int, start: int, end: int, size: int) -> None:
        self._rows += _ROW.pack(kind, device, *place, ready, start, end, size)

    def release(self, count: int) -> None:
        self._room += count

    def take(self, size: int) -> bytes:
        """The oldest rows, in at most so many bytes."""
        rows = bytes(self._rows[: size - size % _ROW.size])
        del self._rows[: len(rows)]
        self.release(len(rows) // _ROW.size)
        return rows
