"""The form of a graph that serves a range of sizes.

A tensor whose size varies goes in and comes out flat, at the start of memory that has room for the largest. No kernel
around the graph depends on the sizes either.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from tgd.client.cluster import Cluster
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape
from tgd.compiler.sizes import capacity, product
from tgd.runtime import dtypes
from tgd.runtime.items import ExecItem
from tgd.torch.compiling import sizes
from tgd.torch.compiling.forms import Call, Compiled, layout_for
from tgd.torch.compiling.graphs import axis_order
from tgd.torch.lazy.memory import Memory, Value, memory_of, new_tensor, size_of, window_on
from tgd.torch.lazy.programs import size_in
from tgd.torch.lazy.recipes import Layout
from tgd.torch.lazy.tape import COMPILED, Tape, buffer_of
from tgd.torch.lazy.templates import Context, Slot, Template, placeholder
from tgd.torch.lazy.types import torch_type
from tgd.torch.lazy.windows import Window, is_dense, outermost_first, window_of

# How an operand is read: through a window if its sizes are fixed, by the order of its axes if it is dense, and else by
# strides that each call gives, from memory with room for so many elements.
Reading = Window | tuple[int, ...] | int


def readings_of(call: Call) -> tuple[Reading, ...]:
    def reading(at: int, tensor: torch.Tensor) -> Reading:
        value = memory_of(tensor).value
        if not any(isinstance(size, torch.SymInt) for size in call.graph.inputs[at].meta["val"].shape):
            return window_on(tensor, value)[0]
        if is_dense(tensor.shape, tensor.stride()) and not tensor.storage_offset():
            return tuple(outermost_first(tensor.stride()))
        return sizes.range_of(max(value.size // tensor.itemsize, 2))[1]

    return tuple(itertools.starmap(reading, call.tensors.items()))


class VaryingSizes(Compiled):
    """A call's numbers are its sizes, then the offsets and strides of its operands that need them, and then floats."""

    def __init__(self, call: Call, fixed: Collection[int]) -> None:
        graph, values = call.graph, sizes.symbols_of(call.graph, call.args)
        slots = map(Slot, itertools.count())
        variables = {symbol: size_in(next(slots), *sizes.range_of(value)) for symbol, value in values.items()}
        symbols = {symbol: size if size.lo < size.hi else size.lo for symbol, size in variables.items()}
        context, inputs, operands = Context(call.home), [], {}
        self._readings, self._windows = readings_of(call), []
        for (at, tensor), reading in zip(call.tensors.items(), self._readings):
            shape, device = sizes.shape_of(graph.inputs[at].meta["val"], symbols), memory_of(tensor).value.device
            if not isinstance(window := reading, Window):
                count = reading if isinstance(reading, int) else capacity(shape)
                window, _ = window_of((count,), (1,), 0, tensor.dtype, count * tensor.itemsize, False)
            self._windows.append(window)
            inputs.append(given := placeholder(window.shape, window.dtype, device))
            operands[graph.inputs[at]] = _read(context.expecting((), device), given, shape, reading, slots)
        results, self._floats = sizes.lowered(graph, context, operands, symbols, slots)
        outputs, made = [], []
        for node, result in zip(graph.results, results):
            outputs.append(result.permute(axis_order(node.meta["val"]))._reshaped(product(result.shape)))
            made.append(Layout((capacity(result.shape),), (1,), torch_type(result.dtype), result.device))
        # These raise now if they need a size that the graph is not given.
        sizes.floats_of(graph, call.args, self._floats, values)
        for node in graph.numbers:
            sizes.evaluate(node.meta["val"], values)
        super().__init__(call, Template(inputs, outputs, context.checks), self._windows, made, fixed)

    def run(self, call: Call) -> tuple[Sequence[torch.Tensor], Sequence[Any]]:
        graph, tape, values = call.graph, Tape.of(call.home), sizes.symbols_of(call.graph, call.args)
        tape.flush()  # or the graph would have work of fixed sizes in it
        memories, numbers = [], list(values.values())
        for tensor, reading, window in zip(call.tensors.values(), self._readings, self._windows):
            memory, room = memory_of(tensor), window.elements * tensor.itemsize
            memories.append(memory if isinstance(reading, Window) else _with_room(memory.value, room))
            numbers += [tensor.storage_offset(), *tensor.stride()] if isinstance(reading, int) else []
        made = self.record(call, memories, [*numbers, *sizes.floats_of(graph, call.args, self._floats, values)])
        tape.flush()
        results = []
        for node, flat in zip(graph.results, made):
            whole = memory_of(flat).value
            layout = layout_for(node.meta["val"], sizes.shape_of(node.meta["val"], values), whole.device)
            part = buffer_of(whole).view(0, size) if (size := size_of(layout)) else None
            results.append(new_tensor(layout, Memory(Value(whole.device, size, part))))
        return results, [sizes.evaluate(node.meta["val"], values) for node in graph.numbers]


def _read(context: Context, flat: Tensor, shape: Shape, reading: Reading, slots: Iterator[Slot]) -> Tensor:
    if isinstance(reading, Window):
        return flat
    if isinstance(reading, tuple):
        lying = flat._slice(flat._range_along(0, 0, product(shape)))._reshaped(*(shape[axis] for axis in reading))
        return lying.permute([*map(reading.index, range(len(shape)))])
    places = context.tensor(next(slots), dtypes.int64)
    for size in shape:
        places = places.unsqueeze(-1) + flat._iota(size, flat.device).long() * context.tensor(next(slots), dtypes.int64)
    return flat._reshaped(*[1] * (len(shape) - 1), flat.shape[0])._apply(Op.GATHER, len(shape) - 1, places._node)


def _with_room(value: Value, room: int) -> Memory:
    if value.source is None:
        return Memory(Value(value.device, room))
    buffer = buffer_of(value)
    if (whole := buffer.base or buffer).size < room:
        whole = value.device.alloc(room, COMPILED)
        Cluster.of(value.device).run([ExecItem.copy(whole.view(0, buffer.size), buffer)])
    return Memory(Value(value.device, room, whole))
