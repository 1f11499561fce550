"""A device's compute queue, and fences made of the driver's events."""

from __future__ import annotations

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import pyopencl as cl

from tgd.runtime.backends import interface
from tgd.runtime.backends.interface import Interval, Times
from tgd.runtime.backends.opencl.errors import driver_errors, translate

_QUEUED, _START, _END = map(int, (cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END))
_ticks = cast(Callable[[cl.Event, int], int], cl.Event.get_profiling_info)
_APPLE_TICK = 125, 3  # nanoseconds, as a fraction


class Queue:
    def __init__(self, context: cl.Context, handle: cl.Device, shares_memory: bool) -> None:
        self.compute = cl.CommandQueue(context, handle)
        self.shares_memory = shares_memory
        self.tick = _APPLE_TICK if handle.platform.name == "Apple" and platform.machine() == "arm64" else (1, 1)
        self.last_event: cl.Event | None = None
        self.waiter = ThreadPoolExecutor(1)  # the driver's own callbacks would start a thread each

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """What is put on the queue meanwhile starts only at the end."""
        release = self.hold()
        try:
            yield
        finally:
            release()

    def hold(self) -> Callable[[], None]:
        """What is put on the queue from now on starts only when the result is called."""
        gate = cl.UserEvent(self.compute.context)
        cl.enqueue_marker(self.compute, [gate])
        return lambda: gate.set_status(cl.command_execution_status.COMPLETE)

    def set_profiling(self, is_on: bool) -> None:
        """Timestamps have a price on some drivers, so they come with a queue of their own, which follows the old."""
        with driver_errors("a profile's start or end"):
            self.compute.flush()
            properties: Any = cl.command_queue_properties.PROFILING_ENABLE if is_on else 0
            self.compute = cl.CommandQueue(self.compute.context, self.compute.device, properties)
            if self.last_event is not None:
                self.last_event = cl.enqueue_barrier(self.compute, [self.last_event])


class Fence(interface.Fence):
    __slots__ = ("_last", "_queue", "after", "before", "events")

    def __init__(self, queue: Queue, events: Sequence[cl.Event | None] = (), before: int = 0) -> None:
        """`events` has one for each step that was enqueued since `before`, and None for one with nothing to do."""
        self.events, self.before, self.after = events, before, time.monotonic_ns()
        self._queue, self._last = queue, queue.last_event

    def is_done(self) -> bool:
        return self._last is None or self._last.command_execution_status <= 0

    def wait(self) -> None:
        try:
            if self._last is not None:
                self._last.wait()
        except cl.Error as error:
            raise translate(error, "a kernel") from None

    def signal(self, descriptor: int) -> None:
        # The future keeps any error to itself. The engine's own wait raises it again, and a full pipe wakes it too.
        self._queue.waiter.submit(self.wait)
        self._queue.waiter.submit(os.write, descriptor, b"!")


def read_times(fences: Sequence[Fence], tick: tuple[int, int]) -> Times:
    def stamp(event: cl.Event, moment: int) -> int:
        return _ticks(event, moment) * tick[0] // tick[1]

    def interval(event: cl.Event | None) -> Interval | None:
        return (stamp(event, _START) + offset, stamp(event, _END) + offset) if event else None

    # The driver stamps an event as queued during the call, so its clock is pinned between two readings of ours.
    # The later one is the closer, since arguments are set after the earlier.
    with driver_errors("reading a kernel's times"):
        busy = [(fence, events) for fence in fences if (events := list(filter(None, fence.events)))]
        low = max((fence.before - stamp(events[0], _QUEUED) for fence, events in busy), default=0)
        offset = min((fence.after - stamp(events[-1], _QUEUED) for fence, events in busy), default=0)
        return Times([list(map(interval, fence.events)) for fence in fences], abs(offset - low))
