"""Sends and receives between this engine and another.

Small data is pushed at once, and waits at the receiver. Large data waits at the sender until the receiver's buffer
is free, and then runs at most PEER_WINDOW ahead of what is stored. A failure travels in place of the data.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator
from typing import Any

from tgd.daemon.tasks.actions import SendToPeer, WaitForPeer
from tgd.daemon.tasks.compute import load, store
from tgd.daemon.tasks.ledger import Ledger
from tgd.daemon.tasks.memory import Region
from tgd.daemon.tasks.scheduler import Task, Work
from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire.base import CHUNK, INLINE, MAX_EARLY, PEER_WINDOW, Failure
from tgd.runtime.wire.peers import Chunk, Grant, TransferId

_GRANT = 4 * CHUNK  # stored between one grant and the next


class PeerTransfers:
    def __init__(
        self, number: int, ledger: Ledger, emit: Callable[[SendToPeer], None], wake: Callable[[Task], None]
    ) -> None:
        self.listeners: dict[TransferId, Task] = {}
        self._number = number
        self._ledger = ledger
        self._emit = emit
        self._wake = wake
        self._failure: Failure | None = None
        self._inbox: defaultdict[TransferId, deque[tuple[Chunk | Grant, memoryview | None, int]]] = defaultdict(deque)
        self._waiting = 0  # bytes in the inbox

    @property
    def is_lost(self) -> bool:
        return self._failure is not None

    def deliver(self, body: Chunk | Grant, payload: memoryview | None) -> None:
        if self._failure:
            return
        self._waiting += (weight := _weight(body, payload))
        if self._waiting > MAX_EARLY:
            raise ProtocolError(f"another host has sent more than {MAX_EARLY} bytes that nothing receives")
        self._inbox[body.transfer].append((body, payload, weight))
        if task := self.listeners.pop(body.transfer, None):
            self._wake(task)

    def lose(self, failure: Failure) -> None:
        self._failure = self._failure or failure
        while self.listeners:
            self._wake(self.listeners.popitem()[1])

    def send(self, transfer: TransferId, source: Region) -> Work:
        if source.size <= INLINE:
            data = yield from load(self._ledger, source)
            self._post_data(transfer, 0, data if isinstance(data, Failure) else bytes(data))
            return
        # The chunks are not copied, so the source stays in use until the last one is stored.
        sent = 0
        while (stored := (yield from self._next_grant(transfer, source.size))) < source.size:
            while sent < min(source.size, stored + PEER_WINDOW):
                data = yield from load(self._ledger, source.part(sent, CHUNK))
                self._post_data(transfer, sent, data)
                sent = source.size if isinstance(data, Failure) else sent + len(data)

    def receive(self, transfer: TransferId, target: Region, covered: Region) -> Work:
        stored, failure = 0, None
        is_large = target.size > INLINE
        if is_large:
            self._post(Grant(transfer, 0))
        while True:
            data = yield from self._next_chunk(transfer, stored, min(CHUNK, target.size - stored))
            if isinstance(data, Failure):
                stored, failure = target.size, self._ledger.record(data)
            else:
                failure = failure or (yield from store(self._ledger, target.part(stored, len(data)), data))
                stored += len(data)
            if is_large and (stored % _GRANT == 0 or stored == target.size):
                self._post(Grant(transfer, stored))
            if stored == target.size:
                break
        covered.overwrite(failure)

    def push(self, transfer: TransferId, data: memoryview | Failure) -> None:
        """Sends one message of a collective, at once. Large data is not copied."""
        self._post_data(transfer, 0, data if isinstance(data, Failure) or len(data) > INLINE else bytes(data))

    def take(self, transfer: TransferId, size: int) -> Generator[Any, Any, memoryview | Failure]:
        """The next message of a collective."""
        return self._next_chunk(transfer, 0, size)

    def _next_grant(self, transfer: TransferId, size: int) -> Generator[Any, Any, int]:
        message, _ = yield from self._next(transfer)
        if isinstance(message, Chunk):
            raise ProtocolError(f"both ends of transfer {transfer} are sending")
        return size if isinstance(message, Failure) else message.stored

    def _next_chunk(self, transfer: TransferId, offset: int, size: int) -> Generator[Any, Any, memoryview | Failure]:
        message, payload = yield from self._next(transfer)
        if isinstance(message, Grant):
            raise ProtocolError(f"both ends of transfer {transfer} are receiving")
        if isinstance(message, Failure):
            return message
        if isinstance(message.data, Failure):
            return message.data
        data = payload if message.data is None else memoryview(message.data)
        if data is None or message.offset != offset or len(data) != size:
            raise ProtocolError(f"a chunk does not fit transfer {transfer}")
        return data

    def _next(self, transfer: TransferId) -> Generator[Any, Any, tuple[Chunk | Grant | Failure, memoryview | None]]:
        while transfer not in self._inbox:
            if self._failure:
                return self._failure, None
            yield WaitForPeer(self.listeners, transfer)
        waiting = self._inbox[transfer]
        if len(waiting) == 1:
            del self._inbox[transfer]
        body, payload, weight = waiting.popleft()
        self._waiting -= weight
        return body, payload

    def _post_data(self, transfer: TransferId, offset: int, data: bytes | memoryview | Failure) -> None:
        if isinstance(data, memoryview):
            self._post(Chunk(transfer, offset, None), data)
        else:
            self._post(Chunk(transfer, offset, data))
        if not isinstance(data, Failure):
            self._ledger.peer_bytes += len(data)
            self._ledger.peer_messages += 1

    def _post(self, body: Chunk | Grant, payload: memoryview | None = None) -> None:
        if not self._failure:
            self._emit(SendToPeer(self._number, body, payload))


def _weight(body: Chunk | Grant, payload: memoryview | None) -> int:
    inline = body.data if isinstance(body, Chunk) and isinstance(body.data, bytes) else b""
    return 1024 + len(inline) + len(payload or b"")
