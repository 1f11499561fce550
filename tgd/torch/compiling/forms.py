"""The ways in which a graph is run: op by op, or as one recipe. `varying.py` has one more."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch

from tgd.client.cluster import Device
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import Number
from tgd.torch.compiling.graphs import Graph, axis_order
from tgd.torch.compiling.packing import split
from tgd.torch.lazy import seeds
from tgd.torch.lazy.memory import Memory, memory_of, window_on
from tgd.torch.lazy.recipes import Layout, Recipe
from tgd.torch.lazy.tape import COMPILED, Tape
from tgd.torch.lazy.templates import Context, Template, placeholder
from tgd.torch.lazy.tracing import compact_strides, trace
from tgd.torch.lazy.types import torch_device
from tgd.torch.lazy.windows import Window, dense_strides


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
    windows: list[Window] = []
    starts: list[int] = []
    for tensor in tensors:
        value = memory_of(tensor).value
        window, own = window_on(tensor, value, can_move and type(value.source) is Buffer)
        windows.append(window)
        starts += own
    return windows, starts


class Compiled:
    def __init__(
        self, call: Call, template: Template, windows: Sequence[Window], made: Sequence[Layout], fixed: Collection[int]
    ) -> None:
        self._recipe, self._packer = Recipe(COMPILED, template, windows, made, is_random=template.is_random), None
        if found := split(self._recipe, [at for at, position in enumerate(call.tensors) if position in fixed]):
            self._recipe, self._packer, self._packed_from = found

    def record(self, call: Call, memories: list[Memory], numbers: Sequence[Number]) -> list[torch.Tensor]:
        tape = Tape.of(call.home)
        if self._packer:
            memories += self._packer.packed(tape, [memories[at] for at in self._packed_from])
        key = [seeds.next_key()] if self._recipe.is_random else []
        return tape.record(self._recipe, memories, [*numbers, *key], call.needs_gradient)


class FixedSizes(Compiled):
    def __init__(self, call: Call, fixed: Collection[int]) -> None:
        windows, _ = windows_of(call.tensors.values(), can_move=True)
        inputs = {
            at: placeholder(window.shape, window.dtype, memory_of(tensor).value.device)
            for (at, tensor), window in zip(call.tensors.items(), windows)
        }
        context, args = Context(call.home), [inputs.get(at, arg) for at, arg in enumerate(call.args)]
        strides = {id(tensor): window.strides for tensor, window in zip(inputs.values(), windows)}
        results, self._numbers = trace(context, call.graph.run, [args, torch_device(call.home)], {}, strides).result
        made = [layout_for(node.meta["val"], x.shape, x.device) for node, x in zip(call.graph.results, results)]
        super().__init__(call, Template(list(inputs.values()), results, context.checks), windows, made, fixed)

    def run(self, call: Call) -> tuple[Sequence[torch.Tensor], Sequence[Any]]:
        _, starts = windows_of(call.tensors.values(), can_move=True)
        return self.record(call, list(map(memory_of, call.tensors.values())), starts), self._numbers


def layout_for(example: torch.Tensor, shape: Sequence[Any], device: Device) -> Layout:
    """With the strides that the rest of the program was traced for."""
    shape = tuple(map(int, shape))
    is_fixed = not any(isinstance(size, torch.SymInt) for size in (*example.shape, *example.stride()))
    strides = compact_strides(shape, example.stride()) if is_fixed else dense_strides(shape, axis_order(example))
    return Layout(shape, strides, example.dtype, device)
