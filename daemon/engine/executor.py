"""Carries out a session's actions on real devices.

What is quick runs on the engine's own thread. What can block goes to a worker.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import assert_never

from tgd.daemon.engine.timing import Timings
from tgd.daemon.engine.workers import Complete, Job, Workers
from tgd.daemon.host_files import HostFiles
from tgd.daemon.tasks.actions import (
    CacheRead,
    CacheWrite,
    Compile,
    DeviceAction,
    EnqueueBatch,
    EnqueueStep,
    FileRead,
    Load,
    Move,
    ReadTimes,
    SetArguments,
    SetProfiling,
    Store,
    Synchronize,
)
from tgd.daemon.tasks.graphs import BoundReplay, KernelBatch
from tgd.daemon.tasks.memory import Region
from tgd.daemon.tasks.scheduler import Task
from tgd.daemon.weight_cache import WeightCache
from tgd.runtime.backends.interface import Device, Fence, Frame, Memory, Module
from tgd.runtime.errors import Error
from tgd.runtime.wire.base import INLINE, MAX_EXCHANGED

_LATER = object()


class Executor:
    def __init__(self, devices: Sequence[Device], cache: WeightCache, files: HostFiles | None = None) -> None:
        self.workers = Workers()
        self._cache = cache
        self._files = files or HostFiles()
        self._devices = devices
        self._fences: list[deque[tuple[Task, Fence]]] = [deque() for _ in devices]
        self._unwatched: list[tuple[Device, Fence]] = []  # those of them that will not yet wake the engine
        self._timings: Timings | None = None

    @property
    def poll_seconds(self) -> float:
        return max([device.poll_seconds for device, _ in self._unwatched], default=0.0)

    def allocate(self, device: int, size: int) -> Memory:
        return self._devices[device].allocate(size)

    def start(self, task: Task, action: DeviceAction, complete: Complete) -> None:
        try:
            outcome = self._start(task, action)
        except Error as error:
            outcome = error
        if outcome is not _LATER:
            complete(task, outcome)

    def poll(self, complete: Complete) -> bool:
        """Completes the tasks whose kernels have ended, without waiting. Returns whether there were any."""
        has_any = False
        for fences in self._fences:
            while fences and fences[0][1].is_done():
                (task, fence), has_any = fences.popleft(), True
                try:
                    fence.wait()
                except Error as error:
                    complete(task, error)
                else:
                    complete(task, None)
        if not any(self._fences):
            self._unwatched.clear()
        return has_any

    def watch_fences(self) -> None:
        """Has the kernels that are still running wake the engine when they end, so that it can sleep."""
        for _, fence in self._unwatched:
            fence.signal(self.workers.signal)
        self._unwatched.clear()

    def collect(self, complete: Complete) -> None:
        """Completes whatever has woken the engine."""
        self.workers.collect(complete)
        self.poll(complete)

    def read_times(self) -> None:
        if self._timings:
            self._timings.read()

    def _start(self, task: Task, action: DeviceAction) -> object:
        """The action's result, or _LATER."""
        match action:
            case EnqueueBatch(batch, replay):
                batch.prepared = batch.prepared or self._devices[batch.device].prepare(batch.steps, _modules(batch))
                frame, before = _frame_of(replay), time.monotonic_ns()
                self._note(batch, replay, 0, len(batch.steps), before, batch.prepared.launch(frame))
            case EnqueueStep(batch, replay, position):
                device, before = self._devices[batch.device], time.monotonic_ns()
                fence = device.launch(batch.steps[position], _modules(batch), _frame_of(replay))
                self._note(batch, replay, position, 1, before, fence)
            case Synchronize(number):
                if end := self._devices[number].flush():
                    self._fences[number].append((task, end))
                    self._unwatched.append((self._devices[number], end))
                    return _LATER
            case Load(source):
                return self._copy(task, source, partial(_memory(source).load, source.offset, source.size))
            case Store(target, data):
                return self._copy(task, target, partial(_memory(target).store, target.offset, data))
            case Move(target, source):
                job = partial(_memory(target).copy_from, target.offset, _memory(source), source.offset, source.size)
                return self._copy(task, target, job)
            case SetArguments(batch, replay):
                batch.prepared.bind(_frame_of(replay))
            case Compile(number, source_text, format):
                return self._submit("build", task, partial(self._devices[number].build, source_text, format))
            case CacheWrite(data):
                return self._submit("disk", task, partial(self._cache.put, data))
            case CacheRead(digest, size):
                return self._submit("disk", task, partial(self._cache.get, digest, size))
            case FileRead():
                return self._submit("files", task, partial(self._files.get, *action))
            case SetProfiling(log):
                self._timings = Timings(log, self._devices) if log else None
                for device in self._devices:
                    device.set_profiling(log is not None)
            case ReadTimes():
                self.read_times()
            case _:
                assert_never(action)
        return None

    def _note(
        self, batch: KernelBatch, replay: BoundReplay, position: int, count: int, before: int, fence: Fence
    ) -> None:
        if self._timings:
            place = replay.command.handle, replay.command.number, batch.first + position
            self._timings.note(batch.device, place, count, before, fence)

    def _copy(self, task: Task, region: Region, job: Job) -> object:
        device = region.allocation.device
        is_quick = region.size <= (INLINE if _memory(region).host is None else MAX_EXCHANGED)
        return job() if is_quick else self._submit(("copy", device), task, job)

    def _submit(self, worker: Hashable, task: Task, job: Job) -> object:
        self.workers.submit(worker, task, job)
        return _LATER


def _frame_of(replay: BoundReplay) -> Frame:
    if replay.frame is None:
        memories = [allocation.block.memory for allocation in replay.allocations]
        replay.frame = Frame(memories, replay.offsets, replay.sizes, replay.command.values)
    frame: Frame = replay.frame
    return frame


def _memory(region: Region) -> Memory:
    memory: Memory = region.allocation.block.memory
    return memory


def _modules(batch: KernelBatch) -> dict[int, Module]:
    return {handle: program.module for handle, program in batch.programs.items()}
