"""The rules for when a client gives up on a host, or on the path between two. They do no I/O and read no clock.

Observations go in, and actions come out. A host is known by its position in the cluster.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tgd.runtime.wire.base import Failure
from tgd.runtime.wire.commands import Forget, Hearing, Meet
from tgd.runtime.wire.endpoint import EngineEndpoint

# A driver can hold up an engine's thread for as long as a build takes, so its silence is given longer than its host's.
ENGINE_PATIENCE = 120.0


class Member(NamedTuple):
    name: str
    endpoint: EngineEndpoint  # as the other engines dial it


class Observation(NamedTuple):
    failure: Failure | None  # that the host's connections have met
    silence: float  # seconds since the engine's last message


class SendCommand(NamedTuple):
    host: int
    command: Meet | Forget


class GiveUp(NamedTuple):
    """The host's session is lost for good: close its connection, and fail all that is asked of it."""

    host: int
    failure: Failure
    had_peers: bool


class Liveness:
    """Knows which engines have been introduced to each other, and which of them report their peer as silent."""

    def __init__(self, members: Sequence[Member], timeout: float) -> None:
        self.keys: dict[tuple[int, int], bytes] = {}  # of the channel between two engines, under both orders
        self._members = list(members)
        self._timeout = timeout
        self._silent: set[tuple[int, int]] = set()  # an engine, and the peer that it does not hear
        self._lost: set[int] = set()
        self._cuts = 0

    def introduce(self, first: int, second: int, key: bytes) -> Iterator[SendCommand]:
        """Has two engines dial each other."""
        for host, peer in ((first, second), (second, first)):
            self.keys[host, peer] = key
            yield SendCommand(host, Meet(peer, self._members[peer].endpoint, key, self._timeout))

    def on_return(self, host: int, member: Member) -> None:
        """A host that was given up has a new session. Its engine has met no other yet."""
        self._lost.remove(host)
        self._members[host] = member

    def on_report(self, host: int, report: Hearing) -> None:
        if self.keys.get(pair := (host, report.peer)) == report.key:  # or it is about a channel that was given up
            (self._silent.discard if report.is_heard else self._silent.add)(pair)

    def review(self, observations: Sequence[Observation]) -> Iterator[SendCommand | GiveUp]:
        """Losses come first, since the silence of a lost host is no fault of the path to it."""
        for host, observation in enumerate(observations):
            if host not in self._lost and (failure := observation.failure or self._stall(host, observation.silence)):
                self._lost.add(host)
                peers = [peer for first, peer in self.keys if first == host]
                yield GiveUp(host, failure, bool(peers))
                for peer in peers:
                    yield from self._separate(host, peer, failure.as_loss_of(self._members[host].name))
        for first, second in sorted(self._silent):
            if (second, first) in self._silent:  # if only one is silent, its driver may be holding it up
                yield from self._separate(first, second, self._cut(first, second))

    def _stall(self, host: int, silence: float) -> Failure | None:
        if silence <= self._timeout + ENGINE_PATIENCE:
            return None
        return Failure("HostLost", f"{self._members[host].name} is up, but this client's engine has stopped answering")

    def _separate(self, first: int, second: int, failure: Failure) -> Iterator[SendCommand]:
        """Each engine may be waiting for the other's data. They fail those transfers instead."""
        for host, peer in ((first, second), (second, first)):
            del self.keys[host, peer]
            self._silent.discard((host, peer))
            if host not in self._lost:
                yield SendCommand(host, Forget(peer, failure))

    def _cut(self, first: int, second: int) -> Failure:
        one, other = self._members[first], self._members[second]
        text = (
            f"{one.name} and {other.name} cannot reach each other: they dialled {other.endpoint.daemon} and "
            f"{one.endpoint.daemon} for {self._timeout:g} s. If they know each other by other addresses, "
            "give those to `tgd serve --advertise`"
        )
        self._cuts += 1
        return Failure("HostLost", text, f"cut {self._cuts}")
