"""Bytes of files, picked out and put in another order as they are read. Client and host read them alike."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
from blake3 import blake3

from tgd.runtime.errors import FormatError

_PIECE = 4 << 20  # bytes that are read at a time
_SAMPLES, _SAMPLE = 32, 4 << 10  # part of the protocol


class Readable(Protocol):
    def read(self, offset: int, size: int) -> bytes: ...


class OpenFile:
    """Held open, so that its tensors outlive a rename or a delete. It is read, not mapped, to keep memory small."""

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        """It takes the descriptor over, if the file is open already."""
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY) if descriptor is None else descriptor
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset) if offset + size <= self.size else b""
        if len(data) != size or self._current_stamp() != self._stamp:
            raise FormatError(f"{self.path} was changed after it was opened: load it again")
        return data

    @cached_property
    def fingerprint(self) -> bytes:
        """A hash of evenly spaced samples. It finds a likely copy of the file, and proves nothing."""
        size = min(_SAMPLE, self.size)
        starts = ((self.size - size) * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        return blake3(b"".join(self.read(start, size) for start in starts)).digest()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class Extent:
    file: Readable
    offset: int
    size: int

    def read(self, offset: int, size: int) -> bytes:
        return self.file.read(self.offset + offset, size)


@dataclass(frozen=True, eq=False)
class Picked:
    """The source is rows of `count` units, each of `unit` bytes. This has the chosen ones of each row."""

    source: Readable
    count: int
    unit: int
    chosen: npt.NDArray[Any]  # in any order that keeps neighbours near each other

    def read(self, offset: int, size: int) -> bytes:
        if self.unit > _PIECE:
            return _joined(self._unit_at, self.unit, offset, size)
        is_by_rows = self.count * self.unit <= _PIECE
        record = self.unit * (len(self.chosen) if is_by_rows else 1)
        first, end = offset // record, -(-(offset + size) // record)
        step = _PIECE // (self.unit * (self.count if is_by_rows else 1))
        take = self._of_rows if is_by_rows else self._of_units
        pieces = [take(start, min(start + step, end)) for start in range(first, end, step)]
        return b"".join(pieces)[offset - first * record :][:size]

    def _unit_at(self, number: int) -> Extent:
        return Extent(self.source, int(self._places(number)) * self.unit, self.unit)

    def _of_rows(self, first: int, end: int) -> bytes:
        rows, start = self._span(first * self.count, end * self.count).reshape(-1, self.count), int(self.chosen[0])
        if np.array_equal(self.chosen, np.arange(start, start + len(self.chosen))):  # NumPy copies a run as one item
            return rows[:, start : start + len(self.chosen)].view(f"V{len(self.chosen) * self.unit}").tobytes()
        return rows[:, self.chosen].tobytes()

    def _of_units(self, first: int, end: int) -> bytes:
        places = self._places(np.arange(first, end))
        found: bytes = self._span(int(places.min()), int(places.max()) + 1).take(places - places.min()).tobytes()
        return found

    def _places(self, numbers: Any) -> Any:
        return numbers // len(self.chosen) * self.count + self.chosen[numbers % len(self.chosen)]

    def _span(self, first: int, end: int) -> npt.NDArray[Any]:
        return np.frombuffer(self.source.read(first * self.unit, (end - first) * self.unit), f"V{self.unit}")


@dataclass(frozen=True, eq=False)
class Stacked:
    parts: Sequence[Readable]
    part_size: int

    def read(self, offset: int, size: int) -> bytes:
        return _joined(self.parts.__getitem__, self.part_size, offset, size)


def _joined(part_at: Callable[[int], Readable], part_size: int, offset: int, size: int) -> bytes:
    pieces, end = [], offset + size
    while offset < end:
        number, start = divmod(offset, part_size)
        pieces.append(part_at(number).read(start, length := min(part_size - start, end - offset)))
        offset += length
    return b"".join(pieces)
