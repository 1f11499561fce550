"""Messages between two engines of one client."""

from typing import TypeAlias

from tgd.runtime.wire.base import Count, Failure, Message

TransferId: TypeAlias = tuple[Count, Count, Count]  # graph, replay number, index


class Greeting(Message, frozen=True):
    """Sent by the engine that dials, and sent back by the other."""

    key: bytes


class Chunk(Message, frozen=True):
    transfer: TransferId
    offset: Count
    data: bytes | Failure | None  # None: the frame that follows the envelope


class Grant(Message, frozen=True):
    """The receiver has stored this many bytes. The sender may go PEER_WINDOW past that, and is done at the end."""

    transfer: TransferId
    stored: Count


class Envelope(Message, frozen=True):
    sequence: Count
    acknowledged: Count
    body: Chunk | Grant
