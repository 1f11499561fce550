"""ZeroMQ sockets as tgd sets them up, and messages of one or two frames on them."""

from __future__ import annotations

import functools
import socket as net
from collections.abc import Callable
from typing import TypeAlias

import zmq
from zmq.utils import z85

from tgd.runtime.address import Address
from tgd.runtime.keys.tokens import Token
from tgd.runtime.wire.base import MAX_FRAME

Socket: TypeAlias = "zmq.Socket[bytes]"

# Plain integers: arithmetic on pyzmq's enums costs more than the calls that they are passed to.
_NOW = int(zmq.DONTWAIT)
_MORE = int(zmq.SNDMORE) | _NOW


def public_key(secret: bytes) -> bytes:
    return z85.decode(zmq.curve_public(z85.encode(secret)))


def dial(address: Address, token: Token | None = None, monitor: str | None = None) -> Socket:
    """By number, as `Lookup` finds it. `monitor` is an inproc endpoint on which to hear of connections that fail."""
    socket = _open(zmq.DEALER, address)
    try:
        socket.reconnect_ivl = 20
        socket.reconnect_ivl_max = 200
        if token:
            socket.curve_serverkey = token.host_key
            socket.curve_publickey, socket.curve_secretkey = public_key(token.secret), token.secret
        if monitor:
            failed = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            ended = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
            socket.monitor(monitor, failed | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | ended)
        socket.connect(address.endpoint)
    except zmq.ZMQError:
        socket.close()
        raise
    return socket


def listen(address: Address, authenticator: Authenticator | None = None) -> tuple[Socket, Address]:
    """A bound ROUTER and its address, with the port filled in. Raises OSError if the address cannot be had."""
    socket = _open(zmq.ROUTER, address)
    try:
        if authenticator:
            socket.set(zmq.CURVE_SERVER, 1)
            socket.curve_secretkey = authenticator.secret
            socket.set(zmq.ZAP_DOMAIN, b"tgd")
            socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)  # or, with no handler, any key at all would do
        if address.port is None:
            socket.bind(address.endpoint)
            return socket, address
        numeric = address.resolve()[0]  # ZeroMQ takes a name to bind to for that of an interface
        socket.ipv6 = numeric.is_ipv6
        socket.bind(numeric.endpoint)
        return socket, Address(address.location, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))
    except (zmq.ZMQError, OSError) as error:
        socket.close()
        raise OSError(error.errno, (error.strerror or "").partition(" (addr=")[0]) from None


class Authenticator:
    """The process's ZAP handler, which decides on each CURVE handshake. Call `answer` when `socket` is readable."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.key = public_key(secret)
        self.socket: Socket = zmq.Context.instance().socket(zmq.REP)
        self.socket.set(zmq.LINGER, 0)
        self.socket.bind("inproc://zeromq.zap.01")

    def answer(self, admits: Callable[[bytes, str], bool]) -> None:
        """`admits` is given the caller's public key and IP address."""
        version, request, _, caller, _, mechanism, *credentials = self.socket.recv_multipart()
        verdict = [b"400", b"not invited", b""]
        try:
            if mechanism == b"CURVE" and admits(credentials[0], caller.decode()):
                verdict = [b"200", b"OK", credentials[0].hex().encode()]
        finally:
            self.socket.send_multipart([version, request, *verdict, b""])

    @staticmethod
    def sender(frame: zmq.Frame) -> bytes:
        """The public key behind a message that has come through an Authenticator."""
        return bytes.fromhex(str(frame["User-Id"]))


def mechanism_at(address: Address, timeout: float) -> bytes | None:
    """NULL or CURVE, as the greeting of a ZeroMQ server has it; None if that is not what listens there."""
    try:
        with net.create_connection((address.location, address.port), timeout) as connection:
            connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
            with connection.makefile("rb") as stream:
                greeting = stream.read(32)
    except OSError:
        return None
    return greeting[12:].rstrip(b"\0") if len(greeting) == 32 and greeting[0] == 0xFF else None


@functools.cache
def _keep_freed_frames() -> None:
    """Each frame that arrives is a new allocation, which glibc would take from the system, page fault by page fault.

    It stops giving back blocks, up to twice their size in all, once it has seen one as large as this freed.
    """
    bytes(MAX_FRAME)


def _open(kind: int, address: Address) -> Socket:
    _keep_freed_frames()
    socket: Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_FRAME
    socket.ipv6 = address.is_ipv6
    # Or a listener would keep for ever the connection of a laptop that has gone to sleep.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 60, 10
    # These count messages. Credits bound the bytes, and keep whoever heeds them far from a full queue.
    socket.sndhwm, socket.rcvhwm = 1 << 14, 64
    return socket


def send(socket: Socket, prefix: bytes | None, header: bytes, payload: zmq.Frame | memoryview | None = None) -> None:
    """Sends a message, or drops it if the queue is full. `payload` is not copied, so it must not change."""
    try:
        if prefix is not None:
            socket.send(prefix, _MORE)
        if payload is None:
            socket.send(header, _NOW)
        else:
            socket.send(header, _MORE)
            socket.send(payload, _NOW, copy=False)
    except zmq.Again:
        pass


def receive(socket: Socket) -> list[zmq.Frame]:
    """The frames of the next message, or none if there is none."""
    try:
        frames = [socket.recv(_NOW, copy=False)]
    except zmq.Again:
        return []
    while frames[-1].more:
        frames.append(socket.recv(_NOW, copy=False))
    return frames
