"""The supervisor: decides who is admitted, answers on the daemon's own port, and drains when it is told to stop."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tgd.daemon.control import Assign
from tgd.daemon.options import Options
from tgd.daemon.supervisor.clients import Client, Clients
from tgd.daemon.supervisor.engine_pool import EnginePool
from tgd.daemon.supervisor.event_loop import EventLoop
from tgd.daemon.supervisor.relay import Relays
from tgd.daemon.weight_cache import WeightCache
from tgd.runtime.address import Address
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import ProtocolError
from tgd.runtime.keys.invitations import Invitations
from tgd.runtime.stopwatch import Stopwatch
from tgd.runtime.wire import admission as wire
from tgd.runtime.wire import sockets
from tgd.runtime.wire.base import MAX_SMALL_FRAME, VERSIONS, Failure
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.endpoint import EngineEndpoint

log = logging.getLogger("tgd")
_decode: Decoder[wire.ToSupervisor] = Decoder(wire.ToSupervisor, MAX_SMALL_FRAME)

_TICK = 0.2
_PAUSE_SECONDS = 2.0
_OWNER = "(host)"  # whoever has the host's own key
_START_SECONDS = 120.0
_REVOKED = Failure("AuthError", "has revoked this client's invitation")
_SHUT_DOWN = Failure("HostLost", "was shut down")


@dataclass(frozen=True)
class HostSetup:
    """What a daemon has settled before it admits anyone."""

    options: Options
    socket: sockets.Socket
    address: Address
    authenticator: sockets.Authenticator | None
    invitations: Invitations
    devices: list[DeviceInfo]  # with the memory of all clients together
    shares: list[DeviceInfo]  # with the memory that one client may have
    cache: WeightCache


class Supervisor:
    def __init__(self, host: HostSetup, loop: EventLoop, engines: EnginePool) -> None:
        self._host = host
        self._loop = loop
        self._engines = engines
        self._clients = Clients(lambda client, failure: self._send(client.route, wire.Refused(failure)))
        self._epoch = secrets.token_bytes(16)
        self._start = time.monotonic()
        self._drained_at: float | None = None
        self._next_warning = 0.0
        loop.watch(host.socket, self._on_message)
        if host.authenticator:
            loop.watch(host.authenticator.socket, partial(host.authenticator.answer, self._admits))

    def run(self, should_stop: Callable[[], bool]) -> None:
        stopwatch, due = Stopwatch(), 0.0
        try:
            while not should_stop() and (self._drained_at is None or self._clients):
                self._loop.turn(_TICK)
                if (now := time.monotonic()) >= due:
                    due = now + _TICK / 4
                    self._tick(stopwatch.lap())
        finally:
            for client in self._clients:
                self._send(client.route, wire.Refused(_SHUT_DOWN))

    def drain(self) -> None:
        """Admits nobody more, and lets each client go on until it pauses. For a signal handler."""
        self._drained_at = self._drained_at or time.monotonic() + self._host.options.drain

    def status(self) -> wire.HostStatus:
        """For any thread."""
        host, clients = self._host, list(self._clients)
        usages = [used for client in clients if (used := client.engine.usage.memory_used)]
        return wire.HostStatus(
            version=host.options.version,
            seconds=time.monotonic() - self._start,
            is_encrypted=host.authenticator is not None,
            is_draining=self._drained_at is not None,
            devices=[
                wire.DeviceStatus(
                    info.name, info.kind, info.memory_total, sum(used[number] for used in usages), info.backend
                )
                for number, info in enumerate(host.devices)
            ],
            clients=[client.status() for client in clients],
            cache_used=host.cache.used(),
            cache_limit=host.cache.limit,
            totals=self._clients.totals(),
        )

    def _admits(self, key: bytes, caller: str) -> bool:
        """An engine's ticket gets past the authenticator too, but only to be relayed to that engine."""
        if key in self._clients.by_engine_key or self._name_of(key):
            return True
        self._clients.counts["refusals"] += 1
        if time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + 10
            log.warning("refused a key from %s that is not invited", caller)
        return False

    def _name_of(self, key: bytes) -> str | None:
        assert self._host.authenticator
        if key == self._host.authenticator.key:
            return _OWNER
        known = next((client.name for client in self._clients if client.identity == key), None)
        return known if known and not self._is_revoked(known, key) else self._host.invitations.name_of(key)

    def _is_revoked(self, name: str, key: bytes) -> bool:
        try:
            return name != _OWNER and self._host.invitations.key_of(name) != key
        except OSError:  # as when descriptors run out, or a network's file system stalls
            return False

    def _on_message(self) -> None:
        if len(frames := sockets.receive(self._host.socket)) < 2:
            return
        route, identity = frames[0].bytes, sockets.Authenticator.sender(frames[1]) if self._host.authenticator else None
        try:
            message = _decode(frames[1].buffer)
        except ProtocolError as error:
            self._send(route, wire.Refused(Failure("ProtocolError", f"was sent a bad message: {error}")))
            return
        answer: wire.FromSupervisor | Failure | None = None
        if isinstance(message, wire.Relay):
            client = self._clients.by_engine_key.get(message.engine)
            if client and client.relays and identity in (None, message.engine):
                client.relays.forward(route, frames[2:])
        elif isinstance(message, wire.Hello | wire.Inquire):
            answer = self._greet(route, identity, message)
        elif isinstance(message, wire.Renew) and message.epoch != self._epoch:
            answer = Failure("HostLost", "was restarted, and has lost this client's tensors")
        elif (client := self._clients.by_key.get(message.key)) is None or client.identity != identity:
            answer = self._clients.endings.get(message.key, Failure("HostLost", "has no such session"))
        else:
            client.route, client.silence = route, 0.0
            if isinstance(message, wire.Goodbye):
                self._clients.end(client, Failure("HostLost", "ended the session, as the client asked"))
            elif not client.engine.is_stopped:  # which is a frozen host, as far as this client goes
                answer = wire.Alive()
        if answer:
            self._send(route, wire.Refused(answer) if isinstance(answer, Failure) else answer)

    def _greet(
        self, route: bytes, identity: bytes | None, message: wire.Hello | wire.Inquire
    ) -> wire.FromSupervisor | Failure | None:
        name = self._name_of(identity) if identity else "anyone"
        if name is None:
            return _REVOKED
        version = min(message.versions[1], VERSIONS[1])
        if version < max(message.versions[0], VERSIONS[0]):
            ours, theirs = (f"{low} to {high}" for low, high in (VERSIONS, message.versions))
            text = f"speaks protocol versions {ours}, and this client {theirs}: upgrade the older one"
            return Failure("ProtocolError", text)
        if isinstance(message, wire.Inquire):
            return wire.Status(self.status())
        # A client repeats its Hello until it is welcomed, maybe on several connections.
        if ending := self._clients.endings.get(message.key):
            return ending
        if (client := self._clients.by_key.get(message.key)) is None:
            return self._admit(route, identity, name, version, message)
        if client.identity != identity:
            return Failure("AuthError", "has given that session to another client")
        client.route, client.silence = route, 0.0
        return None if client.engine.is_stopped else self._welcome(client)

    def _admit(
        self, route: bytes, identity: bytes | None, name: str, version: int, hello: wire.Hello
    ) -> wire.FromSupervisor | Failure:
        options = self._host.options
        if self._drained_at is not None:
            return Failure("HostLost", "is shutting down")
        if len(self._clients) >= options.max_clients:
            self._clients.counts["refusals"] += 1
            log.warning("refused %s: there are %d clients already", name, options.max_clients)
            return Failure("AuthError", f"is full: it serves {options.max_clients} clients at most (--max-clients)")
        try:
            engine = self._engines.take()
        except OSError as error:
            log.warning("cannot start an engine for %s: %s", name, error)
            return Failure("DeviceError", f"cannot start an engine: {error}")
        label = "".join(letter if letter.isprintable() else "?" for letter in hello.client[:80])
        lease = min(hello.lease, options.lease)
        client = Client(
            hello.key, identity, name, label, version, lease, route, engine, sockets.public_key(engine.ticket)
        )
        self._clients.add(client)
        engine.send(Assign(hello.key, hello.host, name))
        engine.on_ready = lambda: self._send(client.route, self._welcome(client))
        return self._welcome(client)

    def _welcome(self, client: Client) -> wire.Welcome | wire.Alive:
        host, engine = self._host, client.engine
        if engine.offset is None:
            return wire.Alive()
        if client.relays is None:
            endpoint = EngineEndpoint(
                str(host.address.from_within()),
                engine.offset,
                engine.ticket,
                host.authenticator.key if host.authenticator else None,
            )
            client.relays = Relays(self._loop, host.socket, endpoint)
        advertised = host.options.advertise and str(Address.parse(host.options.advertise, host.address.port))
        return wire.Welcome(
            client.version, self._epoch, engine.ticket, engine.offset, client.lease,
            host.shares, advertised, host.cache.limit > 0,
        )  # fmt: skip

    def _tick(self, seconds: float) -> None:
        self._clients.tick(seconds)
        for client in self._clients:
            if client.identity and self._is_revoked(client.name, client.identity):
                self._clients.end(client, _REVOKED)
            elif client.engine.offset is None and time.monotonic() - client.start > _START_SECONDS:
                self._clients.end(client, Failure("DeviceError", "cannot start an engine: its driver hangs"))
            elif self._drained_at and (self._has_paused(client) or time.monotonic() > self._drained_at):
                self._clients.end(client, _SHUT_DOWN)
        if self._drained_at is None:
            self._engines.tick(seconds)

    def _has_paused(self, client: Client) -> bool:
        """A private daemon's owner has probably had the same signal, and may take a while to come to its checkpoint."""
        return self._host.options.owner is None and client.idle_seconds > _PAUSE_SECONDS

    def _send(self, route: bytes, message: wire.FromSupervisor) -> None:
        sockets.send(self._host.socket, route, encode(message))
