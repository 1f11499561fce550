"""The channel to one engine: batches of commands out, reports in. The caller holds the pool's lock."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import cast

import zmq
from msgspec import Struct

from tgd.client.cluster.connections.lease import Lease
from tgd.client.cluster.connections.wakeup import Wakeup
from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire import commands as wire
from tgd.runtime.wire import sockets
from tgd.runtime.wire.base import BATCH_COST, MAX_FRAME, MAX_LABEL, MAX_ORIGINS, WINDOW, Failure
from tgd.runtime.wire.channel import Channel, decoder_for
from tgd.runtime.wire.endpoint import EngineEndpoint
from tgd.runtime.wire.waiting import Waiter

_decode = decoder_for(wire.Report)
_MAX_PENDING = 4096  # commands
_IDLE_FLUSH = 0.5  # seconds after which frees go out with nothing to ride on
_FD = int(zmq.FD)


class Traffic(Struct):
    messages_sent: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


class Request(Struct):
    """A command that the engine answers, and its answer once that has come."""

    answer: memoryview | Failure | wire.Answer | None = None


class _Lead(threading.local):
    """How far a thread has run ahead: the cost of its batches since it last took an answer."""

    cost = 0


class EngineConnection:
    def __init__(self, number: int, lease: Lease, timeout: float, traffic: Traffic, waiter: Waiter) -> None:
        welcome, host, reached = lease.welcome, lease.supervisor.host, lease.supervisor.reached
        assert welcome and reached
        self.number = number
        self.lease = lease
        self.name = host.name
        self.devices = welcome.devices
        self.has_cache = welcome.has_cache
        self.is_cut_off = False  # whether weights that another host forwarded have failed to reach it
        keys = welcome.offset, welcome.ticket, host.token.host_key if host.token else None
        self.channel: Channel[wire.Report] = Channel(lease.key, _decode, EngineEndpoint(str(reached), *keys), timeout)
        # A name may stand for another number there. But an engine of release 0.1.0 looks up only IPv4.
        self.peer_endpoint = EngineEndpoint(
            welcome.advertised or str(reached if reached.is_ipv6 else host.address), *keys
        )
        self.peer_reports: deque[wire.Hearing] = deque()  # that the monitor has yet to see
        self.released: deque[int] = deque()  # handles to free; finalizers add to it from any thread, with no lock
        self.failures: dict[str, Failure] = {}  # that `synchronize` has yet to raise
        self.lead = _Lead()
        self.sleepers: set[Wakeup] = set()
        self._failure: Failure | None = None
        self._traffic = traffic
        self._waiter = waiter
        self._pending: list[wire.Command] = []
        self._inline = 0
        self._idle = 0.0  # seconds since the last batch
        self._spent = self._refunded = self._requests = 0
        self._origins: dict[str, int] = {}
        self._open: dict[int, Request] = {}
        self.channel.tick(0.0)

    @property
    def failure(self) -> Failure | None:
        return self._failure or self.lease.supervisor.failure

    def fail(self, failure: Failure) -> None:
        self._failure = self.failure or failure

    def has_credit(self) -> bool:
        """Whether the calling thread may send. A second window is kept for threads that did not use up the first."""
        owed = self._spent - self._refunded
        return owed < WINDOW or (owed < 2 * WINDOW and self.lead.cost < WINDOW // 2)

    def flush_if_crowded(self) -> None:
        if self._inline > BATCH_COST or len(self._pending) > _MAX_PENDING:
            self.flush()

    def has_work(self) -> bool:
        return any(not isinstance(command, wire.Free | wire.Record) for command in self._pending)

    def add(self, command: wire.Command, size: int = 0) -> None:
        """Queues a command, of about `size` bytes if it is large. Frees go first, so that an Alloc can reuse memory."""
        if isinstance(command, wire.Alloc):
            self._add_frees()
        self._inline += size
        self._pending.append(command)

    def intern_origin(self, origin: str) -> str | int:
        """The origin for the Alloc that is added next: its text the first time, and its number from then on."""
        if (number := self._origins.get(origin)) is not None:
            return number
        if len(self._origins) < MAX_ORIGINS:
            self._origins[origin] = len(self._origins)
        return origin[:MAX_LABEL]

    def ask(self, make: Callable[[int], wire.Command]) -> Request:
        """Queues a command that has a reply. `make` makes it from its request number."""
        self._requests += 1
        self._pending.append(make(self._requests))
        return self._open.setdefault(self._requests, Request())

    def read(self, handle: int, offset: int, size: int) -> Request:
        return self.ask(lambda request: wire.Read(request, handle, offset, size))

    def sync(self, wait: bool) -> Request:
        self._add_frees()
        return self.ask(lambda request: wire.Sync(request, wait))

    def flush(self, payload: memoryview | None = None, is_counted: bool = True) -> None:
        """Sends what is queued. It never blocks or raises, so that a graph goes to all of its hosts or to none."""
        self._add_frees()
        if not self._pending:
            return
        batch = wire.Batch(self._pending)
        self._pending, self._inline, self._idle = [], 0, 0.0
        if self.failure:
            return
        size = self.channel.send(batch, payload)
        if payload:
            self._waiter.expect_long()
        if size > MAX_FRAME:
            self.fail(Failure("ProtocolError", f"{self.name} cannot be sent a batch of {size} bytes"))
        self._spent += (cost := batch.cost(payload))
        self.lead.cost += cost
        self._wake_sleepers()
        if is_counted:
            self._traffic.messages_sent += 1
            self._traffic.bytes_sent += size + len(payload or b"")

    def receive(self) -> bool:
        """Takes in a message, if there is one."""
        dialled = self.channel.dialled
        if not (ready := zmq.zmq_poll([(socket, zmq.POLLIN) for socket in dialled], 0)):
            return False
        self._wake_sleepers()
        socket = cast(sockets.Socket, ready[0][0])
        if not (frames := sockets.receive(socket)):
            return False
        if len(frames) > 1:
            self._waiter.expect_long()
        try:
            if message := self.channel.receive(dialled[socket].route, frames):
                self._on_report(*message, len(frames[0]))
        except ProtocolError as error:
            self.fail(Failure("ProtocolError", f"{self.name} sent a bad report: {error}"))
        return True

    def tick(self, elapsed: float) -> None:
        self.channel.tick(elapsed)
        self._idle += elapsed
        if self._idle > _IDLE_FLUSH:
            self.flush()

    def descriptors(self) -> list[int]:
        """One becomes readable when a message comes after `receive` has found none."""
        return [cast(int, socket.get(_FD)) for socket in self.channel.dialled]

    def close(self) -> None:
        self.channel.close()
        self.channel.stream.backlog.clear()

    def _on_report(self, report: wire.Report, payload: memoryview | None, size: int) -> None:
        self._refunded, reply = report.credit, report.reply
        if isinstance(reply, wire.Fatal):
            self.fail(reply.failure)
        elif isinstance(reply, wire.Hearing):
            self.peer_reports.append(reply)
        elif reply is not None:
            if (request := self._open.pop(reply.request, None)) is None:
                raise ProtocolError(f"nobody made request {reply.request}")
            if isinstance(reply, wire.Data):
                self._traffic.bytes_received += size + len(payload or b"")
                data = (payload or b"") if reply.data is None else reply.data
                request.answer = data if isinstance(data, Failure) else memoryview(data)
            else:
                request.answer = reply
                if isinstance(reply, wire.Synced):  # whoever asked may have been interrupted
                    self.failures |= {failure.id: failure for failure in reply.failures}

    def _wake_sleepers(self) -> None:
        for wakeup in self.sleepers:
            wakeup.set()

    def _add_frees(self) -> None:
        if self.released:
            self._pending.append(wire.Free([self.released.popleft() for _ in range(len(self.released))]))
