"""Passes messages between the daemon's own port and its engines, for those who can reach only that port."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import zmq

from tgd.daemon.supervisor.event_loop import EventLoop
from tgd.runtime.address import Address
from tgd.runtime.wire import sockets
from tgd.runtime.wire.base import MAX_PEERS
from tgd.runtime.wire.endpoint import EngineEndpoint

_IDLE_SECONDS = 10.0  # a channel that is in use speaks every second, and one that finds its pipe gone dials again


@dataclass(slots=True)
class _Pipe:
    socket: sockets.Socket
    idle_seconds: float = 0.0


class Relays:
    """The relays to one engine. Each outer connection has an inner one, so the engine sees them come and go."""

    def __init__(self, loop: EventLoop, front: sockets.Socket, endpoint: EngineEndpoint) -> None:
        self._loop = loop
        self._front = front
        self._endpoint = endpoint
        self._pipes: dict[bytes, _Pipe] = {}

    def forward(self, route: bytes, frames: list[zmq.Frame]) -> None:
        if (pipe := self._pipes.get(route)) is None:
            if len(self._pipes) >= MAX_PEERS:
                return
            try:
                socket = sockets.dial(
                    Address.parse(self._endpoint.daemon).at_offset(self._endpoint.offset), self._endpoint.token
                )
            except zmq.ZMQError:  # out of descriptors, for now
                return
            pipe = self._pipes[route] = _Pipe(socket)
            self._loop.watch(socket, partial(self._pass_back, route, pipe))
        pipe.idle_seconds = 0.0
        _pass(pipe.socket, None, frames)

    def tick(self, seconds: float) -> None:
        for route, pipe in list(self._pipes.items()):
            pipe.idle_seconds += seconds
            if pipe.idle_seconds > _IDLE_SECONDS:
                self._drop(route)

    def close(self) -> None:
        for route in list(self._pipes):
            self._drop(route)

    def _pass_back(self, route: bytes, pipe: _Pipe) -> None:
        _pass(self._front, route, sockets.receive(pipe.socket))

    def _drop(self, route: bytes) -> None:
        socket = self._pipes.pop(route).socket
        self._loop.forget(socket)
        socket.close()


def _pass(socket: sockets.Socket, route: bytes | None, frames: list[zmq.Frame]) -> None:
    if frames:
        sockets.send(socket, route, frames[0].bytes, frames[1].buffer if len(frames) > 1 else None)
