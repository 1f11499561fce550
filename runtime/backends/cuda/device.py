"""One card as a device: its queue is a stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tgd.runtime.backends import interface
from tgd.runtime.backends.cuda import cubins
from tgd.runtime.backends.cuda.calls import COPY_SOURCE, Call
from tgd.runtime.backends.cuda.driver import Context, cu
from tgd.runtime.backends.cuda.graph import Graph
from tgd.runtime.backends.cuda.guest import Guest
from tgd.runtime.backends.cuda.memory import Copier, Memory
from tgd.runtime.backends.cuda.module import Module
from tgd.runtime.backends.cuda.stream import Event, Fence, Stream
from tgd.runtime.backends.interface import Frame, Step, Times
from tgd.runtime.devices import CUDA_C, DeviceInfo
from tgd.runtime.errors import DeviceError
from tgd.runtime.wire.commands import Launch


class Device(interface.Device):
    poll_seconds = 150e-6  # a short kernel is over before a thread could be woken to wait for it

    def __init__(self, context: Context, info: DeviceInfo) -> None:
        self.context, self.stream, self.is_profiling = context, Stream(context), False
        self._info, self._copier = info, Copier(context)
        self._guest: Guest | None = None
        self._copies: Module = self.build(COPY_SOURCE, CUDA_C)

    def allocate(self, size: int) -> Memory:
        return Memory(self._copier, size)

    def build(self, source: str, format: str) -> interface.Module:
        if format == CUDA_C:
            return Module(self.context, cubins.build(source, self._info.target.architecture))
        self._guest = self._guest or Guest(self._info.name)
        return self._guest.device.build(source, format)

    def launch(self, step: Step, modules: Mapping[int, Any], frame: Frame) -> Fence:
        return self.run_each([self._call(step, modules)], modules, frame)

    def prepare(self, steps: Sequence[Step], modules: Mapping[int, Any]) -> interface.Executable:
        return _Prepared(self, [self._call(step, modules) for step in steps], modules)

    def flush(self) -> Fence | None:
        return self.stream.last

    def set_profiling(self, is_on: bool) -> None:
        self.is_profiling = is_on

    def times(self, fences: Sequence[Any]) -> Times:
        return self.stream.times(fences)

    def run_each(self, calls: Sequence[Call | Launch], modules: Mapping[int, Any], frame: Frame) -> Fence:
        """With no graph, so that each can be timed. A Launch is one of OpenCL C."""
        marks: list[tuple[Event, Event] | None] = []
        try:
            for call in calls:
                if isinstance(call, Call):
                    call.bind(frame)
                    if not call.grid:
                        marks.append(None)
                        continue
                start = self.stream.mark() if self.is_profiling else None
                self._run(call, modules, frame)
                marks.append((start, self.stream.mark()) if start else None)
        finally:
            fence = self.stream.fence((frame, modules), marks)
        return fence

    def _call(self, step: Step, modules: Mapping[int, Any]) -> Call | Launch:
        if isinstance(step, Launch) and not isinstance(modules[step.program], Module):
            return step
        return Call(step, modules, self._copies)

    def _run(self, call: Call | Launch, modules: Mapping[int, Any], frame: Frame) -> None:
        if isinstance(call, Launch):
            assert self._guest
            self.context.call(cu.cuStreamSynchronize, self.stream.handle)
            self._guest.run(call, modules, frame)
            return
        try:
            sizes = *call.grid, *call.block, 0
            self.context.call(cu.cuLaunchKernel, call.function, *sizes, self.stream.handle, call.parameters, 0)
        except DeviceError as error:
            raise DeviceError(f"{error}, for {call.launch.name} in {call.grid} blocks of {call.block}") from None


class _Prepared(interface.Executable):
    def __init__(self, device: Device, calls: list[Call | Launch], modules: Mapping[int, Any]) -> None:
        self._device, self._calls, self._modules = device, calls, modules
        own = [call for call in calls if isinstance(call, Call)]
        # One launch costs less than an update and a launch of a graph.
        self._graph = Graph(device.context, own) if len(own) == len(calls) > 1 else None

    def bind(self, frame: Frame) -> None:
        if self._graph and not self._device.is_profiling:
            self._graph.bind(frame)

    def launch(self, frame: Frame) -> Fence:
        device = self._device
        if self._graph is None or device.is_profiling:
            return device.run_each(self._calls, self._modules, frame)
        self._graph.bind(frame)
        device.context.call(cu.cuGraphLaunch, self._graph.instance, device.stream.handle)
        return device.stream.fence((frame, self))
