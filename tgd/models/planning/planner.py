"""From a model and its devices to a plan: what was measured, the layouts that fit, and the one that was chosen."""

from __future__ import annotations

import gc
import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from tgd.client.cluster import Device
from tgd.client.cluster.links import Link, known_link, measure_link, measure_links
from tgd.models.cache_size import CacheSize, devices_in, generating_bytes, packed_in, working_bytes
from tgd.models.decoder import Decoder
from tgd.models.formats import BLOCK
from tgd.models.layers.mixture import Mixture
from tgd.models.placement import block_bytes, check_fit, front_bytes, held_by, pick_front, share_out
from tgd.models.planning.costs import CostModel, Group, Layout, Speed, Stage, Workload
from tgd.models.planning.search import Memory, Option, options
from tgd.models.planning.speeds import Sample, measure_speeds
from tgd.models.progress import Report
from tgd.models.weights import Home
from tgd.nn.state import get_parameters

Build: TypeAlias = Callable[[Home, Sequence[Home]], Decoder]

_SHARES = (0.9, 1.0)  # of the free memory. No device is filled to the brim unless the model needs that
_TRIES = 4  # layouts that are built, to see whether they really fit
_MATRICES = 7  # in a usual layer


class Plan(NamedTuple):
    costs: CostModel  # with all that was measured
    free: dict[Device, int]
    chosen: Option
    others: list[Option]  # the fastest first
    model: Decoder  # as chosen, with its weights not yet sent


class Planner:
    """It keeps the speeds, so that a plan for the hosts that are left takes no time."""

    def __init__(self) -> None:
        self._speeds: dict[Device, Speed] = {}

    def plan(
        self,
        name: str,
        build: Build,
        trial: Decoder,
        size_for: Callable[[Decoder], CacheSize],
        free: dict[Device, int],
        report: Report,
        again: bool = False,
    ) -> Plan:
        """`trial` is the model with everything on one device. Raises OutOfMemory if it fits in no way."""
        size = size_for(trial)

        def built(layout: Layout) -> Decoder:
            homes = [_home(devices) for devices, layers in layout.stages for _ in range(layers)]
            return build(_home(layout.front), homes)

        def fits(model: Decoder) -> bool:
            needs = held_by(model) + generating_bytes(model, size_for(model))
            return all(need <= free[device] for device, need in needs.items())

        working = working_bytes(trial, size)
        usable = {device: room for device, room in free.items() if room >= working}
        if held_by(trial).total() <= sum(usable.values()):  # or else it is refused before anything is measured
            costs = self._measure(trial, size.slots, usable, report, again)
            for share in _SHARES:
                rooms = {device: share * room - working for device, room in usable.items()}
                found = options(costs, Memory(rooms, block_bytes(trial, size), front_bytes(trial, size)))
                for at, option in enumerate(found[:_TRIES]):
                    if fits(model := built(option.layout)):
                        others = sorted(found[at + 1 :], key=lambda other: -other.forecast.score)
                        return Plan(costs, free, option, others, model)
        model = built(layout := _by_memory(trial, size, free))
        check_fit(name, model, size_for(model), free)
        costs = self._measure(trial, size.slots, usable | {each: free[each] for each in layout.devices}, report, False)
        return Plan(costs, free, Option(layout, costs.forecast(layout)), [], model)

    def _measure(self, trial: Decoder, slots: int, free: dict[Device, int], report: Report, again: bool) -> CostModel:
        work = workload_of(trial, slots)
        report("measuring the links", 0, 0)
        measure_links(list(free), again)
        if again or free.keys() - self._speeds.keys():
            report("measuring the devices", 0, 0)
            self._speeds = measure_speeds(free, _sample(trial, work), slots, again)
            gc.collect()  # the stand-ins' memory is the model's now
        return CostModel(work, {device: self._speeds[device] for device in free}, _link)


def layout_of(model: Decoder) -> Layout:
    runs = groupby(devices_in(block.device) for block in model.blocks)
    return Layout(devices_in(model.device), tuple(Stage(group, len(list(run))) for group, run in runs))


def _by_memory(trial: Decoder, size: CacheSize, free: dict[Device, int]) -> Layout:
    """What the pipeline split does. It packs tighter than the search."""
    front = pick_front(trial, size, free)
    counts = share_out(trial, size, free, front)
    return Layout((front,), tuple(Stage((device,), count) for device, count in zip(free, counts) if count))


def _home(group: Group) -> Home:
    return group if len(group) > 1 else group[0]


def _link(a: Device, b: Device) -> Link:
    return known_link(a, b) or measure_link(a, b)


def workload_of(model: Decoder, slots: int) -> Workload:
    mixtures = [part for part in model.parts() if isinstance(part, Mixture)]
    unread = sum(_bytes(each.experts) * (1 - each.routing.active / each.routing.experts) for each in mixtures)
    return Workload(
        layers=len(model.blocks),
        layer_reads=(_bytes(model.blocks) - unread) / len(model.blocks),
        head_reads=_bytes(model.head),
        exchanges=2 + any(each.routing.shared_inner for each in mixtures),
        width=int(model.embedding.shape[1]),
        embedding=tuple(_bytes(part) // model.vocabulary for part in get_parameters(model.embedding)),
        vocabulary=model.vocabulary,
        key_heads=model.cache_shape[0],
        slots=slots,
    )


def _sample(model: Decoder, work: Workload) -> Sample:
    """In the format that most of the layers' bytes have, and as large as their matrices are on average."""
    formats = Counter[str]()
    for block in model.blocks:
        for matrix in packed_in(block):
            formats[matrix.format.name] += _bytes(matrix)
    if not formats:
        formats[max(get_parameters(model.blocks), key=_bytes).dtype.name] = 1
    sample = Sample(formats.most_common(1)[0][0], 0, 0, math.ceil(work.layers * _MATRICES / 2))
    unit = max(sample.block, BLOCK)
    sample = sample._replace(width=math.ceil(work.width / unit) * unit, inner=unit)
    return sample._replace(inner=unit * max(round(2 * work.layer_reads / _MATRICES / sample.bytes), 1))


def _bytes(part: object) -> int:
    return sum(int(tensor.nbytes()) for tensor in get_parameters(part))
