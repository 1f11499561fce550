"""Sends and receives between this engine and another.

Small data is pushed at once, and waits at the receiver. Large data waits at the sender until the receiver's buffer
is free, and then runs at most PEER_WINDOW ahead of what is stored. A failure travels in place of the data.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from tgd.daemon.session.actions import TellPeer
from tgd.daemon.session.compute import load, store
from tgd.daemon.session.ledger import Ledger
from tgd.daemon.session.memory import Region
from tgd.daemon.session.ordering import Task, Work
from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire.base import CHUNK, INLINE, PEER_WINDOW, Failure
from tgd.runtime.wire.peers import Chunk, Envelope, Grant, TransferId


class Listen(NamedTuple):
    """What a task yields to sleep until its peer has said something about a transfer, or is lost."""

    peer: Peer
    transfer: TransferId


class Peer:
    def __init__(
        self, number: int, ledger: Ledger, emit: Callable[[TellPeer], None], wake: Callable[[Task], None]
    ) -> None:
        self.listeners: dict[TransferId, Task] = {}
        self._number = number
        self._ledger = ledger
        self._emit = emit
        self._wake = wake
        self._failure: Failure | None = None
        self._inbox: defaultdict[TransferId, deque[tuple[Chunk | Grant, memoryview | None]]] = defaultdict(deque)
        self._sent = self._received = 0

    def deliver(self, envelope: Envelope, payload: memoryview | None) -> bool:
        """Takes a message from the peer. Returns False if an earlier one went missing."""
        if self._failure:
            return True
        if envelope.sequence != self._received + 1:
            return False
        self._received += 1
        self._inbox[envelope.body.transfer].append((envelope.body, payload))
        if task := self.listeners.pop(envelope.body.transfer, None):
            self._wake(task)
        return True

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
            data = yield from self._next_chunk(transfer, stored, target.size)
            if isinstance(data, Failure):
                stored, failure = target.size, self._ledger.record(data)
            else:
                failure = failure or (yield from store(self._ledger, target.part(stored, len(data)), data))
                stored += len(data)
            if is_large:
                self._post(Grant(transfer, stored))
            if stored == target.size:
                break
        covered.overwrite(failure)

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
        if data is None or message.offset != offset or len(data) != min(CHUNK, size - offset):
            raise ProtocolError(f"a chunk does not fit transfer {transfer}")
        return data

    def _next(self, transfer: TransferId) -> Generator[Any, Any, tuple[Chunk | Grant | Failure, memoryview | None]]:
        while transfer not in self._inbox:
            if self._failure:
                return self._failure, None
            yield Listen(self, transfer)
        waiting = self._inbox[transfer]
        if len(waiting) == 1:
            del self._inbox[transfer]
        return waiting.popleft()

    def _post_data(self, transfer: TransferId, offset: int, data: bytes | memoryview | Failure) -> None:
        if isinstance(data, memoryview):
            self._post(Chunk(transfer, offset, None), data)
        else:
            self._post(Chunk(transfer, offset, data))
        if not isinstance(data, Failure):
            self._ledger.peer_bytes += len(data)

    def _post(self, body: Chunk | Grant, payload: memoryview | None = None) -> None:
        if not self._failure:
            self._sent += 1
            self._emit(TellPeer(self._number, Envelope(self._sent, self._received, body), payload))
