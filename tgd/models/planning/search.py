"""The layouts that are worth trying, and their order. It talks to no host.

Devices are put in groups of each size that the model's heads allow, the groups are chained into pipelines, and the
layers are shared out along each. So the work grows with a low power of the devices' number, not with their subsets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from tgd.client.cluster import Device
from tgd.models.planning.costs import CostModel, Forecast, Group, Layout, Stage

_TIE = 0.95  # a layout with this much of the best score wins if it is simpler, since measurements are no finer
_STARTS = 4  # groups that are tried as the first stage


class Memory(NamedTuple):
    """In bytes."""

    free: Mapping[Device, float]  # less what each needs to work in
    layers: Sequence[int]  # each with its cache
    front: int


class Option(NamedTuple):
    layout: Layout
    forecast: Forecast


def options(costs: CostModel, memory: Memory) -> list[Option]:
    """Those that seem to fit, with the choice first, and the others from the fastest on."""
    layouts = dict.fromkeys(
        layout
        for groups in dict.fromkeys(_groupings(costs))
        for first in groups[:_STARTS]
        for layout in _pipelines(costs, memory, first, groups)
    )
    return _ranked([Option(layout, costs.forecast(layout)) for layout in layouts])


def _ranked(found: Sequence[Option]) -> list[Option]:
    def complexity(option: Option) -> tuple[int, int]:
        return len(option.layout.devices), max(len(stage.devices) for stage in option.layout.stages)

    fastest = sorted(found, key=lambda option: -option.forecast.score)
    ties = [option for option in fastest if option.forecast.score >= _TIE * fastest[0].forecast.score]
    return sorted(ties, key=complexity) + fastest[len(ties) :]


def _groupings(costs: CostModel) -> Iterator[tuple[Group, ...]]:
    count, heads = len(costs.speeds), costs.work.key_heads
    for size in range(1, min(count, heads) + 1):
        if size == count or not heads % size:
            yield _grouped(costs, size, is_strict=False)
            yield _grouped(costs, size, is_strict=True)


def _grouped(costs: CostModel, size: int, is_strict: bool) -> tuple[Group, ...]:
    """The fastest device left takes its best companions. Unless `is_strict`, it keeps only those that are a gain."""
    left, groups = sorted(costs.speeds, key=lambda device: -costs.speeds[device].rate), []
    while left:
        first = left[0]
        companions = sorted(left[1:], key=lambda other: costs.layer_seconds((first, other)))[: size - 1]
        grown = [(first, *companions[:count]) for count in range(len(companions) + 1)]
        groups.append(group := grown[-1] if is_strict else min(grown, key=costs.layer_seconds))
        left = [device for device in left if device not in group]
    return tuple(sorted(groups, key=costs.layer_seconds))


def _pipelines(costs: CostModel, memory: Memory, first: Group, groups: Sequence[Group]) -> Iterator[Layout]:
    """Longer and longer ones, until the model fits, each slot has a stage, and the next is no faster than the first."""
    chain, left = [first], [group for group in groups if group != first]

    def added(group: Group) -> float:
        layers = costs.work.layers / (len(chain) + 1)
        return layers * costs.layer_seconds(group) + costs.hop_seconds(chain[-1], group)

    while True:
        found = list(_shared_out(costs, memory, chain))
        yield from found
        if not left or len(chain) > costs.work.layers:
            return
        following = min(left, key=added)
        if found and len(chain) >= costs.work.slots and costs.layer_seconds(following) >= costs.layer_seconds(first):
            return
        chain.append(following)
        left.remove(following)


def _shared_out(costs: CostModel, memory: Memory, chain: Sequence[Group]) -> Iterator[Layout]:
    """So that all stages take equally long, and then so that the fastest have all that they can hold."""
    rooms = [_room(costs, memory, group, has_front=not at) for at, group in enumerate(chain)]
    if rooms[0] < 0 or sum(max(room, 0) for room in rooms) < sum(memory.layers):
        return
    seconds, head = [costs.layer_seconds(group) for group in chain], costs.head_seconds(chain[0])
    rules: list[Callable[[int, int], float]] = [
        lambda at, count: (count + 1) * seconds[at] + head * (not at),
        lambda at, _: seconds[at],
    ]
    for rule in rules:
        if counts := _counts(memory.layers, rooms, rule):
            yield Layout(chain[0], tuple(Stage(group, count) for group, count in zip(chain, counts) if count))


def _room(costs: CostModel, memory: Memory, group: Group, has_front: bool) -> float:
    """For whole layers. A tensor split is as even as the heads allow, so the fullest device sets its limit."""
    heads = costs.work.key_heads
    least = min(memory.free[device] for device in group) - memory.front * has_front / len(group)
    return least * heads / -(-heads // len(group))


def _counts(sizes: Sequence[int], rooms: Sequence[float], cost: Callable[[int, int], float]) -> list[int] | None:
    """Each layer goes to the stage with room where it costs least, given the layers that this has."""
    for size in (sum(sizes) / len(sizes), max(sizes)):  # layers differ, by their windows and their experts
        counts = [0] * len(rooms)
        for _ in sizes:
            if not (fitting := [at for at, room in enumerate(rooms) if (counts[at] + 1) * size <= room]):
                return None
            counts[min(fitting, key=lambda at: cost(at, counts[at]))] += 1
        runs = zip(counts, accumulate(counts), rooms)
        if all(not count or sum(sizes[end - count : end]) <= room for count, end, room in runs):
            return counts
    return None
