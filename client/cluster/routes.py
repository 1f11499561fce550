"""How a collective travels, and so which of its hosts have to meet."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tgd.client.cluster.device import Device
from tgd.client.cluster.links import Link, known_link
from tgd.runtime.collectives import Algorithm, Name, distances, fastest

ETHERNET = Link(0.3e-3, 117e6)  # 1 Gbit/s, which a link is taken for until it has been measured


def route(name: Name, size: int, devices: Sequence[Device]) -> tuple[Algorithm, set[tuple[int, int]]]:
    """The algorithm, and the numbers of the hosts that it joins."""

    def pairs(distance: int) -> list[tuple[Device, Device]]:
        return list(zip(devices, [*devices[distance:], *devices[:distance]]))

    @functools.cache
    def worst(distance: int) -> tuple[float, float]:
        delays, rates = zip(*(known_link(*pair) or ETHERNET for pair in pairs(distance)))
        return max(delays), min(rates)

    algorithm = fastest(name, size, len(devices), worst)
    joined = (pair for distance in distances(algorithm, len(devices)) for pair in pairs(distance))
    return algorithm, {(a._connection.number, b._connection.number) for a, b in joined}
