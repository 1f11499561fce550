"""A card's memory. Copies to and from it have a stream of their own, so they overlap kernels."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable

from tgd.runtime.backends import interface
from tgd.runtime.backends.cuda.driver import Context, cu
from tgd.runtime.devices import format_bytes
from tgd.runtime.errors import OutOfMemory
from tgd.runtime.wire.base import CHUNK


class Copier:
    """It goes through pinned memory, which alone a card can reach while it computes."""

    def __init__(self, context: Context) -> None:
        self.context, self._stream, self._lock = context, context.new_stream(), threading.Lock()
        self._address = context.call(cu.cuMemHostAlloc, CHUNK, 0)
        self._pinned = memoryview((ctypes.c_char * CHUNK).from_address(self._address)).cast("B")
        context.release_with(self, cu.cuMemFreeHost, self._address)

    def upload(self, target: int, data: memoryview) -> None:
        for done in range(0, len(data), CHUNK):
            with self._lock:
                piece = data[done : done + CHUNK]
                self._pinned[: len(piece)] = piece
                self.run(cu.cuMemcpyHtoDAsync, target + done, self._address, len(piece))

    def download(self, source: int, into: memoryview) -> None:
        for done in range(0, len(into), CHUNK):
            with self._lock:
                self.run(cu.cuMemcpyDtoHAsync, self._address, source + done, size := min(CHUNK, len(into) - done))
                into[done : done + size] = self._pinned[:size]

    def run(self, copy: Callable[..., object], *args: object) -> None:
        self.context.call(copy, *args, self._stream)
        self.context.call(cu.cuStreamSynchronize, self._stream)


class Memory(interface.Memory):
    __slots__ = ("__weakref__", "_copier", "address")

    def __init__(self, copier: Copier, size: int) -> None:
        self.host, self._copier = None, copier
        try:
            self.address = int(copier.context.call(cu.cuMemAlloc, size))
        except OutOfMemory:
            raise OutOfMemory(f"cannot hold {format_bytes(size)}: the driver has no more memory") from None
        copier.context.release_with(self, cu.cuMemFree, self.address)

    def store(self, offset: int, data: memoryview) -> None:
        self._copier.upload(self.address + offset, data)

    def load(self, offset: int, size: int) -> memoryview:
        self._copier.download(self.address + offset, data := memoryview(bytearray(size)))
        return data

    def copy_from(self, offset: int, source: interface.Memory, source_offset: int, size: int) -> None:
        if isinstance(source, Memory) and size:
            here, there = self._copier.context.handle, source._copier.context.handle
            places = self.address + offset, here, source.address + source_offset, there
            self._copier.run(cu.cuMemcpyPeerAsync, *places, size)
        else:
            super().copy_from(offset, source, source_offset, size)
