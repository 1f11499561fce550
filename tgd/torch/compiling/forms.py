"""The ways in which a graph is run: as one recipe for fixed sizes, as one for a range of sizes, or op by op."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch

from tgd.client.cluster import Cluster, Device
from tgd.client.tensor import Tensor
from tgd.compiler.sizes import capacity, is_static, product
from tgd.runtime.buffer import Buffer
from tgd.runtime.items import ExecItem
from tgd.torch.compiling import sizes
from tgd.torch.compiling.graphs import Graph
from tgd.torch.compiling.packing import split
from tgd.torch.lazy import seeds
from tgd.torch.lazy.memory import Memory, Value, memory_of, new_tensor, size_of, window_on
from tgd.torch.lazy.programs import size_in
from tgd.torch.lazy.recipes import Layout, Recipe
from tgd.torch.lazy.tape import Tape, buffer_of
from tgd.torch.lazy.templates import Context, Slot, Template, placeholder
from tgd.torch.lazy.tracing import compact_strides, trace
from tgd.torch.lazy.types import tgd_type, torch_device, torch_type
from tgd.torch.lazy.windows import Cut, Window, dense_strides, outermost_first

_NAME = "torch.compile"


class Call(Protocol):
    """The graph's arguments, with the tensors on the device."""

    graph: Graph
    args: Sequence[Any]
    tensors: dict[int, torch.Tensor]  # by position
    home: Device
    needs_gradient: bool


class Form(Protocol):
    def run(self, call: Call) -> tuple[Sequence[torch.Tensor], Sequence[Any]]:
        """The graph's results and numbers."""


class OpByOp:
    """For a graph that reads values, as `torch.cond` does."""

    def run(self, call: Call) -> tuple[Sequence[torch.Tensor], Sequence[Any]]:
        with torch.no_grad():
            return call.graph.run(call.args, torch_device(call.home))


def windows_of(tensors: Collection[torch.Tensor], can_move: bool) -> tuple[list[Window], list[int]]:
    windows, starts = [], []
    for tensor in tensors:
        value = memory_of(tensor).value
        window, own = window_on(tensor, value, can_move and type(value.source) is Buffer)
        windows.append(window)
        starts += own
    return windows, starts


class _Compiled:
    def __init__(self, call: Call, template: Template, windows: Sequence[Window], made: Sequence[Layout], fixed: Collection[int]) -> None:
        self._recipe, self._packer = Recipe(_NAME, template, windows, made, is_random=template.is_random), None
        if found := split(self._recipe, [at for at, position in enumerate(call.tensors) if position in fixed]):
            self._recipe, self._packer, self._packed_from = found

    def _record(self, call: Call, memories: list[Memory], numbers: list[int]) -> list[torch.Tensor]:
        tape = Tape.of(call.home)
        if self._packer:
            memories += self._packer.packed(tape, [memories[at] for at in self._packed_from])
        key = [seeds.next_key()] if self._recipe.is_random else []
        tape.flush_if_pending(self._recipe)
        return tape.record(self._recipe, memories, numbers + key, call.needs_gradient)


class FixedSizes(_Compiled):
    def __init__(self, call: Call, fixed: Collection[int]) -> None:
        windows, _ = windows_of(call.tensors.values(), can_move=True)
        inputs = {
            at: placeholder(window.shape, window.dtype, memory_of(tensor).value.device)
            for (at, tensor), window in zip(call.tensors.items(), windows)
        }
        context, args = Context(call.home), [inputs.get(at, arg) for at, arg in enumerate(call.args)]
        strides = {id(tensor): window.strides for tensor, window in zip(inputs.values(), windows)}
        results, self._numbers = trace(context, call.graph.run, [args, torch_device(call.home)], {}, strides).result
        made = [_layout(node.meta["val"], x.shape, x.device) for node, x in zip(call.graph.results, results)]
        super().__init__(call, Template(list(inputs.values()), results, context.checks), windows, made, fixed)

    def run(self, call: Call) -> tuple[Sequence[torch.Tensor], Sequence[Any]]:
        _, starts = windows_of(call.tensors.values(), can_move=True)
        return self._record(call, list(map(memory_of, call.tensors.values())), starts), self._numbers


class VaryingSizes(_Compiled):
    """A tensor whose size varies goes in and comes out flat, at the start of memory that has room for the largest."""

    def __init__(self, call: Call, fixed: Collection[int]) -> None:
        graph, values = call.graph, sizes.symbols_of(call.graph, call.args)
        self._symbols = list(values)
        symbols = {
            symbol: size_in(Slot(at), *sizes.range_of(value)) if value > 1 else value
            for at, (symbol, value) in enumerate(values.items())
        }
        context, inputs, windows, operands = Context(call.home), [], [], {}
        self._rooms: dict[int, int] = {}  # the bytes for each operand whose size varies
        for number, (at, tensor) in enumerate(call.tensors.items()):
            shape, value = sizes.shape_of(graph.inputs[at].meta["val"], symbols), memory_of(tensor).value
            if is_static(shape):
                windows.append(window_on(tensor, value)[0])
                inputs.append(operand := placeholder(shape, windows[-1].dtype, value.device))
            else:
                count = capacity(shape)
                self._rooms[number] = count * tensor.itemsize
                windows.append(Window(tgd_type(tensor.dtype), count, (count,), (1,), (Cut(count, 0, 1, count),)))
                inputs.append(flat := placeholder((count,), windows[-1].dtype, value.device))
                operand = flat._slice(flat._range_along(0, 0, product(shape)))._reshaped(*shape)
            operands[graph.inputs[at]] = operand
        outputs, made = [], []
        for node, result in zip(graph.results, sizes.lowered(graph, context, operands, symbols)):
            outputs.append(_flat(result, _order(node.meta["val"])))
            made.append(Layout((capacity(result.shape),), (1,), torch_type(result.dtype), result.device))
        for node in graph.numbers:
            sizes.evaluate(node.meta["val"], values)
        super().__init__(call, Template(inputs, outputs, context.checks), windows, made, fixed)

    def run(self, call: Call) -> tuple[Sequence[torch.Tensor], Sequence[Any]]:
        graph, tape, values = call.graph, Tape.of(call.home), sizes.symbols_of(call.graph, call.args)
        tensors = [_alone(x) if at in self._rooms else x for at, x in enumerate(call.tensors.values())]
        tape.flush()  # or the graph would have work of fixed sizes in it
        memories = list(map(memory_of, tensors))
        for at, room in self._rooms.items():
            memories[at] = _with_room(memories[at].value, room)
        made = self._record(call, memories, [values[symbol] for symbol in self._symbols])
        tape.flush()
        results = []
        for node, flat in zip(graph.results, made):
            value = memory_of(flat).value
            layout = _layout(node.meta["val"], sizes.shape_of(node.meta["val"], values), value.device)
            size = size_of(layout)
            results.append(new_tensor(layout, Memory(Value(value.device, size, size and buffer_of(value).view(0, size) or None))))
        return results, [sizes.evaluate(node.meta["val"], values) for node in graph.numbers]


def _flat(result: Tensor, order: Sequence[int]) -> Tensor:
    return result.permute(order)._reshaped(product(result.shape))


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, at the start of its memory."""
    is_alone = tensor.is_contiguous() and not tensor.storage_offset()
    return tensor if is_alone else tensor.detach().clone(memory_format=torch.contiguous_format)


def _with_room(value: Value, room: int) -> Memory:
    if value.source is None:
        return Memory(Value(value.device, room))
    buffer = buffer_of(value)
    if (whole := buffer.base or buffer).size < room:
        whole = value.device.alloc(room, _NAME)
        Cluster.of(value.device).run([ExecItem.copy(whole.view(0, buffer.size), buffer)])
    return Memory(Value(value.device, room, whole))


def _order(example: torch.Tensor) -> list[int]:
    strides = [size.node.hint if isinstance(size, torch.SymInt) else size for size in example.stride()]
    return outermost_first(strides)


def _layout(example: torch.Tensor, shape: Sequence[Any], device: Device) -> Layout:
    """With the strides that the rest of the program was traced for."""
    shape = tuple(map(int, shape))
    is_fixed = not any(isinstance(size, torch.SymInt) for size in (*example.shape, *example.stride()))
    strides = compact_strides(shape, example.stride()) if is_fixed else dense_strides(shape, _order(example))
    return Layout(shape, strides, example.dtype, device)
