"""A captured call: a plan, what has to be true for it to serve another call, and what it does to tensors outside."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

from tgd.client.cluster.host_graph import UnchangingBindings
from tgd.client.jit.precomputed import Precomputed, bring_up_to_date
from tgd.client.jit.pytrees import Leaf, rebuild
from tgd.client.jit.static_inputs import StaticInputs
from tgd.client.jit.tracer import Argument, Draw, GradientOf, Route, kind_of
from tgd.client.lazy.nodes import as_lazy
from tgd.client.lazy.plans import Plan, bound_to, value_of
from tgd.client.lazy.seeds import random_state
from tgd.client.lazy.values import Detached, buffers_of, is_computed, mark, reshaped, send_unsent, stored
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Home, Lineage
from tgd.compiler.ir.uop import Shape, UOp, substitute
from tgd.compiler.schedule.compile import Slot
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.sizes import is_static, map_sizes, tidy
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import DType, Number
from tgd.runtime.expr import Expr, evaluate

_MAX_PREFETCHED = 16
_CROSSES_CAPTURE = Detached(Lineage.CAPTURED)


Tensors: TypeAlias = dict[int, Tensor]  # a call's, by the numbers of their Refs


class _Found(Tensors):
    """A static input is looked up only if it is needed."""

    def __init__(self, references: dict[int, Any]) -> None:
        self._references = references

    def __missing__(self, number: int) -> Tensor:
        tensor: Tensor = self._references[number]()
        return tensor


class Input(NamedTuple):
    routes: tuple[Route, ...]
    kind: object  # None for an argument, whose kind is a part of the cache's key
    had_no_grad: bool
    slot: Slot | None  # None where the graph does not use its value
    is_overwritten: bool


class Value(NamedTuple):
    """Where a tensor's value is after a replay."""

    slot: Slot
    stored_shape: Shape
    shape: Shape
    device: Home | None
    dtype: DType
    had_gradient: bool


class Ref:
    """One of the call's tensors: its inputs are numbered first, and then those that it makes."""

    def __init__(self, number: int) -> None:
        self.number = number


class Effect(NamedTuple):
    """The state that a tensor is left in."""

    tensor: int
    value: Value | None  # None if it is unchanged
    requires_grad: bool | None
    sets_grad: bool
    grad: int | None


@dataclass
class CapturedGraph:
    plan: Plan | None  # None if the call computes no tensors
    inputs: list[Input]
    constants: dict[Slot, UOp]
    precomputed: dict[Slot, Precomputed]
    fresh: list[Buffer]  # the results and the temporaries that need a new buffer at each replay
    arguments: dict[str, UOp]  # the scalars and variables that change between replays
    guards: list[tuple[Expr, str, type[Exception]]]
    draws: int
    made: int  # how many tensors it makes
    effects: list[Effect]
    result: Any  # with a Ref for each tensor
    prefetched: list[Buffer]

    def __post_init__(self) -> None:
        results = {buffer for effect in self.effects if effect.value for buffer in effect.value.slot.buffers}
        # A sharded value may keep its buffers on some devices, and get new ones on the others.
        outputs = {source.slot for source in self.inputs if source.slot and results.intersection(source.slot.buffers)}
        # An input is static if it is only closed over, and the call leaves its node as it is.
        is_static_input = [
            len(routes) == 1 and isinstance(routes[0], weakref.ref) and not had_no_grad and slot not in outputs
            for routes, _, had_no_grad, slot, _ in self.inputs
        ]
        self._static = list(compress(enumerate(self.inputs), is_static_input))
        self._others = [(at, source) for at, source in enumerate(self.inputs) if not is_static_input[at]]
        self._references: dict[int, Any] = {at: source.routes[0] for at, source in self._static}
        self._overwritten = [at for at, source in enumerate(self.inputs) if source.is_overwritten]
        self._static_inputs: StaticInputs | None = None

    def find(self, leaves: Sequence[Leaf]) -> Tensors | None:
        """The call's input tensors, or None if the graph was captured under conditions that no longer hold."""
        cached, tensors = self._static_inputs, _Found(self._references)
        known = cached.ids if cached and cached.unchanging else None
        to_check = self._static + self._others if known is None else self._others
        for at, source in to_check:
            if (tensor := _follow(source.routes[0], leaves, tensors)) is None or id(tensor) in (known or ()):
                return None
            tensors[at] = tensor
        for at, (routes, kind, had_no_grad, _, _) in to_check:
            tensor = tensors[at]
            if (had_no_grad and tensor._grad is not None) or (kind is not None and kind_of(tensor) != kind):
                return None
            if len(routes) > 1 and any(_follow(route, leaves, tensors) is not tensor for route in routes):
                return None
        return tensors if len(set(map(id, tensors.values()))) == len(tensors) else None

    def replay(self, tensors: Tensors, bound: dict[UOp, UOp], escaped: dict[int, Tensor] | None = None) -> Any:
        """`bound` maps the stand-ins of variables to the call's own. `escaped` serve as tensors that it makes."""
        given = {stand_in.arg.name: value_of(variable) for stand_in, variable in bound.items()}
        for size, complaint, error in self.guards:
            if evaluate(size, given) < 0:
                raise error(f"{complaint}, with {', '.join(map(str, bound.values()))}")
        keys = [random_state().next_key() for _ in range(self.draws)]
        values: dict[str, Number] = {
            name: keys[node.arg.number] if isinstance(node.arg, Draw) else given[node.arg.name]
            for name, node in self.arguments.items()
        }
        if self.plan is None:
            return self._finish(tensors, {}, {}, bound, escaped or {})

        def run(plan: Plan = self.plan) -> Any:
            unchanging = self._prepare_inputs(tensors)
            bindings, nodes = self._bind(tensors)
            prefetch = [bindings.get(slot) or unchanging.buffers[slot] for slot in self.prefetched[:_MAX_PREFETCHED]]
            plan.replay(bindings, values, prefetch, unchanging if unchanging.buffers else None)
            return self._finish(tensors, bindings, nodes, bound, escaped or {})

        return self.plan.planner.lock.run(run)  # so a call has all of its effects, or none

    def _prepare_inputs(self, tensors: Tensors) -> UnchangingBindings:
        """Makes all inputs ready, and returns the buffers of the static ones."""
        to_check = (
            self._others if self._static_inputs and self._static_inputs.unchanging else self._others + self._static
        )
        if lazy := [tensors[at] for at, source in to_check if source.slot and not is_computed(tensors[at]._own_node)]:
            Tensor.realize(*lazy)
        for at in self._overwritten:
            tensors[at]._make_private()
        while not (unchanging := self._static_inputs and self._static_inputs.unchanging):
            static = [tensors[at] for at, _ in self._static]
            self._static_inputs = StaticInputs(static, _bindings(_nodes(self._static, tensors)))
        return unchanging

    def _bind(self, tensors: Tensors) -> tuple[dict[Buffer, Buffer], dict[Slot, UOp]]:
        nodes = _nodes(self._others, tensors) | self.constants
        if self.precomputed:
            bring_up_to_date(self.precomputed.values())
            nodes |= {slot: value.node for slot, value in self.precomputed.items()}
        bindings = _bindings(nodes)
        bound_to(self.fresh, bindings)
        return bindings, nodes

    def _finish(
        self,
        tensors: Tensors,
        bindings: dict[Buffer, Buffer],
        nodes: dict[Slot, UOp],
        bound: dict[UOp, UOp],
        escaped: dict[int, Tensor],
    ) -> Any:
        def sized(size: UOp) -> Any:
            return tidy(substitute(size, bound))

        def node_for(value: Value) -> UOp:
            slot, shapes = value.slot, (value.stored_shape, value.shape)
            stored_shape, shape = shapes if is_static(value.shape) else map_sizes(shapes, sized)
            if slot not in nodes:
                nodes[slot] = stored(
                    bound_to(slot.buffers, bindings),
                    stored_shape,
                    value.dtype,
                    value.device,
                    slot.split,
                    is_result=True,
                )
            node = reshaped(nodes[slot], shape)
            return mark(node, _CROSSES_CAPTURE) if value.had_gradient else node

        known = len(self.inputs)
        for number in range(known, known + self.made):
            tensors[number] = escaped.get(number, object.__new__(Tensor))
        for number, value, requires_grad, sets_grad, grad in self.effects:
            tensor = tensors[number]
            if number >= known:
                assert value
                if number in escaped:
                    tensor._own_node.release(tensor)
                tensor._initialize(as_lazy(node_for(value)))
                tensor._requires_grad = requires_grad
                tensor._set_value(tensor._own_node)
            elif value:
                tensor._requires_grad, tensor._assigned_at = requires_grad, None
                tensor._set_value(node_for(value))
            if sets_grad:
                tensor._grad = None if grad is None else tensors[grad]

        def fill(part: Any) -> Any:
            return tensors[part.number] if isinstance(part, Ref) else sized(part) if isinstance(part, UOp) else part

        return fill(self.result) if isinstance(self.result, Ref) else rebuild(self.result, fill)


def _nodes(inputs: list[tuple[int, Input]], tensors: Tensors) -> dict[Slot, UOp]:
    return {source.slot: storage_of(tensors[at]._own_node) for at, source in inputs if source.slot}


def _bindings(nodes: dict[Slot, UOp]) -> dict[Buffer, Buffer]:
    send_unsent(nodes.values())
    return {old: new for slot, node in nodes.items() for old, new in zip(slot.buffers, buffers_of(node))}


def _follow(route: Route, leaves: Sequence[Leaf], tensors: Tensors) -> Any:
    if isinstance(route, Argument):
        return leaves[route.leaf]
    return tensors[route.source]._grad if isinstance(route, GradientOf) else route()
