"""A device of a cluster: where buffers are allocated, written and read, and programs built."""

from __future__ import annotations

import operator
from collections import deque

import zmq

from tgd.client.cluster.interrupts import uninterrupted
from tgd.client.cluster.link import Link, Request
from tgd.client.cluster.network import Network
from tgd.runtime.buffer import Buffer, Program
from tgd.runtime.devices import OPENCL_C
from tgd.runtime.errors import ProtocolError
from tgd.runtime.origins import user_line
from tgd.runtime.wire.base import CHUNK, INLINE, MAX_FRAME, WINDOW
from tgd.runtime.wire.commands import Alloc, Build, Write


class Device:
    """`host`, `name` and `kind` say what it is, and `info` holds its limits."""

    def __init__(self, network: Network, link: Link, index: int) -> None:
        self.host = link.name
        self.index = index  # on its host
        self.info = link.devices[index]
        self.name = self.info.name
        self.kind = self.info.kind
        self.memory_total = self.info.memory_total
        self._network = network
        self._link = link

    @property
    def memory_free(self) -> int:
        """The total, less this client's live buffers and all that other clients hold."""
        [synced] = self._network.sync([self._link], wait=False, is_counted=False)
        return synced.memory_free[self.index]

    def alloc(self, size: int, origin: str = "") -> Buffer:
        """A buffer of `size` bytes, with arbitrary contents. OutOfMemory names `origin`, or else the caller's line."""
        size = _checked_size(size)
        network = self._network
        with network.lock:
            network.make_room(self._link)
            handle = next(network.handles)
            self._link.add(Alloc(handle, self.index, size, origin or user_line()))
            return Buffer(self, size, handle)

    def placeholder(self, size: int) -> Buffer:
        """A buffer with no memory, for a graph that is given a real one at each replay."""
        return Buffer(self, _checked_size(size))

    def compile(self, source: str, format: str = OPENCL_C) -> Program:
        """Starts to build a program. A CompileError shows at the next read of its results, or `synchronize()`."""
        program = Program(self, source, format)
        with self._network.lock:
            self._network.make_room(self._link)
            self._build(program)
            self._link.flush()
        return program

    def _build(self, program: Program) -> int:
        if program.handle is None:
            if len(program.source) > MAX_FRAME // 8:
                raise ValueError(f"a program's source is limited to {MAX_FRAME // 8} characters")
            program.handle = next(self._network.handles)
            self._link.add(Build(program.handle, self.index, program.format, program.source))
        return program.handle

    def _write(self, buffer: Buffer, data: memoryview) -> None:
        network, link, handle, offset = self._network, self._link, buffer.handle, buffer.offset
        if len(data) <= INLINE:
            with network.lock:
                network.make_room(link)
                link.add(Write(handle, offset, bytes(data)))
            return
        # ZeroMQ reads straight from the caller's memory, so this returns only when it has let go of all of it.
        trackers = []
        for start in range(0, len(data), CHUNK):
            with network.lock:
                network.make_room(link)
                link.add(Write(handle, offset + start, None))
                frame = zmq.Frame(data[start : start + CHUNK], track=True, copy=False)
                trackers.append(frame.tracker)
                link.flush(frame)
                del frame
        for tracker in trackers:
            while not _is_sent(tracker):
                with network.lock:
                    network.make_room(link)

    def _read(self, buffer: Buffer, into: memoryview) -> None:
        network, link, handle, offset = self._network, self._link, buffer.handle, buffer.offset
        ahead = buffer._prefetched
        if ahead and ahead[0] == (buffer.base or buffer)._version and len(into) == buffer.size:
            self._take(ahead[1], into)
            return
        starts = deque(range(0, max(len(into), 1), CHUNK))
        asked: deque[tuple[Request, memoryview]] = deque()
        while starts or asked:
            if starts and len(asked) <= WINDOW // CHUNK // 4:
                with network.lock:
                    network.make_room(link)
                    while starts and len(asked) < WINDOW // CHUNK // 2:
                        start = starts.popleft()
                        part = into[start : start + CHUNK]
                        asked.append((link.read(handle, offset + start, len(part)), part))
                    link.flush()
            self._take(*asked.popleft())

    def _take(self, request: Request, into: memoryview) -> None:
        with uninterrupted:  # freeing a ZeroMQ frame would swallow a KeyboardInterrupt
            data = self._network.answer(self._link, request)
            if not isinstance(data, memoryview) or len(data) != len(into):
                raise ProtocolError(f"{self} answered a read of {len(into)} bytes with something else")
            into[:] = data
            if len(into) > INLINE:
                request.answer = None
            del data

    def _release(self, handle: int) -> None:
        self._link.released.append(handle)

    def __repr__(self) -> str:
        return f"{self.host}#{self.index}"


def _checked_size(size: int) -> int:
    size = operator.index(size)
    if not 0 <= size < 1 << 62:
        raise ValueError(f"a buffer cannot have {size} bytes")
    return size


def _is_sent(tracker: zmq.MessageTracker) -> bool:
    try:
        tracker.wait(0.1)
    except zmq.NotDone:
        return False
    return True
