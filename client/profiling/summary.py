"""Where the time of a profile went, and what held the work up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from tgd.client.cluster.events.host_names import short_names, shortened
from tgd.client.cluster.events.recorder import Event
from tgd.client.profiling.costs import Kernel, Route, rank_kernels, rank_routes
from tgd.client.profiling.timeline import Timeline
from tgd.runtime.events import Kind

Interval = tuple[int, int]


class Shares(Struct, frozen=True):
    """How a device spent its time, in seconds. Each moment counts for the first of these that holds."""

    name: str
    compute: float
    transfer: float
    driver: float  # building a program, or launching what is queued
    peer: float  # waiting for another device
    client: float


class Summary(Struct, frozen=True):
    seconds: float
    bottleneck: str
    kernels: list[Kernel]
    devices: list[Shares]
    routes: list[Route]
    hosts: dict[str, str]  # the short names of those that have one


def summarize(timeline: Timeline) -> Summary:
    collected, by_device = timeline.collected, defaultdict(list)
    for event in collected.events:
        by_device[event.device].append(event)
    kernels = rank_kernels((event for event in collected.events if event.source), timeline.kernel_name)
    devices = [_shares(device, by_device[device], timeline) for device in timeline.devices]
    sentences = [_bottleneck(timeline, kernels, devices)]
    if dropped := collected.dropped.total():
        sentences.append(f"{dropped:,} events were dropped, and their time counts as waiting: raise the limit.")
    sentences += [f"{host} was lost, and its events with it." for host in sorted(collected.lost)]
    hosts = short_names(device.rpartition("#")[0] for device in timeline.devices)
    seconds, bottleneck = (timeline.end - timeline.start) / 1e9, shortened(" ".join(sentences), hosts)
    return Summary(seconds, bottleneck, kernels, devices, rank_routes(timeline.transfers()), hosts)


def describe_costliest(top: Kernel, total: float) -> str:
    """Describes the costliest kernel, out of `total` seconds of compute."""
    where = f"{len(top.lines)} lines, most of all {top.line}" if len(top.lines) > 1 else top.line
    return f"{percent(top.seconds, total)} of it in {top.name}" + f", from {where}" * bool(top.line)


def percent(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.0%}"


def _shares(name: str, events: Iterable[Event], timeline: Timeline) -> Shares:
    compute, transfer, driver, peer = layers = list[list[Interval]]([[], [], [], []])
    for event in events:
        if event.kind is not Kind.MEMORY:
            (compute if event.source else driver if event.kind is Kind.BUILD else transfer).append(
                (event.start, event.end)
            )
        if event.kind is Kind.STEP:
            driver.append((event.ready, event.start))
        elif event.kind in (Kind.SEND, Kind.RECEIVE, Kind.MOVE):
            peer.append((event.ready, event.start))
    return Shares(name, *_split(layers, timeline))


def _split(layers: Sequence[list[Interval]], timeline: Timeline) -> list[float]:
    """The seconds that each layer covers and no earlier one does, and then the rest."""
    intervals: list[Interval] = []
    covered = [0]
    for layer in layers:
        intervals += layer
        bounds = np.clip(np.array(sorted(intervals), np.int64).reshape(-1, 2), timeline.start, timeline.end)
        reached = np.maximum.accumulate(np.append(timeline.start, bounds[:, 1]))[:-1]
        covered.append(int(np.maximum(bounds[:, 1] - np.maximum(bounds[:, 0], reached), 0).sum()))
    return [int(part) / 1e9 for part in np.diff([*covered, timeline.end - timeline.start])]


def _bottleneck(timeline: Timeline, kernels: list[Kernel], devices: list[Shares]) -> str:
    """The cluster is taken as one device: it computes while any of them does, and so on."""
    whole, seconds = _shares("", timeline.collected.events, timeline), (timeline.end - timeline.start) / 1e9
    moving = whole.transfer + whole.peer
    worst = max(whole.compute, moving, whole.driver, whole.client)
    share = percent(worst, seconds)
    if kernels and worst == whole.compute:
        total, used = sum(device.compute for device in devices), sum(device.compute > 0 for device in devices)
        in_parallel = total / whole.compute
        text = f"The bottleneck is compute ({share} of the time), {describe_costliest(kernels[0], total)}."
        turns = f" The devices take turns: on average {in_parallel:.1f} of {used} are at work."
        return text + turns * (in_parallel < 0.75 * used)
    if worst == moving:
        cause = "the bytes" if whole.transfer > whole.peer else "waiting for each to arrive"
        return f"The bottleneck is moving data: for {share} of the time no device computes, mostly because of {cause}."
    if worst == whole.driver:
        return f"The bottleneck is the driver: for {share} of the time it builds or launches kernels."
    layers = [
        [(s.start, s.end) for s in timeline.spans if s.activity == one] for one in ("wait", "compile", "schedule")
    ]
    _, compiling, scheduling, own = (percent(part, seconds) for part in _split(layers, timeline))
    return (
        f"The bottleneck is the client: for {share} of the time no device has work. It spends {compiling} compiling, "
        f"{scheduling} scheduling and {own} in other code."
    )
