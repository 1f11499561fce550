"""The engine process: one client's session, with the sockets and devices around it."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import signal
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, assert_never

import zmq

from tgd.daemon.control import Ready, Usage
from tgd.daemon.engine.executor import Executor
from tgd.daemon.engine.session import Session
from tgd.daemon.engine.supervisor_pipe import SupervisorPipe
from tgd.daemon.host_files import HostFiles
from tgd.daemon.logs import start_logging
from tgd.daemon.options import ENGINE_OFFSETS
from tgd.daemon.tasks.actions import SendToClient, SendToPeer
from tgd.daemon.transfers.channels import PeerChannels
from tgd.daemon.weight_cache import WeightCache
from tgd.runtime import backends
from tgd.runtime.address import Address
from tgd.runtime.backends.interface import Device
from tgd.runtime.backends.offers import Offer
from tgd.runtime.errors import ProtocolError
from tgd.runtime.stopwatch import Stopwatch
from tgd.runtime.wire import sockets
from tgd.runtime.wire.base import MAX_QUEUED, MAX_SMALL_FRAME, Message
from tgd.runtime.wire.channel import Channel, Route, decoder_for
from tgd.runtime.wire.codec import Decoder
from tgd.runtime.wire.commands import Batch, Forget, Meet
from tgd.runtime.wire.reconnection import TICK
from tgd.runtime.wire.stream import Knock, Switch
from tgd.runtime.wire.waiting import Waiter

_Found = tuple[int | None, Channel[Any]]  # a peer's number, or None for the client

_decode_greeting: Decoder[Knock | Switch] = Decoder(Knock | Switch, MAX_SMALL_FRAME)


class Engine:
    def __init__(self, supervisor: SupervisorPipe) -> None:
        """Gets ready as a spare, and returns when it has been given a client."""
        self._supervisor = supervisor
        setup = supervisor.setup
        devices = _open(setup.offers)
        self._authenticator = sockets.Authenticator(setup.secret) if setup.secret else None
        self._ticket_key = sockets.public_key(setup.ticket)
        self._socket, offset = _listen_near(Address.parse(setup.address), self._authenticator)
        decode = decoder_for(Batch)
        gc.freeze()
        supervisor.send(Ready(offset))
        assignment = supervisor.await_client(if_idle=devices[0].warm_up)
        cache = WeightCache(Path(setup.cache), setup.cache_size, assignment.client)
        self._executor = Executor(devices, cache, HostFiles(setup.folders, setup.downloads))
        self._session = Session(
            assignment.host, [offer.info for offer in setup.offers], self._executor.allocate, supervisor.claim
        )
        self._client: Channel[Batch] = Channel(assignment.key, decode)
        self._poller = zmq.Poller()
        for source in (
            self._socket,
            self._executor.workers.wakeup,
            *([self._authenticator.socket] if self._authenticator else []),
        ):
            self._poller.register(source, zmq.POLLIN)
        self._peers = PeerChannels(self._poller)
        self._usage: Usage | None = None
        self._waiter = Waiter()
        self._is_settled = True  # whether it may sleep until a message comes
        supervisor.on_trim = self._executor.workers.wake

    def run(self) -> None:
        session, executor = self._session, self._executor
        stopwatch, due = Stopwatch(), 0.0
        while True:
            ready = self._waiter.wait(self._poll, self._sleep, executor.poll_seconds)
            for source, _ in ready:
                if isinstance(source, int):
                    executor.collect(session.complete)
                elif self._authenticator and source is self._authenticator.socket:
                    self._authenticator.answer(lambda key, caller: key == self._ticket_key)
                elif source and not source.closed:
                    self._receive(source)
            if self._supervisor.wants_trim:
                self._supervisor.wants_trim = False
                session.trim()
            self._act()
            if not ready and not session.is_busy:
                executor.read_times()
            self._is_settled = not (ready or self._peers)
            if (now := time.monotonic()) >= due or not ready:
                due = now + TICK
                self._tick(stopwatch.lap())

    def _poll(self) -> Sequence[tuple[Any, int]]:
        """What is readable, or None for kernels that have ended."""
        return [(None, 0)] if self._executor.poll(self._session.complete) else zmq.zmq_poll(self._poller.sockets, 0)

    def _sleep(self) -> Sequence[tuple[Any, int]]:
        self._executor.watch_fences()
        return zmq.zmq_poll(self._poller.sockets, -1 if self._is_settled else int(TICK * 1000))

    def _tick(self, elapsed: float) -> None:
        self._client.tick(elapsed)
        for report in self._peers.tick(elapsed):
            self._session.reply(report)
        self._act()
        session = self._session
        work = session.ledger.kernels, session.ledger.peer_bytes, session.ledger.peer_messages
        usage = Usage(session.memory_used(), *work, self._client.stream.received, session.is_busy)
        if usage != self._usage:
            self._supervisor.send(usage)
            self._usage = usage

    def _receive(self, socket: sockets.Socket) -> None:
        if not (frames := sockets.receive(socket)):
            return
        found: _Found | None
        if socket is self._socket:
            route: Route = (socket, frames.pop(0).bytes)
            found = (None, self._client) if route == self._client.route else self._peers.on_route(route)
            found = found or self._channel_for(frames[0].buffer)
        else:
            found = self._peers.owner_of(socket)
            route = found[1].dialled[socket].route
        if found is None:
            return
        peer, channel = found
        if len(frames) > 1:
            self._waiter.expect_long()
        try:
            heard: tuple[Any, memoryview | None] | None = channel.receive(route, frames)
            if heard is None:
                return
            if peer is None:
                self._session.on_batch(*heard)
            else:
                self._session.on_peer(peer, *heard)
        except ProtocolError as error:
            self._session.abort(error)
        self._act()  # before any other message: this one may have added or removed a peer

    def _channel_for(self, frame: memoryview) -> _Found | None:
        """The channel whose key a new connection shows. Anyone else is ignored."""
        with contextlib.suppress(ProtocolError):
            key = _decode_greeting(frame).key
            channels: list[_Found] = [(None, self._client), *self._peers]
            return next(((peer, channel) for peer, channel in channels if channel.has_key(key)), None)
        return None

    def _act(self) -> None:
        session = self._session
        for action in session.actions():
            match action:
                case SendToClient(report, payload):
                    self._send(self._client, report, payload)
                    if self._client.stream.backlog_bytes > MAX_QUEUED:
                        session.abort(ProtocolError(f"replies of more than {MAX_QUEUED} bytes are left unread"))
                case SendToPeer(peer, body, payload):
                    self._send(self._peers[peer], body, payload)
                case Meet():
                    self._peers.meet(action)
                case Forget():
                    self._peers.forget(action.peer)
                case (task, device_action):
                    self._executor.start(task, device_action, session.complete)
                case _:
                    assert_never(action)

    def _send(self, channel: Channel[Any], body: Message, payload: memoryview | None) -> None:
        channel.send(body, payload)
        if payload:
            self._waiter.expect_long()


def _open(offers: Sequence[Offer]) -> list[Device]:
    opened = {
        name: iter(backends.load(name).open_devices([offer for offer in offers if offer.info.backend == name]))
        for name in {offer.info.backend for offer in offers}
    }
    return [next(opened[offer.info.backend]) for offer in offers]


def _listen_near(daemon: Address, authenticator: sockets.Authenticator | None) -> tuple[sockets.Socket, int]:
    """Takes a free port a little above the daemon's, or else any. A socket file is named after this process."""
    if daemon.port is None:
        return sockets.listen(daemon.at_offset(os.getpid()))[0], os.getpid()
    for offset in ENGINE_OFFSETS[: max(0, 65536 - daemon.port - ENGINE_OFFSETS[0])]:
        try:
            return sockets.listen(daemon.at_offset(offset), authenticator)[0], offset
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    socket, address = sockets.listen(Address(daemon.location, 0), authenticator)
    return socket, (address.port or 0) - daemon.port


def main() -> None:
    # A job scheduler signals all of a job's processes, and the client may then want to save. The supervisor decides.
    for request in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(request, signal.SIG_IGN)
    start_logging()
    try:
        Engine(SupervisorPipe()).run()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # an orderly exit would wait for kernels that may never end


if __name__ == "__main__":
    main()
