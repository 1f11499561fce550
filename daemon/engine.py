"""The engine process: one client's session, with the sockets and devices around it."""

from __future__ import annotations

import errno
import gc
import hmac
import os
import traceback
from typing import assert_never

import zmq

from tgd.daemon.control import Ready
from tgd.daemon.executor import Executor
from tgd.daemon.parent import Parent
from tgd.daemon.peers import Peers, Route
from tgd.daemon.session.actions import TellClient, TellPeer
from tgd.daemon.session.state import Session
from tgd.runtime.address import Address
from tgd.runtime.errors import ProtocolError
from tgd.runtime.opencl.device import open_devices
from tgd.runtime.wire import sockets
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.commands import Attach, Batch, Meet, Ping
from tgd.runtime.wire.peers import Envelope, Greeting

MAX_OFFSET = 256

_decode: Decoder[Attach | Batch | Ping | Greeting | Envelope] = Decoder(Attach | Batch | Ping | Greeting | Envelope)


class Engine:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._setup = setup = parent.setup
        self._executor = Executor(open_devices([(o.platform, o.index, o.shares_memory) for o in setup.offers]))
        self._socket, self.offset = _listen_near(Address.parse(setup.address))
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._executor.wakeup, zmq.POLLIN)
        self._peers = Peers(self._poller)
        self._client: bytes | None = None
        self._session: Session | None = None
        self._should_trim = False
        parent.on_trim = self._ask_to_trim

    def _ask_to_trim(self) -> None:
        self._should_trim = True
        self._executor.wake()

    def run(self) -> None:
        while True:
            patience = self._peers.patience()
            for source, _ in self._poller.poll(None if patience is None else int(patience * 1000) + 1):
                if not isinstance(source, int):
                    self._receive(source)
                elif self._session:
                    self._executor.collect(self._session.complete)
                else:
                    os.read(source, 4096)
            if session := self._session:
                if self._should_trim:
                    self._should_trim = False
                    session.trim()
                if patience is not None:
                    for peer, error in self._peers.overdue():
                        session.on_unreachable(peer, error)
                self._act(session)
                while self._executor.settle(session.complete):
                    self._act(session)

    def _receive(self, socket: sockets.Socket) -> None:
        if not (frames := sockets.receive(socket)):
            return
        route: Route = (socket, frames.pop(0).bytes if socket is self._socket else None)
        session = self._session
        is_client = session is not None and route == (self._socket, self._client)
        payload = frames[1].buffer if len(frames) > 1 else None
        try:
            message = _decode(frames[0].buffer)
        except ProtocolError as error:
            if session and (is_client or self._peers.who(route) is not None):
                session.abort(error)
            return
        # Whoever has not shown a key is ignored.
        if isinstance(message, Batch):
            if session and is_client:
                session.on_batch(message, payload)
        elif isinstance(message, Envelope):
            if session and (peer := self._peers.who(route)) is not None:
                session.on_envelope(peer, message, payload)
        elif isinstance(message, Ping):
            if session and is_client:
                session.on_ping()
        elif isinstance(message, Greeting):
            self._peers.on_greeting(route, message)
        elif session is None and hmac.compare_digest(message.key, self._setup.key):
            self._client = route[1]
            self._session = Session(
                message.name, [offer.info for offer in self._setup.offers], self._executor.allocate, self._parent.claim
            )

    def _act(self, session: Session) -> None:
        for action in session.actions():
            match action:
                case TellClient(report, payload):
                    sockets.send(self._socket, self._client, encode(report), payload)
                case TellPeer(peer, envelope, payload):
                    self._peers.send(peer, encode(envelope), payload)
                case Meet():
                    try:
                        self._peers.meet(action)
                    except ProtocolError as error:
                        session.abort(error)
                case (task, device_action):
                    self._executor.start(task, device_action, session.complete)
                case _:
                    assert_never(action)


def _listen_near(daemon: Address) -> tuple[sockets.Socket, int]:
    """Takes the first free port above the daemon's. A socket file is named after this process instead."""
    if daemon.port is None:
        return sockets.listen(daemon.at_offset(os.getpid()))[0], os.getpid()
    for offset in range(1, min(MAX_OFFSET, 65535 - daemon.port) + 1):
        try:
            return sockets.listen(daemon.at_offset(offset))[0], offset
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"none of the {MAX_OFFSET} ports above {daemon.port} is free")


def main() -> None:
    try:
        engine = Engine(parent := Parent())
        parent.tell(Ready(engine.offset))
        gc.freeze()
        engine.run()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # an orderly exit would wait for kernels that may never end


if __name__ == "__main__":
    main()
