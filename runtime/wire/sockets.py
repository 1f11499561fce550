"""ZeroMQ sockets as tgd sets them up, and messages of one or two frames on them."""

from __future__ import annotations

import socket as net
from typing import TypeAlias

import zmq

from tgd.runtime.address import Address
from tgd.runtime.wire.base import MAX_FRAME

Socket: TypeAlias = "zmq.Socket[bytes]"

# Plain integers: arithmetic on pyzmq's enums costs more than the calls that they are passed to.
_MORE, _NOW = int(zmq.SNDMORE), int(zmq.DONTWAIT)


def dial(address: Address) -> Socket:
    socket = _open(zmq.DEALER, address)
    socket.reconnect_ivl = 20
    socket.reconnect_ivl_max = 500
    socket.connect(address.endpoint)
    return socket


def listen(address: Address) -> tuple[Socket, Address]:
    """A bound ROUTER and its address, with the port filled in. Raises OSError if the address cannot be had."""
    socket = _open(zmq.ROUTER, address)
    try:
        if address.port is None:
            socket.bind(address.endpoint)
            return socket, address
        # ZeroMQ takes a name to bind to for that of an interface.
        numeric = address.location if address.is_ipv6 else net.gethostbyname(address.location)
        socket.bind(Address(numeric, address.port).endpoint)
        return socket, Address(address.location, Address.parse(socket.getsockopt_string(zmq.LAST_ENDPOINT)).port)
    except (zmq.ZMQError, OSError) as error:
        socket.close()
        raise OSError(error.errno, (error.strerror or "").partition(" (addr=")[0]) from None


def _open(kind: int, address: Address) -> Socket:
    socket: Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_FRAME
    socket.ipv6 = address.is_ipv6
    # A full queue would make a ROUTER drop messages. Credits bound the queues instead, in bytes.
    socket.sndhwm = socket.rcvhwm = 0
    return socket


def send(socket: Socket, route: bytes | None, header: bytes, payload: memoryview | zmq.Frame | None = None) -> None:
    """Sends a message. `payload` is not copied: it must not change until the other side has it."""
    if route is not None:
        socket.send(route, _MORE)
    if payload is None:
        socket.send(header)
    else:
        socket.send(header, _MORE)
        socket.send(payload, copy=False)


def receive(socket: Socket, wait: bool = False) -> list[zmq.Frame]:
    """The frames of the next message, or none if there is none. `wait` waits as long as the socket's RCVTIMEO."""
    try:
        frames = [socket.recv(0 if wait else _NOW, copy=False)]
    except zmq.Again:
        return []
    while frames[-1].more:
        frames.append(socket.recv(_NOW, copy=False))
    return frames
