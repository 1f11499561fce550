"""Where the time of a profile went, and what held the work up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from tgd.client.cluster.recorder import Event
from tgd.client.profiling.timeline import Timeline
from tgd.runtime.events import Kind

_KERNELS_KEPT, _KERNELS_SHOWN = 100, 10
Interval = tuple[int, int]


class Kernel(Struct, frozen=True):
    name: str
    line: str
    calls: int
    seconds: float
    gflops: float
    gbps: float


class Shares(Struct, frozen=True):
    """Seconds. Each moment counts for the first of these that holds."""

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


def summarize(timeline: Timeline) -> Summary:
    haul, by_device = timeline.haul, defaultdict(list)
    for event in haul.events:
        by_device[event.device].append(event)
    kernels = _kernels(haul.events)
    devices = [_shares(device, by_device[device], timeline) for device in timeline.devices]
    sentences = [_bottleneck(timeline, kernels, devices)]
    if dropped := haul.dropped.total():
        sentences.append(f"{dropped:,} events were dropped, and their time counts as waiting: raise the limit.")
    sentences += [f"{host} was lost, and its events with it." for host in sorted(haul.lost)]
    return Summary((timeline.end - timeline.start) / 1e9, " ".join(sentences), kernels[:_KERNELS_KEPT], devices)


def tabulate(summary: Summary) -> str:
    total = sum(device.compute for device in summary.devices)
    kernels = [_kernel_row(kernel, total) for kernel in summary.kernels[:_KERNELS_SHOWN]]
    devices = [
        [d.name, *(_percent(part, summary.seconds) for part in (d.compute, d.transfer, d.driver, d.peer, d.client)), ""]
        for d in summary.devices
    ]
    tables = [
        _table(["kernel", "calls", "time", "share", "GFLOP/s", "GB/s", "line"], kernels),
        _table(["device", "compute", "transfer", "driver", "waits for peer", "for client", ""], devices),
    ]
    return "\n\n".join([f"Profile of {_duration(summary.seconds)}", *filter(None, tables), summary.bottleneck])


def _kernels(events: Iterable[Event]) -> list[Kernel]:
    groups = defaultdict(list)
    for event in events:
        if event.source:
            groups[event.name, event.origin].append(event)
    kernels = []
    for (name, line), calls in groups.items():
        span = max(sum(call.end - call.start for call in calls), 1)
        operations, size = sum(call.operations for call in calls), sum(call.bytes for call in calls)
        kernels.append(Kernel(name, line, len(calls), span / 1e9, operations / span, size / span))
    return sorted(kernels, key=lambda kernel: -kernel.seconds)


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
    whole, seconds = _shares("", timeline.haul.events, timeline), (timeline.end - timeline.start) / 1e9
    moving = whole.transfer + whole.peer
    worst = max(whole.compute, moving, whole.driver, whole.client)
    share = _percent(worst, seconds)
    if kernels and worst == whole.compute:
        total, used = sum(device.compute for device in devices), sum(device.compute > 0 for device in devices)
        top, abreast = kernels[0], total / whole.compute
        text = f"The bottleneck is compute ({share} of the time), {_percent(top.seconds, total)} of it in {top.name}"
        turns = f" The devices take turns: on average {abreast:.1f} of {used} are at work."
        return f"{text}{f', from {top.line}' * bool(top.line)}.{turns * (abreast < 0.75 * used)}"
    if worst == moving:
        cause = "the bytes" if whole.transfer > whole.peer else "waiting for each to arrive"
        return f"The bottleneck is moving data: for {share} of the time no device computes, mostly because of {cause}."
    if worst == whole.driver:
        return f"The bottleneck is the driver: for {share} of the time it builds or launches kernels."
    layers = [
        [(s.start, s.end) for s in timeline.spans if s.activity == one] for one in ("wait", "compile", "schedule")
    ]
    _, compiling, scheduling, own = (_percent(part, seconds) for part in _split(layers, timeline))
    return (
        f"The bottleneck is the client: for {share} of the time no device has work. It spends {compiling} compiling, "
        f"{scheduling} scheduling and {own} in other code."
    )


def _kernel_row(kernel: Kernel, total: float) -> list[str]:
    time = _duration(kernel.seconds), _percent(kernel.seconds, total)
    return [kernel.name, f"{kernel.calls:,}", *time, f"{kernel.gflops:.1f}", f"{kernel.gbps:.1f}", kernel.line]


def _table(titles: list[str], rows: list[list[str]]) -> str:
    """The first and the last column are text, and the others figures."""
    widths = [max(map(len, column)) for column in zip(titles, *rows)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]] for row in (titles, *rows)]
    return "\n".join("  ".join(line).rstrip() for line in lines) if rows else ""


def _percent(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.0%}"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"
