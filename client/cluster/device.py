"""A device of a cluster: where buffers are allocated, written and read, and programs built."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tgd.client.cluster import buffer_io
from tgd.client.cluster.connections.engine import EngineConnection
from tgd.client.cluster.connections.signals import uninterrupted
from tgd.runtime.buffer import Buffer, Program
from tgd.runtime.devices import LANGUAGES
from tgd.runtime.origins import user_line
from tgd.runtime.wire.base import MAX_LABEL
from tgd.runtime.wire.commands import Alloc, Build

if TYPE_CHECKING:
    from tgd.client.cluster.cluster import Cluster


class Device:
    """A CPU or a GPU of one host, from `Cluster.devices`. Pass it wherever a tensor takes a `device`.

    `host` names its daemon, and `index` is its number there. `name` is the hardware's, `kind` is "cpu" or "gpu", and
    `backend` is what drives it, such as "cuda". `memory_total` is how many bytes this client may use. `info` holds
    the device's limits.
    """

    def __init__(self, cluster: Cluster, connection: EngineConnection, index: int) -> None:
        self.host = connection.name
        self.index = index  # on its host
        self.info = connection.devices[index]
        self.name = self.info.name
        self.kind = self.info.kind
        self.backend = self.info.backend
        self.memory_total = self.info.memory_total
        self._cluster = cluster
        self._pool = cluster._pool
        self._connection = connection

    @property
    def memory_free(self) -> int:
        """The bytes left of `memory_total` after this client's buffers and other clients'. It asks the host."""
        [synced] = self._pool.sync([self._connection], wait=False, is_counted=False)
        return synced.memory_free[self.index]

    @property
    def _is_lost(self) -> bool:
        return self._connection.failure is not None

    def alloc(self, size: int, origin: str = "") -> Buffer:
        """Allocates a buffer of `size` bytes, with arbitrary contents, and returns without waiting for the host.

        If there is no room, a later read or `synchronize()` raises `OutOfMemory`. Its message names `origin`, or else
        the caller's line.
        """
        size = _checked_size(size)
        pool = self._pool
        with pool.lock:  # it needs no credit, since it leaves the engine no work
            pool.check(self._connection)
            self._connection.flush_if_crowded()
            handle = next(pool.handles)
            self._connection.add(Alloc(handle, self.index, size, self._connection.intern_origin(origin or user_line())))
            return Buffer(self, size, handle)

    def placeholder(self, size: int) -> Buffer:
        """A buffer with no memory, for a graph that is given a real one at each replay."""
        return Buffer(self, _checked_size(size))

    def compile(self, source: str, language: str = "opencl", *, format: str | None = None) -> Program:
        """Starts to build kernel source. A CompileError shows at the next read of its results, or `synchronize()`.

        `language` is "opencl", "cuda", or one of `info.formats`. `format` is another name for that argument.
        """
        language = language if format is None else format
        program = Program(self, source, LANGUAGES.get(language, language))
        self._build(program, user_line())
        with self._pool.lock:
            self._connection.flush()
        return program

    def _build(self, program: Program, origin: str) -> int:
        if program.handle is None:
            with self._pool.lock_with_credit(self._connection):
                if program.handle is None:
                    program.handle = next(self._pool.handles)
                    build = Build(program.handle, self.index, program.format, program.source, origin[:MAX_LABEL])
                    self._connection.add(build, len(program.source))
        return program.handle

    def _write(self, buffer: Buffer, data: memoryview, cache: bool) -> None:
        buffer_io.upload(self._pool, self._connection, buffer.handle, buffer.offset, data, cache)

    def _read(self, buffer: Buffer, into: memoryview) -> None:
        ahead = buffer._prefetched
        if buffer.handle and ahead and ahead[0] == (buffer.base or buffer)._version and len(into) == buffer.size:
            with uninterrupted:
                buffer_io.take(self._pool, self._connection, ahead[1], into)
        else:
            self._read_all([(buffer, into)])

    def _read_all(self, reads: Iterable[tuple[Buffer, memoryview]]) -> None:
        with uninterrupted:  # freeing a ZeroMQ frame would swallow a KeyboardInterrupt. Each wait lets signals through
            buffer_io.download(self._pool, self._connection, reads)

    def _release(self, handle: int) -> None:
        self._connection.released.append(handle)

    def __deepcopy__(self, memo: object = None) -> Device:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"{self.host}#{self.index}"


def _checked_size(size: int) -> int:
    size = operator.index(size)
    if not 0 <= size < 1 << 62:
        raise ValueError(f"a buffer cannot have {size} bytes")
    return size
