"""Puts the steps of a graph on a device's compute queue.

OpenCL 1.2 has no command buffers. The next best thing is a kernel object for each launch that keeps its arguments,
so that a replay sets only those that changed and is otherwise a bare loop of enqueues.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import pyopencl as cl

from tgd.runtime.backends import interface
from tgd.runtime.backends.interface import Frame, Step, grid_of
from tgd.runtime.backends.opencl.errors import translate
from tgd.runtime.backends.opencl.memory import Memory
from tgd.runtime.backends.opencl.module import Module
from tgd.runtime.backends.opencl.queue import Fence, Queue
from tgd.runtime.errors import DeviceError
from tgd.runtime.expr import Expr, Values, length
from tgd.runtime.items import Symbol
from tgd.runtime.wire.commands import Copy, Launch

_AT_ONCE = contextlib.nullcontext()
_FEW = 16  # launches


def enqueue_step(queue: Queue, step: Step, modules: Mapping[int, Module], frame: Frame) -> cl.Event | None:
    """Enqueues one step, with nothing prepared. Returns its event, unless it has nothing to do."""
    try:
        if isinstance(step, Copy):
            return _enqueue_copy(queue, step, frame)
        kernel = modules[step.program].shared_kernel(step.name)
        if wrong := modules[step.program].mismatch(step.name, [isinstance(arg, int) for arg in step.args]):
            raise DeviceError(f"cannot launch {step.name}: {wrong}")
        images = {image.position: image for image in modules[step.program].images(step.name)}
        split = _in_sub_buffers(frame, [arg for arg in step.args if isinstance(arg, int)])
        for position, arg in enumerate(step.args):
            if isinstance(arg, int) and position in images:
                place = frame.memories[arg].buffer, frame.offsets[arg], frame.sizes[arg]
                kernel.set_arg(position, images[position].fill(queue.compute, *place))
            elif isinstance(arg, int):
                kernel.set_arg(position, _argument(frame, arg, split))
            else:
                _set_scalar(kernel, position, arg if isinstance(arg, bytes) else arg.resolve(frame.values).tobytes())
        event = None
        if grid := grid_of(step.global_size, frame.values):
            queue.last_event = event = _enqueue_kernel(queue, kernel, grid, step.local_size)
        for image in images.values():
            queue.last_event = image.release(queue.compute) or queue.last_event
        return event
    except (cl.Error, ValueError) as error:
        raise translate(error, "a copy" if isinstance(step, Copy) else f"kernel {step.name}") from None


class Executable(interface.Executable):
    """Steps that have run once through `enqueue_step`, made ready to run many times."""

    def __init__(self, queue: Queue, steps: Sequence[Step], modules: Mapping[int, Module]) -> None:
        self._queue = queue
        self._modules = modules
        self._buffers: defaultdict[int, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._symbols: defaultdict[Symbol, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._bound: dict[int, tuple[object, int, bool]] = {}
        self._values: Values | None = None  # stands for the frame that is bound, whose memory must not be kept
        self._grids: dict[tuple[Expr, ...], int] = {}  # launches share a few grids, and each is evaluated once
        self._calls: list[tuple[Step, cl.Kernel | None, int, tuple[int, ...]]] = []
        # A CPU's threads end a tiny kernel before the next is enqueued, and have to be woken again for each.
        tiny = sum(isinstance(step, Launch) and step.global_size == step.local_size for step in steps)
        self._is_held_back = queue.shares_memory and tiny > max(_FEW, len(steps) // 2)
        for step in steps:
            if isinstance(step, Copy) or modules[step.program].images(step.name):
                self._calls.append((step, None, 0, ()))
                continue
            kernel = modules[step.program].new_kernel(step.name)
            for position, arg in enumerate(step.args):
                if isinstance(arg, bytes):
                    _set_scalar(kernel, position, arg)
                else:
                    (self._buffers[arg] if isinstance(arg, int) else self._symbols[arg]).append((kernel, position))
            grid = self._grids.setdefault(step.global_size, len(self._grids))
            self._calls.append((step, kernel, grid, step.local_size))

    def launch(self, frame: Frame) -> Fence:
        before = time.monotonic_ns()
        events: list[cl.Event | None] = []
        queue, compute, launch = self._queue, self._queue.compute, cl.enqueue_nd_range_kernel
        self.bind(frame)
        try:
            grids = [grid_of(sizes, frame.values) for sizes in self._grids]
            with queue.held_back() if self._is_held_back else _AT_ONCE:
                for step, kernel, number, group in self._calls:
                    if kernel is None:
                        events.append(enqueue_step(queue, step, self._modules, frame))
                    elif grid := grids[number]:
                        queue.last_event = event = launch(compute, kernel, grid, group)
                        events.append(event)
                    else:
                        events.append(None)
        except (cl.Error, ValueError) as error:
            raise translate(error, "a replay") from None
        return Fence(queue, events, before)

    def bind(self, frame: Frame) -> None:
        """Sets the kernels' arguments, unless they are this frame's already."""
        if frame.values is not self._values:
            self._values = None
            try:
                self._set_arguments(frame)
            except (cl.Error, ValueError) as error:
                raise translate(error, "a replay") from None
            self._values = frame.values

    def _set_arguments(self, frame: Frame) -> None:
        memories, offsets, bound = frame.memories, frame.offsets, self._bound
        split = _in_sub_buffers(frame, self._buffers)
        for slot, uses in self._buffers.items():
            identity = memories[slot].identity
            if bound.get(slot) != (place := (identity, offsets[slot], identity in split)):
                argument = _argument(frame, slot, split)
                for kernel, position in uses:
                    kernel.set_arg(position, argument)
                bound[slot] = place
        for symbol, uses in self._symbols.items():
            data = symbol.resolve(frame.values).tobytes()
            for kernel, position in uses:
                _set_scalar(kernel, position, data)


def _set_scalar(kernel: cl.Kernel, position: int, data: bytes) -> None:
    # `set_arg` finds out that it has a scalar by catching C++ exceptions, which takes 20 times as long.
    kernel._set_arg_buf(position, data)  # type: ignore[attr-defined]


def _in_sub_buffers(frame: Frame, slots: Iterable[int]) -> set[object]:
    """The memories that are passed as sub-buffers. To use a buffer along with a sub-buffer of it is undefined."""
    return {frame.memories[slot].identity for slot in slots if frame.offsets[slot]} if any(frame.offsets) else set()


def _argument(frame: Frame, slot: int, split: set[object]) -> cl.Buffer | None:
    memory: Memory = frame.memories[slot]
    return memory.sub_buffer(frame.offsets[slot], frame.sizes[slot]) if memory.identity in split else memory.buffer


def _enqueue_kernel(queue: Queue, kernel: cl.Kernel, grid: tuple[int, ...], group: tuple[int, ...]) -> cl.Event:
    """A kernel's own limit is asked for only after a refusal, since NVIDIA's driver runs larger groups than it says."""
    try:
        return cl.enqueue_nd_range_kernel(queue.compute, kernel, grid, group)
    except cl.Error as error:
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.compute.device)
        if math.prod(group) <= limit:
            raise
        raise ValueError(f"it takes work-groups of up to {limit} on this device, not {group} ({error})") from None


def _enqueue_copy(queue: Queue, step: Copy, frame: Frame) -> cl.Event | None:
    if size := length(step.size, frame.values, min(frame.sizes[step.dst], frame.sizes[step.src])):
        target: Memory = frame.memories[step.dst]
        queue.last_event = target.enqueue_copy(
            queue.compute, frame.offsets[step.dst], frame.memories[step.src], frame.offsets[step.src], size
        )
        return queue.last_event
    return None
