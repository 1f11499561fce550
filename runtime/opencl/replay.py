"""Puts the steps of a graph on a device's compute queue.

OpenCL 1.2 has no command buffers. The next best thing is a kernel object for each launch that keeps its arguments,
so that a replay sets only those that changed and is otherwise a bare loop of enqueues.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyopencl as cl

from tgd.runtime.errors import DeviceError
from tgd.runtime.expr import Expr, Values, evaluate, length
from tgd.runtime.items import Symbol
from tgd.runtime.opencl.device import Binary, Device, Memory, translate
from tgd.runtime.wire.commands import Copy, Launch

Grid = tuple[int, ...]
_AT_ONCE = contextlib.nullcontext()
_FEW = 16  # launches


class Frame(NamedTuple):
    """What one replay runs on: the memory behind each slot, and the values of the variables."""

    memories: Sequence[Memory]
    offsets: Sequence[int]
    sizes: Sequence[int]
    values: Values  # an object of this frame's own

    def argument(self, slot: int) -> cl.Buffer | None:
        return self.memories[slot].argument(self.offsets[slot], self.sizes[slot])


def enqueue_step(device: Device, step: Launch | Copy, binaries: Mapping[int, Binary], frame: Frame) -> cl.Event | None:
    """Enqueues one step, with nothing prepared. Returns its event, unless it has nothing to do."""
    try:
        if isinstance(step, Copy):
            return _enqueue_copy(device, step, frame)
        kernel = binaries[step.program].shared_kernel(step.name)
        if wrong := binaries[step.program].misfit(step.name, [isinstance(arg, int) for arg in step.args]):
            raise DeviceError(f"cannot launch {step.name}: {wrong}")
        images = {image.position: image for image in binaries[step.program].images(step.name)}
        for position, arg in enumerate(step.args):
            if isinstance(arg, int) and position in images:
                place = frame.memories[arg].buffer, frame.offsets[arg], frame.sizes[arg]
                kernel.set_arg(position, images[position].fill(device.compute, *place))
            elif isinstance(arg, int):
                kernel.set_arg(position, frame.argument(arg))
            else:
                _set_scalar(kernel, position, arg if isinstance(arg, bytes) else arg.resolve(frame.values).tobytes())
        event = None
        if grid := _grid(step.global_size, frame.values):
            device.last_event = event = cl.enqueue_nd_range_kernel(device.compute, kernel, grid, step.local_size)
        for image in images.values():
            device.last_event = image.release(device.compute) or device.last_event
        return event
    except (cl.Error, ValueError) as error:
        raise translate(error, "a copy" if isinstance(step, Copy) else f"kernel {step.name}") from None


class Prepared:
    """Steps that have run once through `enqueue_step`, made ready to run many times."""

    def __init__(self, device: Device, steps: Sequence[Launch | Copy], binaries: Mapping[int, Binary]) -> None:
        self._device = device
        self._binaries = binaries
        self._buffers: defaultdict[int, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._symbols: defaultdict[Symbol, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._bound: dict[int, tuple[int, int]] = {}
        self._values: Values | None = None  # stands for the frame that is bound, whose memory must not be kept
        self._grids: dict[tuple[Expr, ...], int] = {}  # launches share a few grids, and each is evaluated once
        self._calls: list[tuple[Launch | Copy, cl.Kernel | None, int, Grid]] = []
        # A CPU's threads end a tiny kernel before the next is enqueued, and have to be woken again for each.
        tiny = sum(isinstance(step, Launch) and step.global_size == step.local_size for step in steps)
        self._is_held_back = device.shares_memory and tiny > max(_FEW, len(steps) // 2)
        for step in steps:
            if isinstance(step, Copy) or binaries[step.program].images(step.name):
                self._calls.append((step, None, 0, ()))
                continue
            kernel = binaries[step.program].new_kernel(step.name)
            for position, arg in enumerate(step.args):
                if isinstance(arg, bytes):
                    _set_scalar(kernel, position, arg)
                else:
                    (self._buffers[arg] if isinstance(arg, int) else self._symbols[arg]).append((kernel, position))
            grid = self._grids.setdefault(step.global_size, len(self._grids))
            self._calls.append((step, kernel, grid, step.local_size))

    def enqueue(self, frame: Frame) -> list[cl.Event | None]:
        """Returns what `enqueue_step` would for each."""
        events: list[cl.Event | None] = []
        device, queue, launch = self._device, self._device.compute, cl.enqueue_nd_range_kernel
        self.bind(frame)
        try:
            grids = [_grid(sizes, frame.values) for sizes in self._grids]
            with device.held_back() if self._is_held_back else _AT_ONCE:
                for step, kernel, number, group in self._calls:
                    if kernel is None:
                        events.append(enqueue_step(device, step, self._binaries, frame))
                    elif grid := grids[number]:
                        device.last_event = event = launch(queue, kernel, grid, group)
                        events.append(event)
                    else:
                        events.append(None)
        except (cl.Error, ValueError) as error:
            raise translate(error, "a replay") from None
        return events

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
        for slot, uses in self._buffers.items():
            if bound.get(slot) != (place := (memories[slot].serial, offsets[slot])):
                argument = frame.argument(slot)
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


def _grid(sizes: tuple[Expr, ...], values: Values) -> Grid:
    """The global size, or () where there is nothing to launch: OpenCL 1.2 takes that for an error."""
    grid = tuple([evaluate(size, values) for size in sizes])
    if min(grid) < 0:
        raise ValueError(f"the global size {grid} is negative")
    return grid if all(grid) else ()


def _enqueue_copy(device: Device, step: Copy, frame: Frame) -> cl.Event | None:
    if size := length(step.size, frame.values, min(frame.sizes[step.dst], frame.sizes[step.src])):
        device.last_event = frame.memories[step.dst].enqueue_copy(
            device.compute, frame.offsets[step.dst], frame.memories[step.src], frame.offsets[step.src], size
        )
        return device.last_event
    return None
