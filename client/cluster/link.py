"""The connection to one engine: batches of commands out, reports in. The caller holds the network's lock."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import zmq

from tgd.client.cluster.lease import Lease
from tgd.runtime.address import Address
from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire import commands as wire
from tgd.runtime.wire import sockets
from tgd.runtime.wire.base import BATCH_COST, MAX_FRAME, WINDOW, Failure
from tgd.runtime.wire.codec import Decoder, encode

_decode: Decoder[wire.Report] = Decoder(wire.Report)

_WAIT_MS = 25
_MAX_PENDING = 4096


@dataclass(slots=True)
class Traffic:
    messages_sent: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


@dataclass(slots=True)
class Request:
    """A question to the engine, and its answer once that has come."""

    answer: memoryview | Failure | wire.Synced | None = None


class Link:
    def __init__(self, number: int, lease: Lease, traffic: Traffic) -> None:
        assert lease.welcome
        self.number = number
        self.lease = lease
        self.name = str(lease.address)
        self.address = lease.address.at_offset(lease.welcome.offset)
        advertised = lease.welcome.advertised
        self.peer_address = Address.parse(advertised).at_offset(lease.welcome.offset) if advertised else self.address
        self.devices = lease.welcome.devices
        self.peers: set[Link] = set()
        self.released: deque[int] = deque()  # handles to free; finalizers add to it from any thread, with no lock
        self.silence = self.idleness = 0.0  # seconds since the last report, and since the last batch
        self.reports = 0
        self._failure: Failure | None = None
        self._traffic = traffic
        self._pending: list[wire.Command] = []
        self._inline = 0
        self._batches = self._spent = self._refunded = self._requests = 0
        self._open: dict[int, Request] = {}
        self._socket = sockets.dial(self.address)
        self._socket.rcvtimeo = _WAIT_MS
        sockets.send(self._socket, None, encode(wire.Attach(lease.welcome.key, self.name)))

    @property
    def failure(self) -> Failure | None:
        return self._failure or self.lease.failure

    def fail(self, failure: Failure) -> None:
        self._failure = self.failure or failure

    def has_credit(self) -> bool:
        return self._spent - self._refunded < WINDOW

    def is_crowded(self) -> bool:
        return self._inline > BATCH_COST or len(self._pending) > _MAX_PENDING

    def has_work(self) -> bool:
        return any(not isinstance(command, wire.Free) for command in self._pending)

    def add(self, command: wire.Command) -> None:
        """Queues a command. Frees go first, so that an Alloc can reuse their memory."""
        if isinstance(command, wire.Alloc):
            self._add_frees()
        elif isinstance(command, wire.Write) and command.data:
            self._inline += len(command.data)
        self._pending.append(command)

    def read(self, handle: int, offset: int, size: int) -> Request:
        self._requests += 1
        self._pending.append(wire.Read(self._requests, handle, offset, size))
        return self._open.setdefault(self._requests, Request())

    def sync(self, wait: bool) -> Request:
        self._add_frees()
        self._requests += 1
        self._pending.append(wire.Sync(self._requests, wait))
        return self._open.setdefault(self._requests, Request())

    def flush(self, payload: zmq.Frame | None = None, is_counted: bool = True) -> None:
        """Sends what is queued. It never blocks or raises, so that a graph goes to all of its hosts or to none."""
        self._add_frees()
        if not self._pending:
            return
        header = encode(wire.Batch(self._batches + 1, self.reports, self._pending))
        if len(header) > MAX_FRAME:
            self.fail(Failure("ProtocolError", f"{self.name} cannot be sent a batch of {len(header)} bytes"))
        if not self.failure:
            sockets.send(self._socket, None, header, payload)
        size = 0 if payload is None else len(payload)
        self._batches += 1
        self._spent += BATCH_COST + self._inline + size
        self._pending, self._inline, self.idleness = [], 0, 0.0
        if is_counted:
            self._traffic.messages_sent += 1
            self._traffic.bytes_sent += len(header) + size

    def ping(self) -> None:
        sockets.send(self._socket, None, encode(wire.Ping()))

    def pump(self, wait: bool) -> bool:
        """Takes in one report, if there is one or, with `wait`, if one comes in a moment."""
        if not (frames := sockets.receive(self._socket, wait)):
            return False
        try:
            self._hear(_decode(frames[0].buffer), frames)
        except ProtocolError as error:
            self.fail(Failure("ProtocolError", f"{self.name} sent a bad report: {error}"))
        return True

    def close(self) -> None:
        self._socket.close()

    def _hear(self, report: wire.Report, frames: list[zmq.Frame]) -> None:
        if report.sequence != self.reports + 1:
            self.fail(Failure("HostLost", f"{self.name} sent reports that were lost while the connection was cut"))
        self.reports, self._refunded, self.silence = report.sequence, report.credit, 0.0
        reply = report.reply
        if isinstance(reply, wire.Fatal):
            self.fail(reply.failure)
        elif reply is not None:
            if (request := self._open.pop(reply.request, None)) is None:
                raise ProtocolError(f"nobody made request {reply.request}")
            if isinstance(reply, wire.Synced):
                request.answer = reply
                return
            self._traffic.bytes_received += sum(map(len, frames))
            data = frames[-1].buffer if reply.data is None else reply.data
            request.answer = data if isinstance(data, Failure) else memoryview(data)

    def _add_frees(self) -> None:
        if self.released:
            self._pending.append(wire.Free([self.released.popleft() for _ in range(len(self.released))]))
