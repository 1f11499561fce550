"""A buffer's contents to and from its host, a chunk at a time and within the connection's credit."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from blake3 import blake3

from tgd.client.cluster.connections.engine import EngineConnection, Request
from tgd.client.cluster.connections.pool import ConnectionPool
from tgd.runtime.buffer import Buffer
from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire.base import CHUNK, INLINE, WINDOW
from tgd.runtime.wire.commands import Recall, Recalled, Write

WORTH_CACHING = 4 << 10
_OPEN_REQUESTS = WINDOW // CHUNK // 2

Piece = tuple[int, memoryview]  # an offset in the buffer, and the client's memory for what lies there


def upload(
    pool: ConnectionPool, connection: EngineConnection, handle: int, offset: int, data: memoryview, cache: bool
) -> None:
    pieces = _pieces(offset, data)
    if is_kept := cache and connection.has_cache and len(data) >= WORTH_CACHING:
        pieces = _not_recalled(pool, connection, handle, pieces)
    # A chunk may have to be sent again until it is acknowledged. A lone one is copied, and more are waited for.
    is_borrowed = len(pieces) > 1
    for start, piece in pieces:
        with pool.lock_with_credit(connection):
            is_copied = not is_borrowed and len(piece) > INLINE
            queue_write(connection, handle, start, memoryview(bytes(piece)) if is_copied else piece, is_kept)
    if is_borrowed:
        with pool.lock:
            stream, sent = connection.channel.stream, connection.channel.stream.sent
            connection.channel.send_ack(wants_ack=True)
        pool.wait(connection, lambda: stream.acknowledged >= sent)


def queue_write(connection: EngineConnection, handle: int, offset: int, piece: memoryview, is_kept: bool) -> None:
    """Under the pool's lock. A large piece is not copied, so it has to stay as it is until it is acknowledged."""
    if len(piece) <= INLINE:
        connection.add(Write(handle, offset, bytes(piece), is_kept), len(piece))
    else:
        connection.add(Write(handle, offset, None, is_kept))
        connection.flush(piece)


def ask_to_recall(connection: EngineConnection, handle: int, offset: int, size: int, digest: bytes) -> Request:
    """Under the pool's lock."""
    request = connection.ask(lambda number: Recall(number, handle, offset, size, digest))
    connection.flush()
    return request


def is_recalled(answer: object) -> bool:
    return isinstance(answer, Recalled) and answer.is_found


def download(pool: ConnectionPool, connection: EngineConnection, reads: Iterable[tuple[Buffer, memoryview]]) -> None:
    """The reads of several buffers overlap, so they take no round trip each."""
    pieces = deque((buffer.handle, *piece) for buffer, into in reads for piece in _pieces(buffer.offset, into))
    asked: deque[tuple[Request, memoryview]] = deque()
    while pieces or asked:
        if pieces and len(asked) <= _OPEN_REQUESTS // 2:
            with pool.lock_with_credit(connection):
                for _ in range(min(len(pieces), _OPEN_REQUESTS // 2)):
                    handle, start, piece = pieces.popleft()
                    asked.append((connection.read(handle, start, len(piece)), piece))
                connection.flush()
        else:
            take(pool, connection, *asked.popleft())


def take(pool: ConnectionPool, connection: EngineConnection, request: Request, into: memoryview) -> None:
    """Waits for the answer to a read, and copies it."""
    data = pool.answer(connection, request)
    if not isinstance(data, memoryview) or len(data) != len(into):
        raise ProtocolError(f"{connection.name} answered a read of {len(into)} bytes with something else")
    into[:] = data
    if len(into) > INLINE:
        request.answer = None


def _pieces(offset: int, data: memoryview) -> list[Piece]:
    return [(offset + start, data[start : start + CHUNK]) for start in range(0, max(len(data), 1), CHUNK)]


def _not_recalled(
    pool: ConnectionPool, connection: EngineConnection, handle: int, pieces: Sequence[Piece]
) -> list[Piece]:
    """Has the host fill in the pieces that its cache holds, and returns the others."""
    requests = []
    for start, piece in pieces:
        digest = blake3(piece).digest()
        with pool.lock_with_credit(connection):
            requests.append(ask_to_recall(connection, handle, start, len(piece), digest))
    return [piece for piece, request in zip(pieces, requests) if not is_recalled(pool.answer(connection, request))]
