"""Rearranges tensors that are still in their files, and leaves them there.

Their bytes are put in order on the client, a piece at a time, as they go to their devices. A tensor that is on a
device already is rearranged by that device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tgd.client.files import Extent, Readable
from tgd.client.lazy.values import is_unsent, split_of, stored
from tgd.client.tensor import Tensor
from tgd.compiler.schedule.structure import storage_of
from tgd.models.formats import Array
from tgd.runtime.dtypes import DType

_PIECE = 4 << 20  # bytes that are read at a time


def pick(tensor: Tensor, axis: int, indices: range | Array) -> Tensor:
    """Those along an axis: a run of them, or any order that keeps neighbours near each other."""
    axis, shape = axis % tensor.ndim, tuple(map(int, tensor.shape))
    if isinstance(indices, range) and indices == range(shape[axis]):
        return tensor
    if not (extent := extent_of(tensor)) or not (extent.size and len(indices)):
        key = slice(indices.start, indices.stop, indices.step) if isinstance(indices, range) else indices.tolist()
        return tensor[(slice(None),) * axis + (key,)]
    unit = math.prod(shape[axis + 1 :]) * tensor.dtype.itemsize
    file = _Picked(extent, shape[axis], unit, np.asarray(indices))
    return in_file(file, 0, (*shape[:axis], len(indices), *shape[axis + 1 :]), tensor.dtype, tensor)


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Along a new first axis."""
    extents, first = [extent for tensor in tensors if (extent := extent_of(tensor))], tensors[0]
    if len(extents) < len(tensors) or any((each.shape, each.dtype) != (first.shape, first.dtype) for each in tensors):
        return Tensor.stack(*tensors)
    return in_file(_Stacked(extents), 0, (len(tensors), *map(int, first.shape)), first.dtype, first)


def reinterpreted(tensor: Tensor, dtype: DType) -> Tensor:
    """As `bitcast`."""
    if not (extent := extent_of(tensor)):
        return tensor.bitcast(dtype)
    *outer, last = map(int, tensor.shape)
    return in_file(extent.file, extent.offset, (*outer, last * tensor.dtype.itemsize // dtype.itemsize), dtype, tensor)


def extent_of(tensor: Tensor) -> Extent | None:
    """Where its bytes are, if it is still in a file."""
    node = storage_of(tensor._node)
    is_whole = is_unsent(node) and isinstance(node.arg.storage, Extent) and not split_of(node)
    return node.arg.storage if is_whole else None


def in_file(file: Readable, offset: int, shape: tuple[int, ...], dtype: DType, source: Tensor) -> Tensor:
    """A tensor whose bytes will be read from there, for the device of `source`."""
    return Tensor(stored(Extent(file, offset, math.prod(shape) * dtype.itemsize), shape, dtype, source.device))


@dataclass(frozen=True, eq=False)
class _Picked:
    """The source is rows of `count` units, each of `unit` bytes. This has the chosen ones of each row."""

    source: Extent
    count: int
    unit: int
    chosen: Array

    def read(self, offset: int, size: int) -> bytes:
        is_by_rows = self.count * self.unit <= _PIECE
        record = self.unit * (len(self.chosen) if is_by_rows else 1)
        if self.unit > _PIECE:
            return _Stacked(self._units()).read(offset, size)
        first, end = offset // record, -(-(offset + size) // record)
        step = _PIECE // (self.unit * (self.count if is_by_rows else 1))
        take = self._of_rows if is_by_rows else self._of_units
        pieces = [take(start, min(start + step, end)) for start in range(first, end, step)]
        return b"".join(pieces)[offset - first * record :][:size]

    def _of_rows(self, first: int, end: int) -> bytes:
        rows, start = self._span(first * self.count, end * self.count).reshape(-1, self.count), int(self.chosen[0])
        if np.array_equal(self.chosen, np.arange(start, start + len(self.chosen))):  # NumPy copies a run as one item
            return rows[:, start : start + len(self.chosen)].view(f"V{len(self.chosen) * self.unit}").tobytes()
        return rows[:, self.chosen].tobytes()

    def _of_units(self, first: int, end: int) -> bytes:
        places = self._places(np.arange(first, end))
        found: bytes = self._span(int(places.min()), int(places.max()) + 1).take(places - places.min()).tobytes()
        return found

    def _units(self) -> list[Extent]:
        places = self._places(np.arange(self.source.size // (self.count * self.unit) * len(self.chosen)))
        return [Extent(self.source.file, self.source.offset + int(place) * self.unit, self.unit) for place in places]

    def _places(self, numbers: Array) -> Array:
        places: Array = numbers // len(self.chosen) * self.count + self.chosen[numbers % len(self.chosen)]
        return places

    def _span(self, first: int, end: int) -> Array:
        data = self.source.file.read(self.source.offset + first * self.unit, (end - first) * self.unit)
        return np.frombuffer(data, f"V{self.unit}")


@dataclass(frozen=True, eq=False)
class _Stacked:
    parts: Sequence[Extent]  # of one size

    def read(self, offset: int, size: int) -> bytes:
        pieces, end = [], offset + size
        while offset < end:
            number, start = divmod(offset, self.parts[0].size)
            part = self.parts[number]
            pieces.append(part.file.read(part.offset + start, min(part.size - start, end - offset)))
            offset += len(pieces[-1])
        return b"".join(pieces)
