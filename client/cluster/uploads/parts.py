"""Cuts an upload into the parts that devices hold, and reads those a block at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from tgd.client.cluster.connections.engine import EngineConnection
from tgd.client.cluster.device import Device
from tgd.runtime.buffer import Buffer
from tgd.runtime.files.views import Extent, Picked, Readable
from tgd.runtime.wire.locations import MAX_UNITS

_BLOCK = 4 << 20  # bytes that are read at a time

OnSent: TypeAlias = Callable[[Device, int], object]  # is told of so many more bytes for a device
Block: TypeAlias = list[tuple[Buffer, int, memoryview]]  # what one read gives each buffer, and for which offset


class Upload(NamedTuple):
    """Each device gets all of the contents. With `sizes` they are rows of units, and each gets so many of every row."""

    contents: Extent
    devices: Sequence[Device]
    sizes: Sequence[int] | None = None
    rows: int = 1

    @property
    def is_replicated(self) -> bool:
        return not self.sizes and len(self.devices) > 1

    def allocate(self) -> tuple[Buffer, ...]:
        """Raises OutOfMemory for a large buffer that has no room."""
        sizes = [self.contents.size] * len(self.devices)
        if self.sizes and self.contents.size:
            sizes = [self.contents.size // sum(self.sizes) * size for size in self.sizes]
        buffers = tuple(device.alloc(size) for device, size in zip(self.devices, sizes))
        for buffer in buffers:
            buffer.check_fits()
        return buffers


class Part(NamedTuple):
    """Buffers that are filled together, since they need the same bytes of a file."""

    views: dict[Buffer, Readable | None]  # what each buffer is to hold, as a host could read it
    blocks: Iterator[Block]


def device_of(buffer: Buffer) -> Device:
    return cast(Device, buffer.device)


def connection_of(buffer: Buffer) -> EngineConnection:
    return device_of(buffer)._connection


def whole(contents: Extent, buffers: Sequence[Buffer]) -> Part:
    """All of the contents, for each of the buffers."""

    def blocks() -> Iterator[Block]:
        for start in range(0, contents.size, _BLOCK):
            data = memoryview(contents.read(start, min(_BLOCK, contents.size - start)))
            yield [(buffer, start, data) for buffer in buffers]

    return Part(dict.fromkeys(buffers, contents), blocks())


def split(upload: Upload, buffers: Sequence[Buffer]) -> list[Part]:
    assert upload.sizes
    contents, rows, count = upload.contents, upload.rows, sum(upload.sizes)
    row = contents.size // rows
    unit, ends = row // count, itertools.accumulate(upload.sizes)
    spans = {buffer: range(end - size, end) for buffer, size, end in zip(buffers, upload.sizes, ends) if size}
    if rows == 1:
        return [whole(Extent(contents, span.start * unit, each.size), [each]) for each, span in spans.items()]

    def blocks() -> Iterator[Block]:
        """Each is several whole rows, or a part of one."""
        step = max(1, _BLOCK // row)
        for first, low in itertools.product(range(0, rows, step), range(0, row, _BLOCK)):
            height, width = min(step, rows - first), min(_BLOCK, row - low)
            data = np.frombuffer(contents.read(first * row + low, height * width), np.uint8).reshape(height, width)
            block: Block = []
            for buffer, span in spans.items():
                start, stop = span.start * unit - low, span.stop * unit - low
                if (columns := data[:, max(start, 0) : max(stop, 0)]).size:
                    block.append((buffer, first * (stop - start) + max(-start, 0), memoryview(columns.tobytes())))
            yield block

    views: dict[Buffer, Readable | None] = {
        buffer: Picked(contents, count, unit, np.arange(span.start, span.stop)) if len(span) <= MAX_UNITS else None
        for buffer, span in spans.items()
    }
    return [Part(views, blocks())]
