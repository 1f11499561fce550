"""Carries out a session's actions on real devices.

What is quick runs on the engine's own thread. What can block goes to a worker.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, assert_never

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
    SetArguments,
    Store,
    Watch,
)
from tgd.daemon.session.graphs import Burst, Run
from tgd.daemon.session.memory import Region
from tgd.daemon.session.ordering import Task
from tgd.daemon.timing import Timings
from tgd.daemon.workers import Complete, Job, Workers
from tgd.runtime.errors import Error
from tgd.runtime.opencl.device import Binary, Device, Memory, is_done, wait
from tgd.runtime.opencl.replay import Frame, Prepared, enqueue_step
from tgd.runtime.wire.base import CHUNK, INLINE

if TYPE_CHECKING:
    import pyopencl as cl

_LATER = object()


class Executor:
    def __init__(self, devices: Sequence[Device], cache: WeightCache) -> None:
        self.workers = Workers()
        self._cache = cache
        self._devices = devices
        self._draining: list[deque[tuple[Task, cl.Event]]] = [deque() for _ in devices]  # that no worker waits for
        self._timings: Timings | None = None

    @property
    def is_draining(self) -> bool:
        return any(self._draining)

    def allocate(self, device: int, size: int) -> Memory:
        return Memory(self._devices[device], size)

    def start(self, task: Task, action: DeviceAction, complete: Complete) -> None:
        try:
            outcome = self._start(task, action)
        except Error as error:
            outcome = error
        if outcome is not _LATER:
            complete(task, outcome)

    def settle(self, complete: Complete) -> bool:
        """Completes the tasks whose kernels have ended, without waiting. Returns whether there were any."""
        has_any = False
        for draining in self._draining:
            while draining and is_done(draining[0][1]):
                (task, event), has_any = draining.popleft(), True
                try:
                    wait(event)
                except Error as error:
                    complete(task, error)
                else:
                    complete(task, None)
        return has_any

    def hand_over(self) -> None:
        """Leaves the kernels that are still running to workers, so that the engine can sleep."""
        for device, draining in enumerate(self._draining):
            while draining:
                task, event = draining.popleft()
                self.workers.submit(("wait", device), task, partial(wait, event))

    def harvest(self) -> None:
        if self._timings:
            self._timings.read()

    def _start(self, task: Task, action: DeviceAction) -> object:
        """The action's result, or _LATER."""
        match action:
            case EnqueueBurst(burst, run):
                burst.prepared = burst.prepared or Prepared(self._devices[burst.device], burst.steps, _binaries(burst))
                frame, before = _frame_of(run), time.monotonic_ns()
                self._note(burst, run, 0, before, burst.prepared.enqueue(frame))
            case EnqueueStep(burst, run, position):
                device, before = self._devices[burst.device], time.monotonic_ns()
                event = enqueue_step(device, burst.steps[position], _binaries(burst), _frame_of(run))
                self._note(burst, run, position, before, [event])
            case Drain(number):
                if (event := self._devices[number].last_event) is not None:
                    self._devices[number].flush()
                    self._draining[number].append((task, event))
                    return _LATER
            case Load(source):
                return self._copy(task, source, partial(_memory(source).load, source.offset, source.size))
            case Store(target, data):
                return self._copy(task, target, partial(_memory(target).store, target.offset, data))
            case Move(target, source):
                job = partial(_memory(target).copy_from, target.offset, _memory(source), source.offset, source.size)
                return self._copy(task, target, job)
            case SetArguments(burst, run):
                burst.prepared.bind(_frame_of(run))
            case Compile(number, source_text):
                return self._submit("build", task, partial(Binary, self._devices[number], source_text))
            case Keep(data):
                return self._submit("disk", task, partial(self._cache.keep, data))
            case Fetch(digest, size):
                return self._submit("disk", task, partial(self._cache.fetch, digest, size))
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

    def _copy(self, task: Task, region: Region, job: Job) -> object:
        device = region.allocation.device
        is_quick = region.size <= (CHUNK if self._devices[device].shares_memory else INLINE)
        return job() if is_quick else self._submit(("copy", device), task, job)

    def _submit(self, worker: Hashable, task: Task, job: Job) -> object:
        self.workers.submit(worker, task, job)
        return _LATER


def _frame_of(run: Run) -> Frame:
    if run.frame is None:
        memories = [allocation.block.memory for allocation in run.allocations]
        run.frame = Frame(memories, run.offsets, run.sizes, run.replay.values)
    frame: Frame = run.frame
    return frame


def _memory(region: Region) -> Memory:
    memory: Memory = region.allocation.block.memory
    return memory


def _binaries(burst: Burst) -> dict[int, Binary]:
    return {handle: code.binary for handle, code in burst.programs.items()}
