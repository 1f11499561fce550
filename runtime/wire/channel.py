"""A stream over whichever connection works: between a client and its engine, or between two engines.

An end that hears nothing dials again, both straight to the engine and by way of its supervisor, and goes on over the
first connection that answers. That one rule covers a reset, a black hole, a laptop's sleep and a firewall.
"""

from __future__ import annotations

import contextlib
import hmac
import secrets
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import zmq
import zmq.utils.garbage  # now, so that at exit it outlasts the clusters whose frames it lets go of
from msgspec import Struct

from tgd.runtime.address import Address
from tgd.runtime.errors import ProtocolError
from tgd.runtime.keys.tokens import Token
from tgd.runtime.wire import sockets
from tgd.runtime.wire.admission import Relay
from tgd.runtime.wire.base import MAX_FRAME, Message
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.endpoint import EngineEndpoint
from tgd.runtime.wire.lookup import Lookup
from tgd.runtime.wire.reconnection import ChannelTimers
from tgd.runtime.wire.stream import Ack, Answer, Knock, Packet, Part, Stream, Switch, Whole

T = TypeVar("T")
Route: TypeAlias = tuple[sockets.Socket, bytes | None]  # and the frame that goes in front of each message

# A large message goes in parts, so that one on its way is not taken for silence. They grow as a connection proves fast.
_LEAST_PART = 32 << 10
_PARTS_A_SECOND = 4
_MAX_UNACKNOWLEDGED = 16 << 20  # bytes, which the other end has to keep

Incoming: TypeAlias = Knock | Answer | Switch | Ack | Part | Whole | Packet[T]


class _Attempt(Struct):
    route: Route
    life: float


def decoder_for(body: Any) -> Decoder[Any]:
    return Decoder(Knock | Answer | Switch | Ack | Part | Whole | Packet[body])


class Channel(Generic[T]):
    """`receive` takes all that comes on `dialled` or on `route`, and greetings with this key from anywhere."""

    def __init__(
        self,
        key: bytes,
        decode: Decoder[Incoming[T]],
        endpoint: EngineEndpoint | None = None,
        timeout: float = 0.0,
        watch: Callable[[sockets.Socket, int], object] = lambda socket, events: None,
    ) -> None:
        """An end with no `endpoint` only waits to be dialled. `watch` is a poller's `register`."""
        self.stream = Stream()
        self.route: Route | None = None
        self.is_relayed = False
        self.timers = ChannelTimers(timeout)
        self.dialled: dict[sockets.Socket, _Attempt] = {}
        self._key = key
        self._decode = decode
        self._endpoint = endpoint
        self._lookup = _look_up(endpoint)
        self._watch = watch
        self._turn = (0, 0)
        self._rate = 0  # the most bytes that this connection has carried in a second
        self._second, self._delivered_before = 0.0, 0
        self._parts = bytearray()
        self._unacknowledged = 0

    def has_key(self, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)

    def send(self, body: Message, payload: memoryview | None = None) -> int:
        """Never blocks. Returns the size of the message without its payload."""
        # A thread of pyzmq's is woken to let go of a frame's memory. Frames kept until an ack share one waking.
        frame = None if payload is None else zmq.Frame(payload)
        header = self.stream.pack(body, frame)
        if self.route:
            self._put(self.route, header, frame)
        return len(header)

    def send_ack(self, wants_ack: bool) -> None:
        if self.route:
            sockets.send(*self.route, self.stream.ack(wants_ack))

    def receive(self, route: Route, frames: list[zmq.Frame]) -> tuple[T, memoryview | None] | None:
        """The next packet's body and payload, if this is that. Raises ProtocolError only for the stream's own route."""
        if route != self.route:
            with contextlib.suppress(ProtocolError):
                self._greet(route, self._decode(frames[0].buffer))
            return None
        message, payload = self._decode(frames[0].buffer), frames[1].buffer if len(frames) > 1 else None
        if not isinstance(message, (Packet, Ack, Part, Whole)):
            return None
        self.timers.on_message()
        if isinstance(message, (Packet, Ack)):
            return self._take(message, payload)
        if isinstance(message, Whole):
            return self._assemble(message)
        self._parts += payload or b""
        self.stream.owes_ack = True
        if len(self._parts) > 2 * MAX_FRAME:
            raise ProtocolError(f"a message is past the limit of {MAX_FRAME} bytes")
        return None

    def tick(self, elapsed: float) -> None:
        self._second += elapsed
        if self._second >= 1:
            self._note_rate()
            self._second, self._delivered_before = 0.0, self.stream.delivered
        for attempt in self.dialled.values():
            attempt.life -= elapsed
        if not self.timers.tick(elapsed):
            return
        is_quiet = self._endpoint is not None and self.timers.is_quiet
        if is_quiet or self.stream.owes_ack:
            self.send_ack(is_quiet)
        for socket, attempt in list(self.dialled.items()):
            if attempt.route != self.route and (attempt.life < 0 or not self._would_take(attempt.route)):
                self._hang_up(socket)
        if self._endpoint and self._lookup and not self._lookup.is_pending and self._is_lost:
            self._dial(self._endpoint, self._lookup)
        for attempt in self.dialled.values():
            if attempt.route != self.route:
                sockets.send(*attempt.route, encode(Knock(self._key)))

    def close(self) -> None:
        self.route = None
        for socket in list(self.dialled):
            self._hang_up(socket)

    def _take(self, message: Packet[T] | Ack, payload: memoryview | None) -> tuple[T, memoryview | None] | None:
        stream = self.stream
        stream.acknowledge(message.received)
        before = message.sequence - 1 if isinstance(message, Packet) else message.sent
        if before > stream.received:
            self.route = None  # it has lost something. The other end will miss our acks, if this one cannot dial
        elif not isinstance(message, Packet):
            if message.wants_ack:
                self.send_ack(False)
        elif before == stream.received:
            stream.received += 1
            self._unacknowledged = self._unacknowledged * stream.owes_ack + len(payload or b"")
            stream.owes_ack = True
            if self._unacknowledged > _MAX_UNACKNOWLEDGED:
                self.send_ack(False)
            return message.body, payload
        return None

    def _assemble(self, whole: Whole) -> tuple[T, memoryview | None] | None:
        parts, self._parts = memoryview(self._parts), bytearray()
        if len(parts) != whole.packet + whole.payload:
            self.route = None
            return None
        if not isinstance(message := self._decode(parts[: whole.packet]), (Packet, Ack)):
            raise ProtocolError("parts make up something that is not a packet")
        return self._take(message, parts[whole.packet :] or None)

    def _greet(self, route: Route, message: object) -> None:
        if isinstance(message, Knock) and self.has_key(message.key):
            sockets.send(*route, encode(Answer(self.stream.received)))
        elif isinstance(message, Switch) and self.has_key(message.key) and message.turn > self._turn:
            self._adopt(route, message.turn, message.is_relayed, message.received)
        elif isinstance(message, Answer) and route[0] in self.dialled and self._would_take(route):
            turn, is_relayed = (self._turn[0] + 1, secrets.randbits(60)), route[1] is not None
            sockets.send(*route, encode(Switch(self._key, turn, is_relayed, self.stream.received)))
            self._adopt(route, turn, is_relayed, message.received)

    @property
    def _is_lost(self) -> bool:
        return self.route is None or self.timers.is_overdue

    def _would_take(self, route: Route) -> bool:
        return self._is_lost or (self.is_relayed and route[1] is None)

    def _adopt(self, route: Route, turn: tuple[int, int], is_relayed: bool, received: int) -> None:
        self.stream.acknowledge(received)
        if self.route and self.route[0] in self.dialled:
            self._hang_up(self.route[0])  # or ZeroMQ would go on sending what it has queued
        self.route, self._turn, self.is_relayed = route, turn, is_relayed
        self._parts = bytearray()
        self.timers.on_switch()
        self._rate, self._delivered_before = 0, self.stream.delivered
        for header, payload in self.stream.backlog:
            self._put(route, header, payload)

    def _put(self, route: Route, header: bytes, payload: zmq.Frame | None) -> None:
        self._note_rate()
        most = max(_LEAST_PART, self._rate // _PARTS_A_SECOND)
        if len(header) + len(payload or b"") <= most + _LEAST_PART:
            sockets.send(*route, header, payload)
            return
        part = encode(Part())
        for data in (memoryview(header), payload.buffer if payload else memoryview(b"")):
            for start in range(0, len(data), most):
                sockets.send(*route, part, data[start : start + most])
        sockets.send(*route, encode(Whole(len(header), len(payload or b""))))

    def _note_rate(self) -> None:
        self._rate = max(self._rate, self.stream.delivered - self._delivered_before)

    def _dial(self, endpoint: EngineEndpoint, lookup: Lookup) -> None:
        if (life := self.timers.take_dial()) is None:
            return
        if self.timers.attempts > 1 or self.route:
            lookup.repeat()
        for daemon in lookup.found:
            self._attempt(daemon.at_offset(endpoint.offset), endpoint.token, None, life)
            if daemon.port is not None:
                self._attempt(daemon, endpoint.token, encode(Relay(sockets.public_key(endpoint.ticket))), life)

    def _attempt(self, address: Address, token: Token | None, prefix: bytes | None, life: float) -> None:
        with contextlib.suppress(zmq.ZMQError):
            socket = sockets.dial(address, token)
            self.dialled[socket] = _Attempt((socket, prefix), life)
            self._watch(socket, zmq.POLLIN)

    def _hang_up(self, socket: sockets.Socket) -> None:
        del self.dialled[socket]
        self._watch(socket, 0)
        socket.close()


def _look_up(endpoint: EngineEndpoint | None) -> Lookup | None:
    with contextlib.suppress(ValueError):  # an address that cannot be dialled is one that never answers
        return Lookup(Address.parse(endpoint.daemon)) if endpoint else None
    return None
