"""A numbered stream of messages that outlives its connections: nothing is lost, and nothing arrives twice. No I/O."""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

from zmq import Frame

from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire.base import Count, Key, Message
from tgd.runtime.wire.codec import encode

T = TypeVar("T")


class Knock(Message, frozen=True):
    """Asks whether a new connection leads to the other end of this key's stream."""

    key: Key


class Answer(Message, frozen=True):
    received: Count


class Switch(Message, frozen=True):
    """The stream goes on over this connection. Where both ends switch at once, the higher turn wins."""

    key: Key
    turn: tuple[Count, Count]  # one more than the last, and a random number
    is_relayed: bool
    received: Count


class Packet(Message, Generic[T], frozen=True, tag="Packet"):
    sequence: Count  # from 1
    received: Count
    body: T


class Part(Message, frozen=True):
    """The frame that follows is the next piece of a packet and its payload, which come in pieces on a slow link."""


class Whole(Message, frozen=True):
    """The pieces so far are a packet and a payload of these sizes."""

    packet: Count
    payload: Count


class Ack(Message, frozen=True):
    sent: Count  # which shows a loss that no later packet would
    received: Count
    wants_ack: bool


class Stream:
    def __init__(self) -> None:
        self.sent = self.acknowledged = self.received = 0
        self.backlog: deque[tuple[bytes, Frame | None]] = deque()  # what is sent and not acknowledged
        self.backlog_bytes = 0
        self.delivered = 0  # bytes
        self.owes_ack = False

    def pack(self, body: Message, payload: Frame | None) -> bytes:
        """`payload` is kept, not copied, until it is acknowledged."""
        header = encode(Packet(self.sent + 1, self.received, body))
        self.sent += 1
        self.owes_ack = False
        self.backlog.append((header, payload))
        self.backlog_bytes += len(header) + len(payload or b"")
        return header

    def ack(self, wants_ack: bool) -> bytes:
        self.owes_ack = False
        return encode(Ack(self.sent, self.received, wants_ack))

    def acknowledge(self, received: int) -> None:
        if received > self.sent:
            raise ProtocolError(f"packet {received} is acknowledged, but was never sent")
        while self.acknowledged < received:
            header, payload = self.backlog.popleft()
            self.backlog_bytes -= (size := len(header) + len(payload or b""))
            self.delivered += size
            self.acknowledged += 1
