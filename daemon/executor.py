"""Carries out a session's actions on real devices.

What is quick runs on the engine's own thread. What can block goes to a thread for that queue, and wakes the
engine through a pipe when it is done.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, assert_never

from tgd.daemon.cache import WeightCache
from tgd.daemon.session.actions import (
    Compile,
    DeviceAction,
    Drain,
    EnqueueBurst,
    EnqueueStep,
    Fetch,
    Harvest,
    Keep,
    Load,
    Move,
    Store,
    Watch,
)
from tgd.daemon.session.graphs import Burst, Run
from tgd.daemon.session.memory import Region
from tgd.daemon.session.ordering import Task
from tgd.daemon.timing import Timings
from tgd.runtime.errors import Error
from tgd.runtime.opencl.device import Binary, Device, Memory, driver_errors, is_done, wait
from tgd.runtime.opencl.replay import Frame, Prepared, enqueue_step
from tgd.runtime.wire.base import CHUNK, INLINE

if TYPE_CHECKING:
    import pyopencl as cl

# Short work is over before a thread could be woken for it. Polling for longer takes a core from the kernels.
_POLL_SECONDS = 150e-6
_DRAINING = object()

Complete = Callable[[Task, object], None]


class Executor:
    def __init__(self, devices: Sequence[Device], cache: WeightCache) -> None:
        self.wakeup, self._signal = os.pipe()
        os.set_blocking(self._signal, False)
        self._cache = cache
        self._disk = ThreadPoolExecutor(1, "disk")
        self._devices = devices
        self._builder = ThreadPoolExecutor(1, "build")
        self._waiters = [ThreadPoolExecutor(1, "wait") for _ in devices]
        self._copiers = [ThreadPoolExecutor(1, "copy") for _ in devices]
        self._finished: deque[tuple[Task, Future[Any]]] = deque()
        self._draining: list[tuple[Task, int, cl.Event]] = []
        self._timings: Timings | None = None
        self._frame: tuple[Run, Frame] | None = None

    def allocate(self, device: int, size: int) -> Memory:
        return Memory(self._devices[device], size)

    def start(self, task: Task, action: DeviceAction, complete: Complete) -> None:
        try:
            outcome = self._start(task, action)
        except Error as error:
            outcome = error
        if isinstance(outcome, Future):
            outcome.add_done_callback(partial(self._announce, task))
        elif outcome is not _DRAINING:
            complete(task, outcome)

    def settle(self, complete: Complete) -> bool:
        """Gives the kernels just enqueued a moment to end, then leaves them to threads. Returns whether any ended."""
        self._frame = None
        deadline = time.perf_counter() + _POLL_SECONDS
        while self._draining:
            task, device, event = self._draining[0]
            if is_done(event):
                del self._draining[0]
                complete(task, _attempt(partial(wait, event)))
                return True
            if time.perf_counter() > deadline:
                for task, device, event in self._draining:
                    self._waiters[device].submit(wait, event).add_done_callback(partial(self._announce, task))
                self._draining.clear()
            os.sched_yield()
        return False

    def collect(self, complete: Complete) -> None:
        """Passes on what the threads have finished. Call it when `wakeup` is readable."""
        os.read(self.wakeup, 4096)
        while self._finished:
            task, future = self._finished.popleft()
            complete(task, _attempt(future.result))

    def harvest(self) -> None:
        if self._timings:
            self._timings.read()

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes it too
            os.write(self._signal, b"!")

    def _announce(self, task: Task, future: Future[Any]) -> None:
        self._finished.append((task, future))
        self.wake()

    def _start(self, task: Task, action: DeviceAction) -> object:
        """The action's result, a Future of it, or _DRAINING if `settle` will see to it."""
        match action:
            case EnqueueBurst(burst, run):
                burst.prepared = burst.prepared or Prepared(self._devices[burst.device], burst.steps, _binaries(burst))
                frame, before = self._frame_of(run), time.monotonic_ns()
                self._note(burst, run, 0, before, burst.prepared.enqueue(frame))
            case EnqueueStep(burst, run, position):
                device, before = self._devices[burst.device], time.monotonic_ns()
                event = enqueue_step(device, burst.steps[position], _binaries(burst), self._frame_of(run))
                self._note(burst, run, position, before, [event])
            case Drain(number):
                if (event := self._devices[number].last_event) is not None:
                    with driver_errors("a flush"):
                        self._devices[number].compute.flush()
                    self._draining.append((task, number, event))
                    return _DRAINING
            case Load(source):
                return self._copy(source, partial(_memory(source).load, source.offset, source.size))
            case Store(target, data):
                return self._copy(target, partial(_memory(target).store, target.offset, data))
            case Move(target, source):
                job = partial(_memory(target).copy_from, target.offset, _memory(source), source.offset, source.size)
                return self._copy(target, job)
            case Compile(number, source_text):
                return self._builder.submit(Binary, self._devices[number], source_text)
            case Keep(data):
                return self._disk.submit(self._cache.keep, data)
            case Fetch(digest, size):
                return self._disk.submit(self._cache.fetch, digest, size)
            case Watch(log):
                self._timings = Timings(log) if log else None
                for device in self._devices:
                    device.set_profiling(log is not None)
            case Harvest():
                self.harvest()
            case _:
                assert_never(action)
        return None

    def _note(self, burst: Burst, run: Run, position: int, before: int, events: Sequence[cl.Event | None]) -> None:
        if self._timings:
            place = run.replay.handle, run.replay.number, burst.first + position
            self._timings.note(burst.device, place, before, events)

    def _copy(self, region: Region, job: Callable[[], object]) -> object:
        device = region.allocation.device
        is_quick = region.size <= (CHUNK if self._devices[device].shares_memory else INLINE)
        return job() if is_quick else self._copiers[device].submit(job)

    def _frame_of(self, run: Run) -> Frame:
        if self._frame is None or self._frame[0] is not run:
            memories = [allocation.block.memory for allocation in run.allocations]
            self._frame = run, Frame(memories, run.offsets, run.sizes, run.replay.values)
        return self._frame[1]


def _memory(region: Region) -> Memory:
    memory: Memory = region.allocation.block.memory
    return memory


def _binaries(burst: Burst) -> dict[int, Binary]:
    return {handle: code.binary for handle, code in burst.programs.items()}


def _attempt(job: Callable[[], object]) -> object:
    try:
        return job()
    except Error as error:
        return error
