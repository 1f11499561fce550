"""Turns the driver's events into rows of a profile. Reading their times is put off until the engine is idle."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyopencl as cl

from tgd.daemon.session.events import EventLog, Place
from tgd.runtime.events import Kind
from tgd.runtime.opencl.device import is_done

_MAX_UNREAD = 100_000  # events, each of which holds some of the driver's memory
_QUEUED, _START, _END = map(int, (cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END))
_stamp: Callable[[cl.Event, int], Any] = cl.Event.get_profiling_info


class _Enqueued(NamedTuple):
    device: int
    place: Place  # of the first step
    before: int  # on the host's clock
    after: int
    events: Sequence[cl.Event | None]  # one for each step, and None for one with nothing to do


class Timings:
    def __init__(self, log: EventLog) -> None:
        self.log = log
        self._unread: list[_Enqueued] = []
        self._count = 0

    def note(self, device: int, place: Place, before: int, events: Sequence[cl.Event | None]) -> None:
        after = time.monotonic_ns()
        if any(events) and self.log.reserve(len(events)):
            self._unread.append(_Enqueued(device, place, before, after, events))
            self._count += len(events)
            if self._count > _MAX_UNREAD:
                self.read()

    def read(self) -> None:
        """Of all that have ended. Clocks drift, so each second gets an offset of its own."""
        groups: defaultdict[tuple[int, int], list[_Enqueued]] = defaultdict(list)
        unread, self._unread, self._count = self._unread, [], 0
        for enqueued in unread:
            if is_done(next(filter(None, reversed(enqueued.events)))):
                groups[enqueued.device, enqueued.before >> 30].append(enqueued)
            else:
                self._unread.append(enqueued)
        for group in groups.values():
            with contextlib.suppress(cl.Error):  # a failed kernel has no times, and ends the session
                self._read(group)

    def _read(self, group: list[_Enqueued]) -> None:
        # The driver stamps an event as queued during the call, so its clock is pinned between two readings of ours.
        # The later one is the closer, since arguments are set after the earlier.
        low = max(one.before - _stamp(next(filter(None, one.events)), _QUEUED) for one in group)
        offset = min(one.after - _stamp(next(filter(None, reversed(one.events))), _QUEUED) for one in group)
        log = self.log
        log.uncertainty = max(log.uncertainty, abs(offset - low))
        for device, (graph, replay, first), before, _, events in group:
            for step, event in enumerate(events, first):
                if event is None:
                    log.release(1)
                else:
                    start, end = _stamp(event, _START) + offset, _stamp(event, _END) + offset
                    log.add(Kind.STEP, device, (graph, replay, step), before, start, end, 0)
