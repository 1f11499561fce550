"""A card's compute stream, and fences and times made of its events."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tgd.runtime.backends import interface
from tgd.runtime.backends.cuda.driver import Context, cu
from tgd.runtime.backends.interface import Interval, Times
from tgd.runtime.errors import DeviceError

_SLEEPING, _UNTIMED = int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC), int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_RESOLUTION = 1000  # nanoseconds


class Event:
    """The end of what is on a stream so far."""

    def __init__(self, context: Context, stream: object, flags: int = 0) -> None:
        self.handle = context.call(cu.cuEventCreate, flags)
        context.release_with(self, cu.cuEventDestroy, self.handle)
        context.call(cu.cuEventRecord, self.handle, stream)


class Stream:
    def __init__(self, context: Context) -> None:
        self.context, self.handle = context, context.new_stream()
        self.last: Fence | None = None
        self.waiter = ThreadPoolExecutor(1)
        self.for_capture = context.new_stream()  # nothing runs on it
        self._idle = context.new_stream()  # for reading the card's clock
        self._running: deque[tuple[Event, object]] = deque()

    def mark(self) -> Event:
        return Event(self.context, self.handle)

    def fence(self, references: object, marks: Sequence[tuple[Event, Event] | None] = ()) -> Fence:
        """The end of the work so far. It keeps the objects in `references` alive until then."""
        self._running.append((end := Event(self.context, self.handle, _SLEEPING | _UNTIMED), references))
        self.last = Fence(self, end, marks)
        return self.last

    def has_ended(self, event: Event) -> bool:
        is_over = self._is_over(event)  # first, so that what an ended fence has needed is let go
        while self._running and self._is_over(self._running[0][0]):
            self._running.popleft()
        return is_over

    def times(self, fences: Sequence[Fence]) -> Times:
        """An event on an idle stream pins the card's clock between two readings of ours."""
        before = time.monotonic_ns()
        self.context.call(cu.cuEventSynchronize, (now := Event(self.context, self._idle)).handle)
        after = time.monotonic_ns()

        def between(first: Event, second: Event) -> int:
            return round(1e6 * float(self.context.call(cu.cuEventElapsedTime, first.handle, second.handle)))

        def interval(start: Event, end: Event) -> Interval:
            return (moment := after - between(start, now)), moment + between(start, end)

        intervals = [[pair and interval(*pair) for pair in fence.marks] for fence in fences]
        return Times(list(intervals), after - before + _RESOLUTION)

    def _is_over(self, event: Event) -> bool:
        self.context.enter()
        return bool(cu.cuEventQuery(event.handle)[0] != cu.CUresult.CUDA_ERROR_NOT_READY)


class Fence(interface.Fence):
    __slots__ = ("_end", "_stream", "marks")

    def __init__(self, stream: Stream, end: Event, marks: Sequence[tuple[Event, Event] | None]) -> None:
        self._stream, self._end, self.marks = stream, end, marks

    def is_done(self) -> bool:
        return self._stream.has_ended(self._end)

    def wait(self) -> None:
        try:
            self._stream.context.call(cu.cuEventSynchronize, self._end.handle)
        except DeviceError as error:
            raise DeviceError(f"failed at a kernel: {str(error).rpartition(' ')[2]}") from None

    def signal(self, descriptor: int) -> None:
        # The future keeps any error to itself. The engine's own wait raises it again, and a full pipe wakes it too.
        self._stream.waiter.submit(self.wait)
        self._stream.waiter.submit(os.write, descriptor, b"!")
