"""The CPU as a device: its queue is that of a thread pool."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tgd.runtime.backends import interface
from tgd.runtime.backends.cpu.memory import Memory
from tgd.runtime.backends.cpu.module import Module
from tgd.runtime.backends.cpu.opencl_programs import OpenclRunner
from tgd.runtime.backends.cpu.pool import ThreadPool, Words
from tgd.runtime.backends.cpu.table import Table, timed
from tgd.runtime.backends.cpu.toolchain import Toolchain
from tgd.runtime.backends.interface import Frame, Interval, Step, Times
from tgd.runtime.devices import NATIVE_C
from tgd.runtime.wire.commands import Launch

_Timestamps = Any  # of a run of steps: the pool's times, or OpenCL's fence


class Fence(interface.Fence):
    __slots__ = ("_device", "_job", "_number", "timestamps")

    def __init__(self, device: Device, job: Words, number: int, timestamps: list[_Timestamps]) -> None:
        self._device, self._job, self._number, self.timestamps = device, job, number, timestamps

    def is_done(self) -> bool:
        return self._device.pool.has_ended(self._number)

    def wait(self) -> None:
        self._device.pool.wait(self._number)
        if (opencl := self._device.opencl) and opencl.failure:
            raise opencl.failure

    def signal(self, descriptor: int) -> None:
        self._device.pool.signal(self._job, self._number, descriptor)


class Device(interface.Device):
    def __init__(self, toolchain: Toolchain, pool: ThreadPool) -> None:
        self.pool = pool
        self.opencl: OpenclRunner | None = None
        self._toolchain = toolchain
        self._is_profiling = False
        self._last: Fence | None = None

    def allocate(self, size: int) -> Memory:
        return Memory(size)

    def build(self, source: str, format: str) -> interface.Module:
        if format == NATIVE_C:
            return Module(self._toolchain.load(source))
        if self.opencl is None:
            opencl = OpenclRunner()
            opencl.device.set_profiling(True)  # that costs PoCL little, and a profile may start at any time
            self.opencl = opencl
        return self.opencl.device.build(source, format)

    def launch(self, step: Step, modules: Mapping[int, Any], frame: Frame) -> Fence:
        if _is_opencl(step, modules):
            return self.run_opencl([step], frame, lambda opencl, own: opencl.device.launch(step, modules, own))
        if isinstance(step, Launch):
            modules[step.program].check(step)
        table = Table(self.pool, [step], modules)
        return self.run(table.job(frame), (table, frame))

    def prepare(self, steps: Sequence[Step], modules: Mapping[int, Any]) -> interface.Executable:
        runs = [
            (_OpenclExecutable if is_opencl else _NativeExecutable)(self, list(run), modules)
            for is_opencl, run in itertools.groupby(steps, lambda step: _is_opencl(step, modules))
        ]
        return runs[0] if len(runs) == 1 else _MixedExecutable(runs)

    def flush(self) -> Fence | None:
        return self._last

    def set_profiling(self, is_on: bool) -> None:
        self._is_profiling = is_on

    def times(self, fences: Sequence[Fence]) -> Times:
        opencl_fences = [
            timestamps for fence in fences for timestamps in fence.timestamps if isinstance(timestamps, interface.Fence)
        ]
        found: Times = self.opencl.device.times(opencl_fences) if self.opencl else Times([], 0)
        opencl_intervals = iter(found.intervals)

        def read(timestamps: _Timestamps) -> Sequence[Interval | None]:
            if isinstance(timestamps, interface.Fence):
                return next(opencl_intervals)
            return [(start, end) if end else None for start, end in zip(timestamps[::2], timestamps[1::2])]

        intervals = [[each for timestamps in fence.timestamps for each in read(timestamps)] for fence in fences]
        return Times(list(intervals), found.uncertainty)

    def warm_up(self) -> None:
        self.pool.start()

    def run(self, job: Words, references: object) -> Fence:
        timestamps = [timed(job)] if self._is_profiling else []
        self._last = Fence(self, job, self.pool.submit(job, (references, *timestamps)), timestamps)
        return self._last

    def run_opencl(
        self, steps: Sequence[Step], frame: Frame, launch: Callable[[OpenclRunner, Frame], _Timestamps]
    ) -> Fence:
        assert self.opencl
        slots = {arg for step in steps if isinstance(step, Launch) for arg in step.args if isinstance(arg, int)}
        own = self.opencl.frame(frame, slots)
        with self.opencl.in_turn(lambda job: self.run(job, own)):
            fence = launch(self.opencl, own)
        assert self._last
        self._last.timestamps = [fence]
        return self._last


class _NativeExecutable(interface.Executable):
    def __init__(self, device: Device, steps: Sequence[Step], modules: Mapping[int, Any]) -> None:
        self._device = device
        self._table = Table(device.pool, steps, modules)
        self._bound: tuple[object, Words] | None = None  # stands for a frame by its values, to keep no memory alive

    def bind(self, frame: Frame) -> None:
        self._bound = frame.values, self._table.job(frame)

    def launch(self, frame: Frame) -> Fence:
        bound, self._bound = self._bound, None
        job = bound[1] if bound and bound[0] is frame.values else self._table.job(frame)
        return self._device.run(job, (self._table, frame))


class _OpenclExecutable(interface.Executable):
    def __init__(self, device: Device, steps: Sequence[Step], modules: Mapping[int, Any]) -> None:
        assert device.opencl
        self._device, self._steps = device, steps
        self._prepared = device.opencl.device.prepare(steps, modules)

    def bind(self, frame: Frame) -> None:
        pass

    def launch(self, frame: Frame) -> Fence:
        return self._device.run_opencl(self._steps, frame, lambda _, own: self._prepared.launch(own))


class _MixedExecutable(interface.Executable):
    def __init__(self, runs: Sequence[_NativeExecutable | _OpenclExecutable]) -> None:
        self._runs = runs

    def bind(self, frame: Frame) -> None:
        for run in self._runs:
            run.bind(frame)

    def launch(self, frame: Frame) -> Fence:
        fences = [run.launch(frame) for run in self._runs]
        fences[-1].timestamps = [timestamps for fence in fences for timestamps in fence.timestamps]
        return fences[-1]


def _is_opencl(step: Step, modules: Mapping[int, Any]) -> bool:
    return isinstance(step, Launch) and not isinstance(modules[step.program], Module)
