"""What two engines of one client send each other, as the bodies of their stream's packets."""

from typing import TypeAlias

from tgd.runtime.wire.base import Count, Failure, Message

TransferId: TypeAlias = tuple[Count, Count, Count]  # graph, replay number, index


class Chunk(Message, frozen=True):
    transfer: TransferId
    offset: Count
    data: bytes | Failure | None  # None: the frame that follows the packet


class Grant(Message, frozen=True):
    """The receiver has stored this many bytes. The sender may go PEER_WINDOW past that, and is done at the end."""

    transfer: TransferId
    stored: Count
