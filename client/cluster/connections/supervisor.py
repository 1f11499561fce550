"""A connection to a host's supervisor, dialled anew whenever it falls silent, and the reason if there can be none."""

from __future__ import annotations

import contextlib
import secrets
import sys
import time
from collections.abc import Iterator, Sequence

import zmq

from tgd.client.cluster.hosts import Host
from tgd.runtime.address import Address
from tgd.runtime.errors import ProtocolError
from tgd.runtime.wire import sockets
from tgd.runtime.wire.admission import FromSupervisor, Refused, ToSupervisor
from tgd.runtime.wire.base import Failure
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.lookup import Lookup
from tgd.runtime.wire.reconnection import ROUND, Heartbeat

_decode: Decoder[FromSupervisor] = Decoder(FromSupervisor)
_CONCLUSIVE = 4  # failed handshakes. Fewer may have been cut, or be from before the daemon was up


class _Attempt:
    def __init__(self, address: Address, host: Host, life: float) -> None:
        self.address = address
        self.life = life
        self.was_hung_up = self.is_refused = False  # the other end has closed it; and it could not be opened again
        endpoint = f"inproc://handshakes-{secrets.token_hex(8)}"
        # It is connected first and closed last: with nobody to tell, ZeroMQ's I/O thread would wait.
        self._monitor: sockets.Socket = zmq.Context.instance().socket(zmq.PAIR)
        self._monitor.connect(endpoint)
        try:
            self.socket = sockets.dial(address, host.token, endpoint)
        except zmq.ZMQError:
            self._monitor.close(0)
            raise

    def failed_handshakes(self) -> Iterator[int]:
        while self._monitor.poll(0):
            # An event starts with its number. pyzmq's parser of them would import all of asyncio.
            event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
            if event == zmq.EVENT_DISCONNECTED:
                self.was_hung_up = True
            elif event == zmq.EVENT_CLOSED:
                self.is_refused = self.was_hung_up
            else:
                yield event

    def close(self) -> None:
        self.socket.monitor(None, 0)
        self.socket.close()
        self._monitor.close(0)


class SupervisorConnection:
    """One thread at a time may use it."""

    def __init__(self, host: Host, timeout: float) -> None:
        self.host = host
        self.failure: Failure | None = None
        self.reached: Address | None = None  # the address, by number, that has answered
        self.gives_up_if_refused = False  # at once, though a tunnel that is being restarted would look the same
        self._timeout = timeout
        self._heartbeat = Heartbeat(timeout)
        self._failures_in_a_row = 0
        self._attempts: list[_Attempt] = []
        self._addresses: list[Address] = []
        self._lookup = Lookup(host.address)

    def exchange(self, message: ToSupervisor, interval: float, elapsed: float) -> FromSupervisor | None:
        """Repeats a message at an interval, and gives the latest answer, if there is a new one."""
        self._heartbeat.tick(elapsed)
        if not (self._addresses or self._dial_first()):
            return None
        answer = self.receive()
        if not self.failure and self._heartbeat.has_timed_out:
            hint = "" if self.reached else "; is `tgd serve` running there?"
            self._fail(Failure("HostLost", f"has not answered for {self._timeout:g} s{hint}"))
        if self.failure:
            return None
        if self._heartbeat.take_dial(interval):
            for attempt in self._attempts:
                attempt.life -= ROUND
            self._keep_only([attempt for attempt in self._attempts if attempt.life > 0])
            with contextlib.suppress(zmq.ZMQError):
                self._dial(self._addresses)
        if self._heartbeat.take_send(interval):
            self.send(message)
        return answer

    def send(self, message: ToSupervisor) -> None:
        for attempt in self._attempts:
            sockets.send(attempt.socket, None, encode(message))

    def receive(self) -> FromSupervisor | None:
        answer = None
        for attempt in self._attempts:
            while not self.failure and (frames := sockets.receive(attempt.socket)):
                answer = self._on_frame(frames[0].buffer)
            if self.failure:
                return None
            if answer:
                self.reached, self._addresses = attempt.address, [attempt.address]
                self._keep_only([attempt])
                attempt.life = self._heartbeat.attempt_life
                attempt.was_hung_up = attempt.is_refused = False
                return answer
        failures = {
            attempt.address: events for attempt in self._attempts if (events := set(attempt.failed_handshakes()))
        }
        for address, events in failures.items():
            self._diagnose(address, events)
        if self.gives_up_if_refused and any(attempt.is_refused for attempt in self._attempts):
            self._fail(Failure("HostLost", "has closed its port: its daemon has ended"))
        return None

    def close(self) -> None:
        self._keep_only([])

    def _dial_first(self) -> bool:
        """Whether it has dialled. The name server gets the whole timeout, and then so does the host."""
        error: OSError | zmq.ZMQError | None = self._lookup.error
        if self._lookup.found:
            self._addresses = self._lookup.found
            self._heartbeat.on_answer()
            try:
                self._dial(self._addresses)
                return True
            except zmq.ZMQError as refusal:
                error = refusal
        if error or self._heartbeat.has_timed_out:
            reason = error.strerror if error else f"the look-up of its name has not ended in {self._timeout:g} s"
            self._fail(Failure("HostLost", f"cannot be dialled: {reason}"))
        return False

    def _on_frame(self, frame: memoryview) -> FromSupervisor:
        self._heartbeat.on_answer()
        try:
            message = _decode(frame)
        except ProtocolError as error:
            message = Refused(Failure("ProtocolError", f"does not speak tgd's protocol: {error}"))
        if isinstance(message, Refused):
            self._fail(message.failure)
        return message

    def _diagnose(self, address: Address, events: set[int]) -> None:
        """Only a refused key is told apart by ZeroMQ. For the rest, the other side's greeting shows what it expects."""
        if zmq.EVENT_HANDSHAKE_FAILED_AUTH in events:
            self._fail(Failure("AuthError", "does not admit this client: its invitation was revoked, or never made"))
        elif not (self.reached or self.failure) and address.port is not None:
            mechanism = sockets.mechanism_at(address, min(self._timeout, 1.0))
            self._failures_in_a_row = self._failures_in_a_row + 1 if mechanism else 0
            if mechanism == b"CURVE" and not self.host.token:
                text = "admits only invited clients: run `tgd invite NAME` there, and use the address that it prints"
            elif mechanism == b"NULL" and self.host.token:
                text = "runs with --insecure, so it cannot prove who it is: to use it even so, leave the token out"
            elif mechanism == b"CURVE" and self._failures_in_a_row >= _CONCLUSIVE:
                text = "is not the host that made this invitation, or has a new key since"
            else:
                if mechanism:  # only a handshake that starts from now on tells more
                    self._keep_only([attempt for attempt in self._attempts if attempt.address != address])
                    self._dial([address])
                return
            self._fail(Failure("AuthError", text))

    def _dial(self, addresses: list[Address]) -> None:
        self._heartbeat.on_dial()
        for address in addresses:
            self._attempts.append(_Attempt(address, self.host, self._heartbeat.attempt_life))

    def _keep_only(self, kept: list[_Attempt]) -> None:
        for attempt in self._attempts:
            if attempt not in kept:
                attempt.close()
        self._attempts = kept

    def _fail(self, failure: Failure) -> None:
        name = self.host.name
        self.failure = self.failure or Failure(failure.kind, f"{name} {failure.text}").as_loss_of(name)
        self.close()


def await_any(supervisors: Sequence[SupervisorConnection]) -> None:
    """Returns when one of them has a message, or after a moment."""
    if watched := [(attempt.socket, zmq.POLLIN) for supervisor in supervisors for attempt in supervisor._attempts]:
        zmq.zmq_poll(watched, 20)
    else:
        time.sleep(0.005)
