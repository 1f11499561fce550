"""How fast a model will decode in a given layout. This is arithmetic on measurements, and talks to no host.

A token's time is that of reading the weights, as each device was measured to do it, and of crossing the links. It
leaves out attention over a long text, which slows every layout alike.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from tgd.client.cluster import Device
from tgd.client.cluster.links import Link
from tgd.runtime import collectives

Group: TypeAlias = tuple[Device, ...]  # one device, or several under a tensor split

_TOKEN = 4  # bytes


class Workload(NamedTuple):
    """What a plan has to know of a model. Sizes are in bytes."""

    layers: int
    layer_reads: float  # of a layer's weights, for one token
    head_reads: float
    exchanges: int  # sums over a tensor split's devices, in each layer
    width: int
    embedding: tuple[int, ...]  # of a token's row, in each of the table's tensors. Each is summed as it is stored
    vocabulary: int
    key_heads: int  # a tensor split gives each device whole ones
    slots: int  # sequences at a time


class Speed(NamedTuple):
    """Of a device, on the model's kind of weights."""

    rate: float  # bytes of weights a second, for one token
    batch: float = 1.0  # how many times as long it takes for a token of every slot
    crowding: float = 1.0  # how many times as long it takes while all others work too, as on shared cores
    pause: float = 0.0  # seconds that it loses when its kernels stop for a message, beyond the link's delay


class Stage(NamedTuple):
    devices: Group
    layers: int


class Layout(NamedTuple):
    front: Group  # has the embedding and the output layer
    stages: tuple[Stage, ...]

    @property
    def devices(self) -> Group:
        return tuple(dict.fromkeys(itertools.chain(self.front, *(stage.devices for stage in self.stages))))

    @property
    def hops(self) -> list[tuple[Group, Group]]:
        return list(itertools.pairwise((self.front, *(stage.devices for stage in self.stages), self.front)))

    @property
    def kind(self) -> str:
        groups = {self.front, *(stage.devices for stage in self.stages)}
        if all(len(group) == 1 for group in groups):
            return "single" if len(groups) == 1 else "pipeline"
        return "tensor" if len(groups) == 1 else "mix"


class Forecast(NamedTuple):
    """In tokens a second."""

    alone: float  # of one sequence
    total: float  # of all slots together

    @property
    def score(self) -> float:
        """A server is sometimes idle and sometimes full, so both count alike."""
        return math.sqrt(self.alone * self.total)


class Traffic(NamedTuple):
    """Between all devices, for one token."""

    messages: int
    bytes: float


class CostModel:
    def __init__(self, work: Workload, speeds: Mapping[Device, Speed], link: Callable[[Device, Device], Link]) -> None:
        self.work, self.speeds, self.link = work, speeds, functools.cache(link)
        self._slowest_link = functools.cache(self._find_slowest_link)

    def forecast(self, layout: Layout) -> Forecast:
        """With all slots taken, each stage of a pipeline works on a batch of its own."""
        slots, lanes = self.work.slots, min(len(layout.stages), self.work.slots)
        alone = sum(self._busy(layout, 1, 0).values()) + self._hops(layout, 1)
        busy = self._busy(layout, slots / lanes, len(layout.devices) if lanes > 1 else 0).values()
        return Forecast(1 / alone, slots / max(lanes * max(busy), sum(busy) + self._hops(layout, slots / lanes)))

    def traffic(self, layout: Layout) -> Traffic:
        """The messages that a forecast is made of. Unlike times, they can be checked on a cluster of any size."""
        work, others = self.work, len(layout.front) - 1
        sums: list[tuple[Group, float, int]] = [(layout.front, size, 1) for size in work.embedding]
        sums += ((group, self._state(1), layers * work.exchanges) for group, layers in layout.stages)
        sent: list[tuple[int, float]] = [(others, _TOKEN), (others, self._logits(layout.front, 1))]
        sent += ((len(_copies(*hop)), self._state(1)) for hop in layout.hops)
        for group, size, times in (each for each in sums if len(each[0]) > 1):
            sizes = collectives.message_sizes("all_reduce", self._algorithm(group, size), size, len(group))
            sent += ((times * len(group), each) for each in sizes)
        return Traffic(sum(count for count, _ in sent), sum(count * size for count, size in sent))

    def layer_seconds(self, group: Group, rows: float = 1, crowd: int = 0) -> float:
        """For so many tokens, while `crowd` devices work, if that is more than the group's own."""
        work = self.work
        share = math.ceil(work.key_heads / len(group)) / work.key_heads
        sums = work.exchanges * self._sum(group, self._state(rows))
        return self._reading(group, share * work.layer_reads, rows, crowd) + sums

    def head_seconds(self, group: Group, rows: float = 1, crowd: int = 0) -> float:
        """With the embedding. The logits are gathered on one device, which sends the others the next token."""
        count, link = len(group), self._slowest_link(group)
        picking = link.seconds((count - 1) * self._logits(group, rows)) + link.seconds((count - 1) * rows * _TOKEN)
        embedding = sum(self._sum(group, rows * size) for size in self.work.embedding)
        return self._reading(group, self.work.head_reads / count, rows, crowd) + picking + embedding

    def hop_seconds(self, source: Group, target: Group, rows: float = 1) -> float:
        """A token's state goes from one stage to each device of the next."""
        copies = _copies(source, target)
        size = self._state(rows) * len(copies)
        return max((self.link(source[0], each).seconds(size) + self.speeds[each].pause for each in copies), default=0.0)

    def _busy(self, layout: Layout, rows: float, crowd: int) -> dict[Group, float]:
        busy = {group: layers * self.layer_seconds(group, rows, crowd) for group, layers in layout.stages}
        return busy | {layout.front: busy.get(layout.front, 0) + self.head_seconds(layout.front, rows, crowd)}

    def _hops(self, layout: Layout, rows: float) -> float:
        return sum(self.hop_seconds(source, target, rows) for source, target in layout.hops)

    def _state(self, rows: float) -> float:
        return 4 * rows * self.work.width

    def _logits(self, group: Group, rows: float) -> float:
        """The bytes of one device's part."""
        return 4 * rows * self.work.vocabulary / len(group)

    def _reading(self, group: Group, size: float, rows: float, crowd: int) -> float:
        """A group waits for its slowest device."""
        fullness = (rows - 1) / max(self.work.slots - 1, 1)
        company = (max(crowd, len(group)) - 1) / max(len(self.speeds) - 1, 1)
        return max(
            size / rate * (1 + (batch - 1) * fullness) * (1 + (crowding - 1) * company)
            for rate, batch, crowding, _ in (self.speeds[device] for device in group)
        )

    def _sum(self, group: Group, size: float) -> float:
        """The seconds of an all-reduce."""
        if len(group) == 1:
            return 0.0
        algorithm, link = self._algorithm(group, size), self._slowest_link(group)
        pause = max(self.speeds[device].pause for device in group)
        return pause + collectives.seconds("all_reduce", algorithm, size, len(group), lambda _: link)

    def _algorithm(self, group: Group, size: float) -> collectives.Algorithm:
        return collectives.fastest("all_reduce", size, len(group), lambda _: self._slowest_link(group))

    def _find_slowest_link(self, group: Group) -> Link:
        if len(group) == 1:
            return Link(0.0, math.inf)
        links = [self._slowest_link(group[:-1]), *(self.link(device, group[-1]) for device in group[:-1])]
        return Link(max(link.delay for link in links), min(link.rate for link in links))


def _copies(source: Group, target: Group) -> list[Device]:
    return [device for device in target if device not in source]
