"""A buffer's contents to and from its host, a chunk at a time and within the link's credit."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial

from blake3 import blake3

from tgd.client.cluster.interrupts import uninterrupted
from tgd.client.cluster.link import Link, Request
from tgd.client.cluster.network import Network
from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire.base import CHUNK, INLINE, WINDOW
from tgd.runtime.wire.commands import Recall, Recalled, Write

_WORTH_CACHING = 4 << 10
_OPEN_REQUESTS = WINDOW // CHUNK // 2

Piece = tuple[int, memoryview]  # an offset in the buffer, and the client's memory for what lies there


def upload(network: Network, link: Link, handle: int, offset: int, data: memoryview, cache: bool) -> None:
    pieces = _pieces(offset, data)
    if is_kept := cache and link.has_cache and len(data) >= _WORTH_CACHING:
        pieces = _not_recalled(network, link, handle, pieces)
    # A chunk may have to be sent again until it is acknowledged. A lone one is copied, and more are waited for.
    is_borrowed = len(pieces) > 1
    for start, piece in pieces:
        with network.lock_with_room(link):
            if len(piece) <= INLINE:
                link.add(Write(handle, start, bytes(piece), is_kept), len(piece))
            else:
                link.add(Write(handle, start, None, is_kept))
                link.flush(piece if is_borrowed else memoryview(bytes(piece)))
    if is_borrowed:
        with network.lock:
            stream, sent = link.channel.stream, link.channel.stream.sent
            link.channel.send_ack(wants_ack=True)
        network.wait(link, lambda: stream.acknowledged >= sent)


def download(network: Network, link: Link, handle: int, offset: int, into: memoryview) -> None:
    pieces = deque(_pieces(offset, into))
    asked: deque[tuple[Request, memoryview]] = deque()
    while pieces or asked:
        if pieces and len(asked) <= _OPEN_REQUESTS // 2:
            with network.lock_with_room(link):
                for _ in range(min(len(pieces), _OPEN_REQUESTS // 2)):
                    start, piece = pieces.popleft()
                    asked.append((link.read(handle, start, len(piece)), piece))
                link.flush()
        else:
            take(network, link, *asked.popleft())


def take(network: Network, link: Link, request: Request, into: memoryview) -> None:
    if request.answer is None:
        network.wait(link, lambda: request.answer is not None)
    with uninterrupted:  # freeing a ZeroMQ frame would swallow a KeyboardInterrupt
        data = network.answer(link, request)
        if not isinstance(data, memoryview) or len(data) != len(into):
            raise ProtocolError(f"{link.name} answered a read of {len(into)} bytes with something else")
        into[:] = data
        if len(into) > INLINE:
            request.answer = None
        del data


def _pieces(offset: int, data: memoryview) -> list[Piece]:
    return [(offset + start, data[start : start + CHUNK]) for start in range(0, max(len(data), 1), CHUNK)]


def _not_recalled(network: Network, link: Link, handle: int, pieces: Sequence[Piece]) -> list[Piece]:
    """Has the host fill in the pieces that its cache holds, and returns the others."""
    requests = []
    for start, piece in pieces:
        question = partial(Recall, handle=handle, offset=start, size=len(piece), digest=blake3(piece).digest())
        with network.lock_with_room(link):
            requests.append(link.ask(question))
            link.flush()
    answers = [network.answer(link, request) for request in requests]
    return [piece for piece, answer in zip(pieces, answers) if not (isinstance(answer, Recalled) and answer.is_found)]
