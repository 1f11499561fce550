"""The pieces on their way to one host. It is asked for each by hash, some way ahead, and sent those that it lacks.

Each answer lets one more piece out and one more question, so the link stays full and no round trip is waited for.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tgd.client.cluster.buffer_io import WORTH_CACHING, ask_to_recall, is_recalled, queue_write
from tgd.client.cluster.connections.engine import EngineConnection, Request
from tgd.client.cluster.connections.pool import ConnectionPool
from tgd.runtime.buffer import Buffer


class Piece(NamedTuple):
    buffer: Buffer
    offset: int
    data: memoryview  # which never changes, so it is not copied
    digest: bytes | None  # if the host is to be asked for it
    is_sent: bool  # if the host lacks it. Otherwise it will come from another host
    on_done: Callable[[Piece, bool], object]  # and whether the host has it now


def is_worth_asking(connection: EngineConnection, size: int) -> bool:
    return size >= WORTH_CACHING and (connection.has_cache or connection.devices[0].reads_files)


class HostQueue:
    def __init__(self, pool: ConnectionPool, connection: EngineConnection, window: int) -> None:
        """The `window` bounds the bytes that are asked about, or are sent and not acknowledged."""
        self.connection = connection
        self.waiting: deque[Piece] = deque()
        self._pool = pool
        self._window = window
        self._asked: deque[tuple[Piece, Request]] = deque()
        self._asked_bytes = 0
        self._acknowledging = 0  # the last packet for which an acknowledgement was asked

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self._asked)

    @property
    def can_step(self) -> bool:
        return self._has_answer or (bool(self.waiting) and self._has_room)

    def step(self) -> None:
        """Sends what can be sent without waiting."""
        connection, done = self.connection, []
        with self._pool.lock:
            while not connection.failure and connection.receive():
                pass
            self._pool.check(connection)
            while self.can_step:
                if self._has_answer:  # its question has paid for it, so it needs no room
                    piece, request = self._asked.popleft()
                    self._asked_bytes -= len(piece.data)
                    done.append((piece, is_recalled(request.answer) or self._write(piece)))
                elif digest := (piece := self.waiting.popleft()).digest:
                    request = ask_to_recall(connection, piece.buffer.handle, piece.offset, len(piece.data), digest)
                    self._asked.append((piece, request))
                    self._asked_bytes += len(piece.data)
                else:
                    done.append((piece, self._write(piece)))
                connection.flush_if_crowded()
            # An acknowledgement that is not asked for may be a tenth of a second late.
            if (stream := connection.channel.stream).sent > self._acknowledging and not self._has_room:
                self._acknowledging = stream.sent
                connection.channel.send_ack(wants_ack=True)
        for piece, has_it in done:
            piece.on_done(piece, has_it)

    @property
    def _has_answer(self) -> bool:
        return bool(self._asked) and self._asked[0][1].answer is not None

    @property
    def _has_room(self) -> bool:
        on_the_way = self._asked_bytes + self.connection.channel.stream.backlog_bytes
        return on_the_way < self._window and self.connection.has_credit()

    def _write(self, piece: Piece) -> bool:
        if piece.is_sent:
            is_kept = piece.digest is not None and self.connection.has_cache
            queue_write(self.connection, piece.buffer.handle, piece.offset, piece.data, is_kept)
        return piece.is_sent
