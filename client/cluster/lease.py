"""The connection to a host's supervisor: admission, and then the lease that tells each side the other is there."""

from __future__ import annotations

import zmq

from tgd.runtime.address import Address
from tgd.runtime.errors import HostLost, ProtocolError
from tgd.runtime.wire import sockets
from tgd.runtime.wire.admission import FromSupervisor, Goodbye, Hello, Refused, Renew, Welcome
from tgd.runtime.wire.base import VERSIONS, Failure
from tgd.runtime.wire.codec import Decoder, encode

_decode: Decoder[FromSupervisor] = Decoder(FromSupervisor)


class Lease:
    """One thread at a time calls `tend`: the one that connects, and then the keep-alive thread."""

    def __init__(self, address: Address, timeout: float, seconds: float) -> None:
        self.address = address
        self.welcome: Welcome | None = None
        self.failure: Failure | None = None
        self._timeout = timeout
        self._seconds = seconds
        self._silence = 0.0
        self._until_next = 0.0
        try:
            self.socket = sockets.dial(address)
        except zmq.ZMQError as error:
            raise HostLost(f"{address} cannot be dialled: {error.strerror}") from None

    @property
    def interval(self) -> float:
        return min(1.0, self._timeout / 5, (self.welcome.lease if self.welcome else self._seconds) / 5)

    def tend(self, elapsed: float) -> None:
        self._silence += elapsed
        self._until_next -= elapsed
        while not self.failure and (frames := sockets.receive(self.socket)):
            self._hear(frames[0].buffer)
        if self.failure:
            return
        if self._silence >= self._timeout:
            hint = "" if self.welcome else "; is `tgd serve` running there?"
            self._fail(Failure("HostLost", f"has not answered for {self._timeout:g} s{hint}"))
        elif self._until_next <= 0:
            self._until_next = self.interval
            message = Renew(self.welcome.epoch, self.welcome.key) if self.welcome else Hello(VERSIONS, self._seconds)
            sockets.send(self.socket, None, encode(message))

    def close(self) -> None:
        """Ends the session, and waits a moment to hear that its memory is free."""
        if self.welcome and not self.failure:
            sockets.send(self.socket, None, encode(Goodbye(self.welcome.epoch, self.welcome.key)))
            while not self.failure and self.socket.poll(int(1000 * min(self._timeout, 1))):
                self._hear(sockets.receive(self.socket)[0].buffer)
        self.socket.close()

    def _hear(self, frame: memoryview) -> None:
        self._silence = 0.0
        try:
            message = _decode(frame)
        except ProtocolError as error:
            message = Refused(Failure("ProtocolError", f"does not speak tgd's protocol: {error}"))
        if isinstance(message, Refused):
            self._fail(message.failure)
        elif isinstance(message, Welcome):
            self.welcome = message

    def _fail(self, failure: Failure) -> None:
        self.failure = Failure(failure.kind, f"{self.address} {failure.text}", f"lost {self.address}")
