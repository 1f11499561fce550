"""The supervisor: admits clients, gives each an engine, and ends it when the client leaves or its lease runs out."""

from __future__ import annotations

import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from tgd.daemon.accounts import Accounts
from tgd.daemon.children import EngineProcess
from tgd.daemon.control import Claim, Granted, Offer, Trim
from tgd.runtime.address import Address
from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire import sockets
from tgd.runtime.wire.admission import Alive, FromSupervisor, Goodbye, Hello, Refused, Renew, ToSupervisor, Welcome
from tgd.runtime.wire.base import VERSIONS, Failure
from tgd.runtime.wire.codec import Decoder, encode

log = logging.getLogger("tgd")
_decode: Decoder[ToSupervisor] = Decoder(ToSupervisor)

_TICK = 0.2
_SPARE_DELAY = 2.0  # a new client needs the cores more than the next one needs a warm engine
_REMEMBERED_ENDINGS = 256


@dataclass
class _Client:
    route: bytes
    engine: EngineProcess
    version: int
    lease: float
    silence: float = 0.0


class Supervisor:
    def __init__(
        self,
        socket: sockets.Socket,
        address: Address,
        advertised: str | None,
        offers: list[Offer],
        spawn: Callable[[], EngineProcess],
        max_lease: float,
        keeps_spare: bool,
    ) -> None:
        self._socket = socket
        self._address = address
        self._offers = offers
        self._accounts = Accounts([offer.info.memory_total for offer in offers])
        self._advertised = advertised
        self._spawn = spawn
        self._max_lease = max_lease
        self._keeps_spare = keeps_spare
        self._epoch = secrets.token_bytes(16)
        self._clients: dict[bytes, _Client] = {}  # by key
        self._endings: OrderedDict[bytes, Failure] = OrderedDict()  # why the latest sessions ended
        self._spare: EngineProcess | None = None
        self._spare_due: float | None = None
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)

    def run(self, first_engine: EngineProcess, should_stop: Callable[[], bool]) -> None:
        self._spare = self._adopt(first_engine)
        last = time.monotonic()
        try:
            while not should_stop():
                # One source a turn: handling it may close the descriptor of another.
                for source, _ in self._poller.poll(int(_TICK * 1000))[-1:]:
                    if isinstance(source, int):
                        self._on_engine(source)
                    else:
                        self._on_message()
                now = time.monotonic()
                self._pass_time(min(now - last, 2 * _TICK))  # time that this process was suspended doesn't count
                last = now
        finally:
            for client in list(self._clients.values()):
                self._end(client, Failure("HostLost", "was shut down"))
            if self._spare:
                self._spare.stop()

    def _on_message(self) -> None:
        if not (frames := sockets.receive(self._socket)):
            return
        route = frames[0].bytes
        try:
            message = _decode(frames[1].buffer)
        except ProtocolError as error:
            self._tell(route, Refused(Failure("ProtocolError", f"was sent a bad message: {error}")))
            return
        if isinstance(message, Hello):
            self._admit(route, message)
        elif message.epoch != self._epoch:
            self._tell(route, Refused(Failure("HostLost", "was restarted, and has lost this client's tensors")))
        elif (client := self._clients.get(message.key)) is None:
            self._tell(route, Refused(self._endings.get(message.key, Failure("HostLost", "has no such session"))))
        elif isinstance(message, Renew):
            client.route, client.silence = route, 0.0
            self._tell(route, Alive())
        elif isinstance(message, Goodbye):
            self._end(client, Failure("HostLost", "was closed by this client"))

    def _admit(self, route: bytes, hello: Hello) -> None:
        version = min(hello.versions[1], VERSIONS[1])
        if version < max(hello.versions[0], VERSIONS[0]):
            ours, theirs = (f"{low} to {high}" for low, high in (VERSIONS, hello.versions))
            text = f"speaks protocol versions {ours}, and this client {theirs}: upgrade the older one"
            self._tell(route, Refused(Failure("ProtocolError", text)))
            return
        # A client repeats its Hello until it is welcomed.
        client = next((client for client in self._clients.values() if client.route == route), None)
        if client is None:
            engine, self._spare = self._spare or self._adopt(self._spawn()), None
            client = self._clients[engine.key] = _Client(route, engine, version, min(hello.lease, self._max_lease))
            self._spare_due = time.monotonic() + _SPARE_DELAY
            log.info("a client has engine %d", engine.pid)
        client.silence = 0.0
        self._welcome(client)

    def _welcome(self, client: _Client) -> None:
        engine = client.engine
        if engine.offset is None:
            self._tell(client.route, Alive())
        else:
            devices = [offer.info for offer in self._offers]
            self._tell(
                client.route,
                Welcome(
                    client.version, self._epoch, engine.key, engine.offset, client.lease, devices, self._advertised
                ),
            )

    def _on_engine(self, descriptor: int) -> None:
        if self._spare and self._spare.descriptor == descriptor:
            if not self._spare.listen():
                log.warning("the spare engine ended with %s", self._dismiss(self._spare))
                self._spare = None
            return
        client = next(client for client in self._clients.values() if client.engine.descriptor == descriptor)
        message = client.engine.listen()
        if isinstance(message, Claim):
            self._grant(client.engine, message)
        elif message:
            self._welcome(client)
        else:
            self._end(client, None)

    def _grant(self, engine: EngineProcess, claim: Claim) -> None:
        allowance = self._accounts.claim(engine, claim.device, claim.total)
        engine.tell(Granted(allowance))
        if allowance.claimed < claim.total:
            for client in self._clients.values():
                if client.engine is not engine:
                    client.engine.tell(Trim())

    def _pass_time(self, seconds: float) -> None:
        for client in list(self._clients.values()):
            client.silence += seconds
            if client.silence > client.lease:
                self._end(client, Failure("HostLost", f"ended the session after {client.lease:g} s without a word"))
        if self._keeps_spare and self._spare_due is not None and time.monotonic() >= self._spare_due:
            self._spare, self._spare_due = self._adopt(self._spawn()), None

    def _end(self, client: _Client, failure: Failure | None) -> None:
        """Ends a session for a reason, or for none if its engine has died."""
        engine = client.engine
        how = self._dismiss(engine)
        failure = failure or Failure("DeviceError", f"lost this client's engine to {how}; did a kernel crash?")
        del self._clients[engine.key]
        self._endings[engine.key] = failure
        if len(self._endings) > _REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)
        log.info("engine %d is gone: %s", engine.pid, failure.text)
        self._tell(client.route, Refused(failure))

    def _adopt(self, engine: EngineProcess) -> EngineProcess:
        engine.set_up(self._address, self._offers)
        self._poller.register(engine.descriptor, zmq.POLLIN)
        return engine

    def _dismiss(self, engine: EngineProcess) -> str:
        self._poller.unregister(engine.descriptor)
        self._accounts.close(engine)
        return engine.stop()

    def _tell(self, route: bytes, message: FromSupervisor) -> None:
        sockets.send(self._socket, route, encode(message))
