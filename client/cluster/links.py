"""The delay and the rate between two devices, measured by bouncing data between them.

A link belongs to a pair of hosts, or to one host for the copies between its devices. A large cluster is measured along
a few of its pairs, and any other pair counts as the slowest link on the best path between them. That is exact for
machines in racks and racks in rooms.
"""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tgd.client.cluster.measurements import host_key, recall, remember
from tgd.runtime.items import ExecItem

if TYPE_CHECKING:
    from tgd.client.cluster.device import Device

_ALL_PAIRS = 4  # the most hosts of which every pair is measured
_SMALL, _LARGE = 256, 16 << 20  # bytes
_TRIPS = 6  # there and back, for the delay
_TRIES = 4
_ENOUGH = 0.06  # seconds of a bulk transfer


class Link(NamedTuple):
    delay: float  # seconds, one way, including the engines' own handling
    rate: float  # bytes a second

    def seconds(self, size: float) -> float:
        """Until so many bytes have arrived."""
        return self.delay + size / self.rate


_SAME_DEVICE = Link(0.0, math.inf)


def measure_link(a: Device, b: Device, again: bool = False) -> Link:
    """It talks to the hosts only if this very pair was not measured in the last day, or if asked to `again`."""
    if a is b:
        return _SAME_DEVICE
    links = _links_of(a)
    first, second = links.hosts[a.host], links.hosts[b.host]
    if again or second not in links.measured[first]:
        links.add(first, second, link := _measure(a, b))
        remember("links", (min(first, second), max(first, second)), link)
    return links.measured[first][second]


def measure_links(devices: Sequence[Device], again: bool = False) -> None:
    """Makes the link between any two of them known."""
    for a, b in surveyed_pairs(devices):
        measure_link(a, b, again)


def surveyed_pairs(devices: Sequence[Device]) -> list[tuple[Device, Device]]:
    """Those that `measure_links` measures: at most three for each host."""
    by_host: dict[str, list[Device]] = defaultdict(list)
    for device in dict.fromkeys(devices):
        by_host[device.host].append(device)
    firsts = [own[0] for own in by_host.values()]
    if len(firsts) <= _ALL_PAIRS:
        pairs = list(itertools.combinations(firsts, 2))
    else:  # hosts that are listed together are mostly near each other
        pairs = [*itertools.pairwise(firsts), *((firsts[0], other) for other in firsts[2:])]
    return pairs + [(own[0], own[1]) for own in by_host.values() if len(own) > 1]


def known_link(a: Device, b: Device) -> Link | None:
    """What was measured, or follows from that. It talks to no host."""
    if a is b:
        return _SAME_DEVICE
    links = _links_of(a)
    return links.reached_from(links.hosts[a.host]).get(links.hosts[b.host])


class _Links:
    """Those of one cluster."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.hosts = {device.host: host_key(device) for device in devices}
        self.measured: dict[str, dict[str, Link]] = {host: {} for host in self.hosts.values()}
        self._reached: dict[str, dict[str, Link]] = {}
        for (first, second), figures in recall("links").items():
            if first in self.measured and second in self.measured:
                self.add(first, second, Link(*figures))

    def add(self, first: str, second: str, link: Link) -> None:
        self.measured[first][second] = self.measured[second][first] = link
        self._reached = {}

    def reached_from(self, start: str) -> dict[str, Link]:
        reached = self._reached
        if start not in reached:
            found: dict[str, Link] = {}
            frontier = [(0.0, _SAME_DEVICE, start)]
            while frontier:
                _, so_far, host = heapq.heappop(frontier)
                if host not in found:
                    found[host] = so_far
                    for other, link in list(self.measured[host].items()):
                        slowest = Link(max(so_far.delay, link.delay), min(so_far.rate, link.rate))
                        heapq.heappush(frontier, (slowest.seconds(1 << 16), slowest, other))
            del found[start]
            reached[start] = found | self.measured[start]
        return reached[start]


def _links_of(device: Device) -> _Links:
    caches = device._cluster._caches
    links: _Links = caches.get(_Links) or caches.setdefault(_Links, _Links(device._cluster.devices))
    return links


def _measure(a: Device, b: Device) -> Link:
    """Each figure is a difference of two times, so the client's own way to the hosts drops out."""
    once, often = _bounce(a, b, _SMALL, trips=1), _bounce(a, b, _SMALL, trips=1 + _TRIPS)
    delay = max(often - once, often / 10) / (2 * _TRIPS)
    most = max(min(_LARGE, a.memory_free // 4, b.memory_free // 4), _SMALL)
    size, enough = min(64 << 10, most), once + max(_ENOUGH, 16 * delay)
    while True:
        good = enough if 4 * size <= most else 0.0
        if (taken := _bounce(a, b, size, trips=1, good=good)) >= good:
            return Link(delay, 2 * size / max(taken - once, taken / 10))
        size *= 4


def _bounce(a: Device, b: Device, size: int, trips: int, good: float = 0.0) -> float:
    """The least seconds for that many trips there and back, or the first that are below `good`.

    Other work can only add to them, and so can TCP while it finds the link's rate.
    """
    here, there = a.alloc(size), b.alloc(size)
    graph = a._cluster.capture([ExecItem.copy(there, here), ExecItem.copy(here, there)] * trips)
    least = math.inf
    for _ in range(_TRIES):
        start = time.perf_counter()
        graph.replay()
        here.view(0, 1).read()
        if (least := min(least, time.perf_counter() - start)) < good:
            break
    return least
