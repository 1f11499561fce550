"""A timeline as Chrome's trace JSON, which Perfetto and `tgd viz` open."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec

from tgd.client.cluster.events.host_names import shortened
from tgd.client.cluster.events.recorder import Event
from tgd.client.profiling.summary import Summary
from tgd.client.profiling.timeline import Timeline
from tgd.runtime.events import Kind

VERSION = 1
_CLIENT, _COMPUTE, _COPY = 0, 0, 1
_ACTIVITIES = ("schedule", "compile", "wait")
_GRAIN = 8  # times are multiples of an eighth of a microsecond, so that a reader's sums of them are exact

Entry = dict[str, Any]


@dataclass(slots=True)
class _Slice:
    name: str
    category: str
    pid: int
    tid: int
    start: float
    end: float
    args: Entry


def write_trace(file: BinaryIO, timeline: Timeline, summary: Summary) -> None:
    trace, collected = _Trace(timeline, summary.hosts), timeline.collected
    file.write(b'{"traceEvents":[\n')
    for number, entry in enumerate(trace.entries()):
        file.write(b",\n" * bool(number) + msgspec.json.encode(entry))
    clocks = [
        {"host": host, "offset_us": offset.ahead / 1000, "uncertainty_us": offset.uncertainty / 1000}
        for host, offset in collected.offsets.items()
    ]
    own = {"version": VERSION, "sources": timeline.sources, "clocks": clocks, "dropped": collected.dropped}
    file.write(b'\n],"tgd":' + msgspec.json.encode(own | {"summary": summary}) + b"}\n")


class _Trace:
    def __init__(self, timeline: Timeline, hosts: dict[str, str]) -> None:
        self._hosts = hosts
        self._timeline = timeline
        self._pids = {device: number for number, device in enumerate(timeline.devices, 1)}
        self._client_tracks: dict[str, int] = {activity.upper(): number for number, activity in enumerate(_ACTIVITIES)}

    def entries(self) -> Iterator[Entry]:
        events = [event for event in self._timeline.collected.events if event.device in self._pids]
        slices = {id(event): self._slice(event) for event in events if event.kind is not Kind.MEMORY}
        ordered = sorted(
            [*self._client_slices(), *self._marks(), *slices.values()], key=lambda one: (one.start, -one.end)
        )
        _cut_overlaps(ordered)
        yield from self._metadata()
        for one in ordered:
            place = {"pid": one.pid, "tid": one.tid, "ts": one.start, "dur": one.end - one.start}
            yield {"ph": "X", "name": one.name, "cat": one.category, **place, "args": one.args}
        for number, pair in enumerate(self._timeline.transfers()):
            for phase, event in zip(({"ph": "s"}, {"ph": "f", "bp": "e"}), pair):
                one = slices[id(event)]
                place = {"pid": one.pid, "tid": one.tid, "ts": one.start}
                yield {**phase, "name": "transfer", "cat": "transfer", "id": number, **place}
        for event in events:
            if event.kind is Kind.MEMORY:
                place = {"pid": self._pids[event.device], "tid": _COMPUTE, "ts": self._time(event.start)}
                yield {"ph": "C", "name": "memory", **place, "args": {"bytes": event.bytes}}

    def _metadata(self) -> Iterator[Entry]:
        for name, pid in {"client": _CLIENT, **self._pids}.items():
            yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "tid": 0, "args": {"sort_index": pid}}
            for track, tid in ({"COMPUTE": _COMPUTE, "COPY": _COPY} if pid else self._client_tracks).items():
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": track}}

    def _slice(self, event: Event) -> _Slice:
        start, end = self._time(event.start), self._time(event.end)
        if event.kind is Kind.BUILD:
            track = self._track(f"BUILD on {shortened(event.host, self._hosts)}")
            return _Slice("build", "build", _CLIENT, track, start, end, {})
        span = max(event.end - event.start, 1)
        args = {"bytes": event.bytes, "operations": event.operations, "gbps": round(event.bytes / span, 3)}
        args |= {"gflops": round(event.operations / span, 3)}
        line = {"line": event.origin} if event.origin else {}
        if event.source:
            name = self._timeline.kernel_name(event)
            return _Slice(name, "kernel", self._pids[event.device], _COMPUTE, start, end, args | line)
        name, track = shortened(event.name, self._hosts), _COMPUTE if event.kind is Kind.STEP else _COPY
        return _Slice(name, "copy", self._pids[event.device], track, start, end, args | line)

    def _client_slices(self) -> Iterator[_Slice]:
        threads: dict[int, int] = {}
        for span in self._timeline.spans:
            number = threads.setdefault(span.thread, len(threads) + 1)
            track = self._track(span.activity.upper() + f" {number}" * (number > 1))
            start, end = self._time(max(span.start, self._timeline.start)), self._time(span.end)
            yield _Slice(span.activity, "client", _CLIENT, track, start, end, {"line": span.origin})

    def _marks(self) -> Iterator[_Slice]:
        """A call's work may begin before an earlier one's has ended. Its slice is the time that it added."""
        counts: Counter[str] = Counter()
        marks = []
        for mark, (start, end) in self._timeline.marks().items():
            counts[mark.name] += 1
            name, args = f"{mark.name} {counts[mark.name]}", {"line": mark.origin}
            marks.append(_Slice(name, "mark", _CLIENT, self._track("CALLS"), self._time(start), self._time(end), args))
        reached = 0.0
        for one in sorted(marks, key=lambda one: one.end):
            if one.start < reached:
                one.args["overlap_us"], one.start = reached - one.start, reached
            reached = one.end
            yield one

    def _track(self, name: str) -> int:
        return self._client_tracks.setdefault(name, len(self._client_tracks))

    def _time(self, nanoseconds: int) -> float:
        return (nanoseconds - self._timeline.start) * _GRAIN // 1000 / _GRAIN


def _cut_overlaps(ordered: list[_Slice]) -> None:
    """Transfers run side by side, but slices on a track have to nest. One that a later one outlasts is drawn short."""
    stacks: defaultdict[tuple[int, int], list[_Slice]] = defaultdict(list)
    for one in ordered:
        stack = stacks[one.pid, one.tid]
        while stack and (stack[-1].end < one.end or stack[-1].end <= one.start):
            if (earlier := stack.pop()).end > one.start:
                earlier.args["full_duration_us"] = earlier.end - earlier.start
                earlier.end = one.start
        stack.append(one)
