"""One card as a device: its queue is a stream."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias, TypeGuard

from tgd.runtime.backends import interface
from tgd.runtime.backends.cuda import cubins
from tgd.runtime.backends.cuda.calls import COPY_SOURCE, Call
from tgd.runtime.backends.cuda.cublas import Blas
from tgd.runtime.backends.cuda.driver import Context
from tgd.runtime.backends.cuda.graph import Graph
from tgd.runtime.backends.cuda.matmuls import MatmulCall, MatmulModule
from tgd.runtime.backends.cuda.memory import Copier, Memory
from tgd.runtime.backends.cuda.module import Module
from tgd.runtime.backends.cuda.opencl_programs import OpenclCall, OpenclRunner
from tgd.runtime.backends.cuda.stream import Event, Fence, Stream
from tgd.runtime.backends.interface import Frame, Step, Times
from tgd.runtime.devices import CUDA_C, MATMULS, DeviceInfo
from tgd.runtime.wire.commands import Copy

AnyCall: TypeAlias = Call | MatmulCall | OpenclCall


class Device(interface.Device):
    poll_seconds = 150e-6  # a short kernel is over before a thread could be woken to wait for it

    def __init__(self, context: Context, info: DeviceInfo) -> None:
        self.context, self.stream, self.is_profiling = context, Stream(context), False
        self._info, self._copier = info, Copier(context)
        self._copies: Module = self.build(COPY_SOURCE, CUDA_C)

    @cached_property
    def _blas(self) -> Blas:
        return Blas(self.context)

    @cached_property
    def _opencl(self) -> OpenclRunner:
        return OpenclRunner(self.context)

    def allocate(self, size: int) -> Memory:
        return Memory(self._copier, size)

    def build(self, source: str, format: str) -> interface.Module:
        if format == CUDA_C:
            return Module(self.context, cubins.build(source, self._info.target.architecture))
        return MatmulModule(self._blas, source) if format == MATMULS else self._opencl.device.build(source, format)

    def launch(self, step: Step, modules: Mapping[int, Any], frame: Frame) -> Fence:
        return self.run([self._call(step, modules)], modules, frame)

    def prepare(self, steps: Sequence[Step], modules: Mapping[int, Any]) -> interface.Executable:
        return _Prepared(self, [self._call(step, modules) for step in steps], modules)

    def flush(self) -> Fence | None:
        return self.stream.last

    def set_profiling(self, is_on: bool) -> None:
        self.is_profiling = is_on

    def times(self, fences: Sequence[Any]) -> Times:
        return self.stream.times(fences)

    def run(self, parts: Sequence[AnyCall | Graph], modules: Mapping[int, Any], frame: Frame) -> Fence:
        marks: list[tuple[Event, Event] | None] = []
        try:
            for part in parts:
                part.bind(frame)
                start = self.stream.mark() if self.is_profiling and not part.is_empty else None
                if not part.is_empty:
                    part.enqueue(self.stream.handle)
                marks.append((start, self.stream.mark()) if start else None)
        finally:
            fence = self.stream.fence((frame, modules, parts), marks)
        return fence

    def _call(self, step: Step, modules: Mapping[int, Any]) -> AnyCall:
        if isinstance(step, Copy):
            return Call(step, self._copies)
        if isinstance(module := modules[step.program], Module):
            return Call(step, module)
        return MatmulCall(step, module) if isinstance(module, MatmulModule) else OpenclCall(self._opencl, step, modules)


class _Prepared(interface.Executable):
    """One graph, unless there are calls that a graph cannot hold. Under a profile it is not used, so each is timed."""

    def __init__(self, device: Device, calls: list[AnyCall], modules: Mapping[int, Any]) -> None:
        self._device, self._calls, self._modules = device, calls, modules
        self._parts: list[AnyCall | Graph] = []
        for _, group in itertools.groupby(calls, _suits_graph):
            run = list(group)
            # One launch costs less than an update and a launch of a graph.
            nodes = list(filter(_suits_graph, run))
            self._parts += [Graph(device.stream, nodes)] if len(nodes) > 1 else run

    def bind(self, frame: Frame) -> None:
        for part in () if self._device.is_profiling else self._parts:
            if isinstance(part, Graph):
                part.bind(frame)

    def launch(self, frame: Frame) -> Fence:
        return self._device.run(self._calls if self._device.is_profiling else self._parts, self._modules, frame)


def _suits_graph(call: AnyCall) -> TypeGuard[Call | MatmulCall]:
    return isinstance(call, Call) or (isinstance(call, MatmulCall) and call.is_fixed)
