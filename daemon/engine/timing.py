"""Turns a device's fences into rows of a profile. Reading their times is put off until the engine is idle."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tgd.daemon.tasks.events import EventLog, Place
from tgd.runtime.backends.interface import Device, Fence
from tgd.runtime.errors import Error
from tgd.runtime.events import Kind

_MAX_UNREAD = 100_000  # steps, each of which may hold some of a driver's memory


class _Launched(NamedTuple):
    device: int
    place: Place  # of the first step
    before: int
    fence: Fence


class Timings:
    def __init__(self, log: EventLog, devices: Sequence[Device]) -> None:
        self.log = log
        self._devices = devices
        self._unread: list[_Launched] = []
        self._count = 0

    def note(self, device: int, place: Place, steps: int, before: int, fence: Fence) -> None:
        if self.log.reserve(steps):
            self._unread.append(_Launched(device, place, before, fence))
            self._count += steps
            if self._count > _MAX_UNREAD:
                self.read()

    def read(self) -> None:
        """Of all that have ended. Clocks drift, so each second is read by itself."""
        groups: defaultdict[tuple[int, int], list[_Launched]] = defaultdict(list)
        unread, self._unread, self._count = self._unread, [], 0
        for launched in unread:
            if launched.fence.is_done():
                groups[launched.device, launched.before >> 30].append(launched)
            else:
                self._unread.append(launched)
        for (device, _), group in groups.items():
            with contextlib.suppress(Error):  # a failed kernel has no times, and ends the session
                self._read(device, group)

    def _read(self, device: int, group: list[_Launched]) -> None:
        log, times = self.log, self._devices[device].times([launched.fence for launched in group])
        log.uncertainty = max(log.uncertainty, times.uncertainty)
        for (_, (graph, replay, first), before, _), intervals in zip(group, times.intervals):
            for step, interval in enumerate(intervals, first):
                if interval is None:
                    log.release(1)
                else:
                    log.add(Kind.STEP, device, (graph, replay, step), before, *interval, 0)
