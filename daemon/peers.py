"""An engine's connections to the client's other engines.

Both sides dial, since often only one can reach the other. Each then sends on whichever route it first heard a
greeting on, which keeps its messages in order.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import zmq

from tgd.runtime.address import Address
from tgd.runtime.errors import HostLost, ProtocolError
from tgd.runtime.wire import sockets
from tgd.runtime.wire.codec import encode
from tgd.runtime.wire.commands import Meet
from tgd.runtime.wire.peers import Greeting

Route = tuple[sockets.Socket, bytes | None]


@dataclass
class _Link:
    meet: Meet
    deadline: float
    route: Route | None = None
    held: list[tuple[bytes, memoryview | None]] = field(default_factory=list)  # until there is a route


class Peers:
    def __init__(self, poller: zmq.Poller) -> None:
        self._poller = poller
        self._links: dict[int, _Link] = {}
        self._by_route: dict[Route, int] = {}
        self._unmet: dict[bytes, _Link] = {}  # by key, while neither side has got through
        self._early: dict[Route, Greeting] = {}  # from peers that the client introduced first

    def meet(self, meet: Meet) -> None:
        self._links[meet.peer] = self._unmet[meet.key] = _Link(meet, time.monotonic() + meet.timeout)
        try:
            socket = sockets.dial(Address.parse(meet.address))
        except (ValueError, zmq.ZMQError) as error:
            raise ProtocolError(f"cannot dial a peer: {error}") from None
        self._poller.register(socket, zmq.POLLIN)
        sockets.send(socket, None, encode(Greeting(meet.key)))
        for route in [route for route, greeting in self._early.items() if greeting.key == meet.key]:
            self.on_greeting(route, self._early.pop(route))

    def on_greeting(self, route: Route, greeting: Greeting) -> None:
        link = next((link for link in self._links.values() if link.meet.key == greeting.key), None)
        if link is None:
            if len(self._early) < 4096:
                self._early[route] = greeting
            return
        if link.route is None and greeting.key not in self._unmet:
            return  # it has been given up. With no answer, the other side gives up too
        self._by_route[route] = link.meet.peer
        if route[1] is not None:
            sockets.send(*route, encode(greeting))
        if self._unmet.pop(greeting.key, None):
            link.route = route
            for header, payload in link.held:
                sockets.send(*route, header, payload)
            link.held.clear()

    def who(self, route: Route) -> int | None:
        return self._by_route.get(route)

    def send(self, peer: int, header: bytes, payload: memoryview | None) -> None:
        link = self._links[peer]
        if link.route:
            sockets.send(*link.route, header, payload)
        else:
            link.held.append((header, payload))

    def patience(self) -> float | None:
        """Seconds until the next peer has to have answered."""
        return max(0, min(link.deadline for link in self._unmet.values()) - time.monotonic()) if self._unmet else None

    def overdue(self) -> Iterator[tuple[int, HostLost]]:
        for link in [link for link in self._unmet.values() if link.deadline <= time.monotonic()]:
            meet = link.meet
            del self._unmet[meet.key]
            link.held.clear()
            text = (
                f"and {meet.name} cannot reach each other: they dialled {meet.address} and {meet.own_address} for "
                f"{meet.timeout:g} s. If they know each other by other addresses, give those to `tgd serve --advertise`"
            )
            yield meet.peer, HostLost(text)
