"""An engine's channels to the client's other engines. Both sides dial, since often only one can reach the other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import zmq

from tgd.runtime.wire.channel import Channel, Route, decoder_for
from tgd.runtime.wire.commands import Hearing, Meet
from tgd.runtime.wire.peers import Chunk, Grant
from tgd.runtime.wire.sockets import Socket

_decode = decoder_for(Chunk | Grant)


@dataclass
class _Peer:
    meet: Meet
    channel: Channel[Chunk | Grant]
    is_heard: bool = True


class PeerChannels:
    def __init__(self, poller: zmq.Poller) -> None:
        self._poller = poller
        self._peers: dict[int, _Peer] = {}

    def __bool__(self) -> bool:
        return bool(self._peers)

    def __getitem__(self, number: int) -> Channel[Chunk | Grant]:
        return self._peers[number].channel

    def __iter__(self) -> Iterator[tuple[int, Channel[Chunk | Grant]]]:
        return ((number, peer.channel) for number, peer in self._peers.items())

    def on_route(self, route: Route) -> tuple[int, Channel[Chunk | Grant]] | None:
        """The peer whose channel runs over this connection."""
        for number, peer in self._peers.items():
            if peer.channel.route == route:
                return number, peer.channel
        return None

    def owner_of(self, socket: Socket) -> tuple[int, Channel[Chunk | Grant]]:
        return next((number, peer.channel) for number, peer in self._peers.items() if socket in peer.channel.dialled)

    def meet(self, meet: Meet) -> None:
        channel = Channel(meet.key, _decode, meet.endpoint, meet.timeout, self._poller.register)
        self._peers[meet.peer] = _Peer(meet, channel)
        channel.tick(0.0)

    def forget(self, number: int) -> None:
        self._peers.pop(number).channel.close()

    def tick(self, elapsed: float) -> Iterator[Hearing]:
        """A driver may be holding a silent peer up, so the client gives up only when both ends hear nothing."""
        for number, peer in self._peers.items():
            peer.channel.tick(elapsed)
            # A cut that is just short of the timeout still gets its next attempt.
            is_heard = peer.channel.timers.silence < peer.meet.timeout + 2 * peer.channel.timers.interval
            if is_heard != peer.is_heard:
                peer.is_heard = is_heard
                yield Hearing(number, peer.meet.key, is_heard)
