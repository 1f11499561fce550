"""A stream over whichever connection works: between a client and its engine, or between two engines.

An end that hears nothing dials again, both straight to the engine and by way of its supervisor, and goes on over the
first connection that answers. That one rule covers a reset, a black hole, a laptop's sleep and a firewall.
"""

from __future__ import annotations

import contextlib
import hmac
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import zmq

from tgd.runtime.address import Address
from tgd.runtime.errors import ProtocolError
from tgd.runtime.tokens import Token
from tgd.runtime.wire import sockets
from tgd.runtime.wire.admission import Relay
from tgd.runtime.wire.base import Message
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.door import Door
from tgd.runtime.wire.stream import Ack, Answer, Knock, Packet, Stream, Switch

T = TypeVar("T")
Route: TypeAlias = tuple[sockets.Socket, bytes | None]  # and the frame that goes in front of each message

TICK = 0.1  # how often a channel wants to be tended
_ATTEMPT_SECONDS = 4.0
_MAX_PATIENCE = 60.0


@dataclass(slots=True)
class _Attempt:
    route: Route
    age: float = 0.0


def decoder_for(body: Any) -> Decoder[Any]:
    return Decoder(Knock | Answer | Switch | Ack | Packet[body])


class Channel(Generic[T]):
    """`hear` takes all that comes on `dialled` or on `route`, and greetings with this key from anywhere."""

    def __init__(
        self,
        key: bytes,
        decode: Decoder[Knock | Answer | Switch | Ack | Packet[T]],
        door: Door | None = None,
        timeout: float = 0.0,
        watch: Callable[[sockets.Socket, int], object] = lambda socket, events: None,
    ) -> None:
        """An end with no `door` only waits to be dialled. `watch` is a poller's `register`."""
        self.stream = Stream()
        self.route: Route | None = None
        self.is_relayed = False
        self.silence = 0.0
        self.interval = min(1.0, max(timeout / 4, 3 * TICK))  # between attempts
        self.dialled: dict[sockets.Socket, _Attempt] = {}
        self._key = key
        self._decode = decode
        self._door = door
        self._watch = watch
        self._turn = (0, 0)
        self._patience = self.interval
        self._until_dial = self._until_knock = 0.0
        self._has_stalled = False  # whether nothing but greetings has come since the last switch

    def has_key(self, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)

    def send(self, body: Message, payload: memoryview | None = None) -> int:
        """Never blocks. Returns the size of the message without its payload."""
        header = self.stream.pack(body, payload)
        if self.route:
            sockets.send(*self.route, header, payload)
        return len(header)

    def send_ack(self, wants_ack: bool) -> None:
        if self.route:
            sockets.send(*self.route, self.stream.ack(wants_ack))

    def hear(self, route: Route, frame: memoryview) -> T | None:
        """The body of the next packet, if this is that. Raises ProtocolError only for the stream's own connection."""
        if route != self.route:
            with contextlib.suppress(ProtocolError):
                self._greet(route, self._decode(frame))
            return None
        message, stream = self._decode(frame), self.stream
        if not isinstance(message, Packet | Ack):
            return None
        stream.acknowledge(message.received)
        self.silence, self._has_stalled = 0.0, False
        before = message.sent if isinstance(message, Ack) else message.sequence - 1
        if before > stream.received:
            self.route = None  # it has lost something. The other end will miss our acks, if this one cannot dial
        elif isinstance(message, Ack):
            if message.wants_ack:
                self.send_ack(False)
        elif before == stream.received:
            stream.received += 1
            return message.body
        return None

    def tend(self, elapsed: float) -> None:
        self.silence += elapsed
        self._until_dial -= elapsed
        self._until_knock -= elapsed
        for attempt in self.dialled.values():
            attempt.age += elapsed
        if self._until_knock > 0:
            return
        self._until_knock = TICK / 2
        is_quiet = self._door is not None and self.silence > self.interval / 3
        if is_quiet or self.stream.owes_ack:
            self.send_ack(is_quiet)
        is_lost = self.route is None or self.silence > self._patience
        for socket, attempt in list(self.dialled.items()):
            is_wanted = is_lost or self._is_better(attempt.route)
            if attempt.route != self.route and (attempt.age > _ATTEMPT_SECONDS or not is_wanted):
                self._hang_up(socket)
        if self._door and is_lost and self._until_dial <= 0:
            self._until_dial = self.interval
            self._dial(self._door)
        for attempt in self.dialled.values():
            if attempt.route != self.route:
                sockets.send(*attempt.route, encode(Knock(self._key)))

    def close(self) -> None:
        self.route = None
        for socket in list(self.dialled):
            self._hang_up(socket)

    def _greet(self, route: Route, message: object) -> None:
        if isinstance(message, Knock) and self.has_key(message.key):
            sockets.send(*route, encode(Answer(self.stream.received)))
        elif isinstance(message, Switch) and self.has_key(message.key) and message.turn > self._turn:
            self._adopt(route, message.turn, message.is_relayed, message.received)
        elif isinstance(message, Answer) and route[0] in self.dialled:
            if self.route and self.silence <= self._patience and not self._is_better(route):
                return
            # On a slow link one frame can take longer than our patience, and each switch would start it anew.
            if self._has_stalled and self.silence > self._patience:
                self._patience = min(2 * self._patience, _MAX_PATIENCE)
            switch = Switch(
                self._key, (self._turn[0] + 1, secrets.randbits(60)), route[1] is not None, self.stream.received
            )
            sockets.send(*route, encode(switch))
            self._adopt(route, switch.turn, switch.is_relayed, message.received)

    def _is_better(self, route: Route) -> bool:
        return self.is_relayed and route[1] is None

    def _adopt(self, route: Route, turn: tuple[int, int], is_relayed: bool, received: int) -> None:
        self.stream.acknowledge(received)
        if self.route and self.route[0] in self.dialled:
            self._hang_up(self.route[0])  # or ZeroMQ would go on sending what it has queued
        self.route, self._turn, self.is_relayed = route, turn, is_relayed
        self.silence, self._has_stalled = 0.0, True
        for header, payload in self.stream.backlog:
            sockets.send(*route, header, payload)

    def _dial(self, door: Door) -> None:
        with contextlib.suppress(ValueError):  # an address that cannot be dialled is one that never answers
            daemon = Address.parse(door.daemon)
            self._attempt(daemon.at_offset(door.offset), door.token, None)
            if daemon.port is not None:
                self._attempt(daemon, door.token, encode(Relay(sockets.public_key(door.ticket))))

    def _attempt(self, address: Address, token: Token | None, prefix: bytes | None) -> None:
        with contextlib.suppress(zmq.ZMQError):
            socket = sockets.dial(address, token)
            self.dialled[socket] = _Attempt((socket, prefix))
            self._watch(socket, zmq.POLLIN)

    def _hang_up(self, socket: sockets.Socket) -> None:
        del self.dialled[socket]
        self._watch(socket, 0)
        socket.close()
