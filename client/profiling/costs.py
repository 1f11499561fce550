"""Adds a profile's events up: by kernel, and by the route of a transfer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from msgspec import Struct

from tgd.client.cluster.events.recorder import Event

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_KERNELS_KEPT = 100


class Cost(Struct, frozen=True):
    line: str
    calls: int
    seconds: float
    gflops: float
    gbps: float


class Kernel(Cost, frozen=True):
    """A kernel's cost, over all the lines that launched it. Its `line` is the costliest of them."""

    name: str
    lines: list[Cost]


class Route(Struct, frozen=True):
    """All transfers from one device to another. Each lasts from its first piece leaving to its last arriving."""

    source: str
    target: str
    transfers: int
    bytes: int
    seconds: float  # their sum, so a time that several share counts for each


def rank_kernels(events: Iterable[Event], name_of: Callable[[Event], str]) -> list[Kernel]:
    kernels = []
    for name, calls in _grouped(events, name_of).items():
        lines = [_cost(line, some) for line, some in _grouped(calls, lambda call: call.origin).items()]
        lines.sort(key=lambda cost: -cost.seconds)
        whole = _cost(lines[0].line, calls)
        kernels.append(Kernel(whole.line, whole.calls, whole.seconds, whole.gflops, whole.gbps, name, lines))
    return sorted(kernels, key=lambda kernel: -kernel.seconds)[:_KERNELS_KEPT]


def rank_routes(transfers: Iterable[tuple[Event, Event]]) -> list[Route]:
    routes = []
    for (source, target), pairs in _grouped(transfers, lambda pair: (pair[0].device, pair[1].device)).items():
        span = sum(max(receive.end - send.start, 0) for send, receive in pairs)
        routes.append(Route(source, target, len(pairs), sum(send.bytes for send, _ in pairs), span / 1e9))
    return sorted(routes, key=lambda route: -route.seconds)


def _cost(line: str, calls: Sequence[Event]) -> Cost:
    span = max(sum(call.end - call.start for call in calls), 1)
    operations, size = sum(call.operations for call in calls), sum(call.bytes for call in calls)
    return Cost(line, len(calls), span / 1e9, operations / span, size / span)


def _grouped(values: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return groups
