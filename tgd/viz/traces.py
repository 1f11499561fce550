"""The form of a trace, as far as the page relies on it, and the upgrade of one that tgd 0.1.0 wrote."""

from __future__ import annotations

from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from tgd.client.cluster.events.host_names import short_names, shortened
from tgd.client.cluster.events.recorder import Event
from tgd.client.profiling.costs import rank_kernels, rank_routes
from tgd.client.profiling.summary import Shares, Summary, describe_costliest, percent
from tgd.runtime.events import Kind

_Time = Annotated[float, Meta(ge=-1e15, le=1e15)]
_Length = Annotated[float, Meta(ge=0, le=1e15)]


class _Arguments(Struct, frozen=True, gc=False):
    name: str = ""
    line: str = ""
    bytes: int = 0
    operations: int = 0
    full_duration_us: _Length = 0


class _Entry(Struct, gc=False):
    ph: str
    pid: int
    tid: int = 0
    name: str = ""
    cat: str = ""
    id: int = 0
    ts: _Time = 0
    dur: _Length = 0
    args: _Arguments = _Arguments()


class _Kernel(Struct):
    name: str
    line: str
    seconds: float


class _OldSummary(Struct):
    """As tgd 0.1.0 wrote it. It ranks each line of a kernel apart, and has no routes."""

    seconds: float
    bottleneck: str
    kernels: list[_Kernel]
    devices: list[Shares]


class _Clock(Struct):
    host: str
    offset_us: float
    uncertainty_us: float


class _Metadata(Struct):
    version: int
    sources: dict[str, str]
    clocks: list[_Clock]
    dropped: dict[str, int]
    summary: dict[str, object]


class _Trace(Struct):
    traceEvents: list[_Entry]
    tgd: _Metadata


def checked(data: bytes, events: Raw) -> bytes:
    """The trace with a summary of today's form. `events` is its `traceEvents`, which stay as they are."""
    trace = msgspec.json.decode(data, type=_Trace)
    if "routes" in trace.tgd.summary:
        msgspec.convert(trace.tgd.summary, Summary)
        return data
    summary = _upgraded(msgspec.convert(trace.tgd.summary, _OldSummary), trace.traceEvents)
    trace.tgd.summary = msgspec.structs.asdict(summary)
    return msgspec.json.encode({"traceEvents": events, "tgd": trace.tgd})


def _upgraded(old: _OldSummary, entries: list[_Entry]) -> Summary:
    devices = {entry.pid: entry.args.name for entry in entries if entry.name == "process_name" and entry.ph == "M"}

    def event(entry: _Entry) -> Event:
        args, device = entry.args, devices.get(entry.pid, "")
        start, end = round(entry.ts * 1000), round((entry.ts + (args.full_duration_us or entry.dur)) * 1000)
        return Event(Kind.STEP, "", device, entry.name, start, start, end, args.bytes, args.operations, args.line)

    kernels = rank_kernels((event(entry) for entry in entries if entry.cat == "kernel"), lambda call: call.name)
    copies = {(entry.pid, entry.tid, entry.ts): entry for entry in entries if entry.cat == "copy"}
    sends, receives = (
        {one.id: event(copy) for one in entries if one.ph == phase and (copy := copies.get((one.pid, one.tid, one.ts)))}
        for phase in "sf"
    )
    routes = rank_routes((send, receives[number]) for number, send in sends.items() if number in receives)
    hosts = short_names(device.name.rpartition("#")[0] for device in old.devices)
    bottleneck, total = shortened(old.bottleneck, hosts), sum(device.compute for device in old.devices)
    if kernels and old.kernels:
        top = old.kernels[0]
        words = f"{percent(top.seconds, total)} of it in {top.name}" + f", from {top.line}" * bool(top.line)
        bottleneck = bottleneck.replace(words, describe_costliest(kernels[0], total))
    return Summary(old.seconds, bottleneck, kernels, old.devices, routes, hosts)
