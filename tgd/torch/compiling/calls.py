"""A call of a compiled graph: its operands go to the device, it takes a form that fits them, and results come back."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tgd.client.cluster import Device
from tgd.client.cluster.connecting import default_device
from tgd.torch.compiling import sizes
from tgd.torch.compiling.forms import FixedSizes, Form, OpByOp, windows_of
from tgd.torch.compiling.graphs import Graph, base_of, is_on_cpu, viewer
from tgd.torch.compiling.varying import VaryingSizes, readings_of
from tgd.torch.compiling.weights import copy_of
from tgd.torch.device.dispatch import keep_backward_on_this_thread
from tgd.torch.lazy.memory import memory_of
from tgd.torch.lazy.tracing import NeedsValue
from tgd.torch.lazy.transfers import downloaded, uploaded
from tgd.torch.lazy.types import NAME, Unsupported

_OWN_SHAPES = 2  # that get forms of their own, which are the fastest, before a graph's sizes count as varying
_MAX_FORMS = 64


@dataclass
class _Call:
    graph: Graph
    args: Sequence[Any]
    tensors: dict[int, torch.Tensor]
    home: Device
    needs_gradient: bool


class CompiledGraph:
    """`weights` are the positions of the inputs that stay from call to call, and `fixed` of those to be packed.

    The outputs from `saved_from` on are only for the backward pass, and stay on the device.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        weights: frozenset[int] = frozenset(),
        fixed: frozenset[int] = frozenset(),
        saved_from: int | None = None,
    ) -> None:
        self._boxed_call = True  # PyTorch then passes the arguments as a list, which may be emptied
        self._graph = graph = Graph(module)
        self._weights, self._fixed, self._has_backward = weights, fixed, saved_from is not None
        self._returned = [is_on_cpu(output) for output in graph.outputs[:saved_from]]
        bases = {base_of(output) for output, is_returned in zip(graph.outputs, self._returned) if is_returned}
        self._downloads = [at for at, node in enumerate(graph.results) if node in bases]
        self._forms: dict[object, Form | None] = {}
        self._shapes: set[object] = set()

    def __call__(self, given: list[Any]) -> list[Any]:
        graph, args = self._graph, list(given)
        given.clear()
        ours = (
            memory_of(arg).value.device for arg in args if isinstance(arg, torch.Tensor) and arg.device.type == NAME
        )
        home = next(ours, None) or default_device()
        tensors = {at: self._sent(at, arg, home) for at, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
        call = _Call(graph, [tensors.get(at, arg) for at, arg in enumerate(args)], tensors, home, self._has_backward)
        if self._has_backward:
            keep_backward_on_this_thread()
        try:
            form = self._form(call)
        except Unsupported:  # run like this, the operator says what it lacks, or falls back to the CPU if it may
            form = OpByOp()
        results, numbers = form.run(call)
        known = dict(zip(graph.numbers, numbers))
        on_device = viewer(known | dict(zip(graph.inputs, call.args)) | dict(zip(graph.results, results)))
        copies = downloaded([results[at] for at in self._downloads])
        on_cpu = viewer(
            known | dict(zip(graph.inputs, args)) | {graph.results[at]: x for at, x in zip(self._downloads, copies)}
        )
        returned = [
            on_cpu(output).cpu() if is_returned else on_device(output)
            for output, is_returned in zip(graph.outputs, self._returned)
        ]
        return returned + list(map(on_device, graph.outputs[len(returned) :]))

    def _sent(self, at: int, tensor: torch.Tensor, home: Device) -> torch.Tensor:
        if not tensor.is_cpu:
            if tensor.device.type != NAME:
                raise ValueError(f'the backend "tgd" takes tensors on the CPU or on tgd, not on {tensor.device}')
            return tensor
        if self._graph.uses_strides:
            whole = uploaded(tensor.new_empty(0).set_(tensor.untyped_storage()), home)
            return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return copy_of(tensor, home, self._has_backward) if at in self._weights else uploaded(tensor, home)

    def _form(self, call: _Call) -> Form:
        if self._graph.uses_strides:
            return OpByOp()
        devices = call.home, *(memory_of(tensor).value.device for tensor in call.tensors.values())
        others = tuple(arg for at, arg in enumerate(call.args) if at not in call.tensors)
        key = devices, others, tuple(windows_of(call.tensors.values(), can_move=True)[0])
        if form := self._forms.get(key):
            return form
        symbols = sizes.symbols_of(self._graph, call.args)
        if len(self._shapes) < _OWN_SHAPES:
            self._shapes.add(tuple(symbols.values()))
        if tuple(symbols.values()) not in self._shapes and (form := self._for_range(call, devices, symbols)):
            return form
        try:
            form = FixedSizes(call, self._fixed)
        except NeedsValue:
            form = OpByOp()
        self._keep(key, form)
        return form

    def _for_range(self, call: _Call, devices: object, symbols: dict[Any, int]) -> Form | None:
        key = devices, tuple(map(sizes.range_of, symbols.values())), readings_of(call), VaryingSizes
        if key not in self._forms:
            form = None
            with contextlib.suppress(Unsupported, NeedsValue, ValueError, TypeError):  # it needs fixed sizes
                form = VaryingSizes(call, self._fixed)
            self._keep(key, form)
        return self._forms.get(key)

    def _keep(self, key: object, form: Form | None) -> None:
        self._forms = dict([*self._forms.items(), (key, form)][-_MAX_FORMS:])
