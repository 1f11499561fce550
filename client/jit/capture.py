"""Runs a function once on stand-ins, and compiles what it did."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tgd.client.cluster.connections.signals import handlers_outside
from tgd.client.jit.atomic_updates import make_updates_atomic
from tgd.client.jit.precomputed import Precomputed
from tgd.client.jit.pytrees import Leaf, describe, rebuild
from tgd.client.jit.replay import CapturedGraph, Effect, Input, Ref, Value
from tgd.client.jit.splitting import split
from tgd.client.jit.tracer import Argument, CallTracer, Draw, GradientOf, Source, Variables
from tgd.client.lazy.nodes import as_lazy
from tgd.client.lazy.plans import Plan, Planner, to_read, value_of
from tgd.client.lazy.tracing import TRACER
from tgd.client.lazy.values import devices_of
from tgd.client.tensor import Tensor
from tgd.client.tensor.base import UNREAD
from tgd.compiler.ir.ops import Lineage, Op
from tgd.compiler.ir.uop import UOp, as_index, substitute
from tgd.compiler.schedule.compile import Schedule, Slot
from tgd.compiler.schedule.structure import flatten, storage_of
from tgd.compiler.sizes import variables
from tgd.runtime.buffer import Buffer
from tgd.runtime.errors import CaptureError


class Capture(NamedTuple):
    captured: CapturedGraph
    tensors: list[Tensor]  # the inputs of this first call
    escaped: dict[int, Tensor]  # made by the function, and kept somewhere: the graph then serves this call alone


@dataclass
class _Final:
    """A tensor as the function left it."""

    node: UOp
    requires_grad: bool | None
    sets_grad: bool = False
    grad: int | None = None


class _Outcome:
    """Numbers the tensors that outlast the call, and notes their state without keeping them alive."""

    def __init__(self, tracer: CallTracer) -> None:
        self.finals: list[_Final] = []
        self._numbers: dict[int, int] = {}
        self._tracer = tracer

    def add_inputs(self) -> None:
        """Looking at a gradient can reach one more input, so they are all found before any is numbered."""
        tracer = self._tracer
        for stand_in in tracer.stand_ins:
            if isinstance(stand_in._grad, Tensor):
                stand_in._grad = stand_in._grad._own()
        for stand_in in tracer.stand_ins:
            self._note(stand_in)
        for stand_in, source, final in zip(tracer.stand_ins, tracer.sources, self.finals):
            if stand_in._grad is not source.first_grad:
                self._note_grad(stand_in, final)
            source.first_grad = stand_in._grad = None

    def number(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._note_grad(tensor, self._note(tensor))
        return self._numbers[id(tensor)]

    def _note(self, tensor: Tensor) -> _Final:
        self._numbers[id(tensor)] = len(self.finals)
        self.finals.append(_Final(tensor._own_node, tensor._requires_grad))
        return self.finals[-1]

    def _note_grad(self, tensor: Tensor, final: _Final) -> None:
        grad = tensor._grad
        final.sets_grad, final.grad = True, None if grad is None or grad is UNREAD else self.number(grad)


def capture(
    function: Callable[..., Any],
    name: str,
    call: tuple[Any, Any],
    leaves: list[Leaf],
    sizes: Variables,
    precompute: bool,
) -> Capture:
    tracer = CallTracer(name, sizes)
    outcome = _Outcome(tracer)
    with handlers_outside():
        token = TRACER.set(tracer)
        try:
            template = _trace(function, call, leaves, tracer, sizes, outcome)
            if tracer.thread_error:
                raise tracer.thread_error
        except BaseException as error:
            tracer.abandon()
            if tracer.thread_error and tracer.thread_error is not error and isinstance(error, Exception):
                raise tracer.thread_error from error
            raise
        finally:
            TRACER.reset(token)
            tracer.is_over = True
    count = len(tracer.sources)
    tracer.stand_ins.clear()
    escaped: dict[int, Tensor] = {}
    if any(ref() is not None for ref in tracer.created):
        gc.collect()
    for tensor in [tensor for ref in tracer.created if (tensor := ref()) is not None]:
        if (number := outcome.number(tensor)) < count:
            # It keeps an argument, and has the stand-in. That becomes a tensor of the same value.
            outcome.finals.append(replace(outcome.finals[number], sets_grad=False))
            number = len(outcome.finals) - 1
        escaped[number] = tensor
    return Capture(_compile(tracer, outcome.finals, template, precompute), tracer.originals, escaped)


def _trace(
    function: Callable[..., Any],
    call: tuple[Any, Any],
    leaves: list[Leaf],
    tracer: CallTracer,
    sizes: Variables,
    outcome: _Outcome,
) -> Any:
    """The function's result, with a Ref for each tensor. Nothing here holds the tensors once it returns."""
    stand_ins = {
        id(leaf): sizes.unbind(leaf) if isinstance(leaf, UOp) else tracer.reach(leaf, Argument(at))
        for at, leaf in enumerate(leaves)
    }
    args, kwargs = given = rebuild(call, lambda part: stand_ins.get(id(part), part))
    before = _snapshot(given)
    result = function(*args, **kwargs)
    if _snapshot(given) != before:
        raise tracer.refuse("changes a list, a dict or a dataclass among its arguments")
    others: list[Any] = []
    rebuild(result, lambda part: isinstance(part, set | frozenset) or describe(part, [], others))
    if strange := [other for other in others if type(other).__module__.partition(".")[0] != "tgd"]:
        raise tracer.refuse(f"returns a {type(strange[0]).__name__} rather than tensors, lists, dicts or dataclasses")
    result = rebuild(result, lambda part: part._own() if isinstance(part, Tensor) else part)
    outcome.add_inputs()
    return rebuild(result, lambda part: Ref(outcome.number(part)) if isinstance(part, Tensor) else part)


def _snapshot(tree: Any) -> object:
    leaves: list[Leaf] = []
    return describe(tree, leaves, []), list(map(id, leaves))


def _compile(tracer: CallTracer, finals: list[_Final], template: Any, precompute: bool) -> CapturedGraph:
    sources = tracer.sources
    changed = {
        at: final.node for at, final in enumerate(finals) if at >= len(sources) or final.node is not sources[at].start
    }
    planners = {Planner.of(devices_of(root)[0]) for root in changed.values()}
    if len(planners) > 1:
        raise CaptureError(f"{tracer.name} works on several clusters, and one graph can only span one")
    planner = planners.pop() if planners else None
    ahead: dict[UOp, Precomputed] = {}
    if precompute and planner:
        with planner.lock:
            changed, ahead = _split(tracer, changed)
    flat = flatten(roots := list(changed.values()))
    # Only the old value of a tensor that is assigned to can be overwritten.
    given_up = {source.placeholder for at, source in enumerate(sources) if at in changed}
    held = [node for node in flat.positions if node.op is Op.BUFFER and node not in given_up]
    arguments = {name: node for name, node in flat.arguments.items() if _varies(node)}
    fixed = {name: value_of(node) for name, node in flat.arguments.items() if name not in arguments}
    schedule = planner.compile(flat.structure(roots, held)) if planner else Schedule([], {}, {}, [])
    schedule = replace(
        schedule, items=[item.bind({}, fixed) if any(item.variables()) else item for item in schedule.items]
    )
    state: frozenset[Buffer] = frozenset()
    if planner and len(planner.cluster._pool.connections) > 1:
        updates = {source.placeholder: changed[at] for at, source in enumerate(sources) if at in changed}
        schedule, state = make_updates_atomic(schedule, flat, updates, roots)
    everything = schedule.inputs | schedule.results
    slots = {node: everything[at] for node, at in flat.positions.items() if at in everything}
    written = {buffer for slot in schedule.results.values() for buffer in slot.buffers}
    written |= {buffer.base or buffer for item in schedule.items for buffer in item.writes}
    given = {buffer for slot in schedule.inputs.values() for buffer in slot.buffers}
    placeholders = {source.placeholder for source in sources} | ahead.keys()
    returned: list[Any] = []
    rebuild(template, returned.append)
    outputs = [slots[storage_of(changed[p.number])] for p in returned if isinstance(p, Ref) and p.number in changed]
    return CapturedGraph(
        Plan(planner, schedule, state) if planner else None,
        inputs=[_input(source, slots.get(source.placeholder), written) for source in sources],
        constants={
            slot: as_lazy(node).make_read_only()
            for node, slot in slots.items()
            if node.op is Op.BUFFER and node not in placeholders
        },
        precomputed={slots[node]: value for node, value in ahead.items() if node in slots},
        fresh=list(written.union(schedule.temporaries) - given),
        arguments=arguments,
        guards=[(_with_values(size).to_expr(), *refusal) for size, refusal in tracer.guards.items()],
        draws=tracer.draws,
        made=len(finals) - len(sources),
        effects=list(_effects(tracer, finals, changed, slots)),
        result=template,
        prefetched=[buffer for slot in outputs for buffer in to_read(slot.buffers, slot.split)],
    )


def _split(tracer: CallTracer, changed: dict[int, UOp]) -> tuple[dict[int, UOp], dict[UOp, Precomputed]]:
    """A weight is a tensor that the function only closes over, and leaves as it was."""
    weights = {
        source.placeholder: tensor
        for at, (source, tensor) in enumerate(zip(tracer.sources, tracer.originals))
        if at not in changed and not any(isinstance(route, Argument | GradientOf) for route in source.routes)
    }
    inputs = {source.placeholder for source in tracer.sources} - weights.keys()
    roots, ahead = split(list(changed.values()), inputs, weights)
    return dict(zip(changed, roots)), ahead


def _input(source: Source, slot: Slot | None, written: set[Buffer]) -> Input:
    kind = None if isinstance(source.routes[0], Argument) else source.kind
    return Input(
        tuple(source.routes), kind, source.had_no_grad, slot, bool(slot and written.intersection(slot.buffers))
    )


def _effects(
    tracer: CallTracer, finals: list[_Final], changed: dict[int, UOp], slots: dict[UOp, Slot]
) -> Iterator[Effect]:
    for at, final in enumerate(finals):
        node, value = changed.get(at, final.node), None
        if at in changed:
            storage, had_gradient = storage_of(node), node.lineage >= Lineage.CAPTURED and not final.requires_grad
            value = Value(slots[storage], storage.shape, node.shape, node.device, node.dtype, had_gradient)
        if value and at < len(tracer.sources) and value.slot == slots.get(tracer.sources[at].placeholder):
            # In place, its own node holds the new value where it held the old. Nothing is left to do, as a rule.
            start = tracer.sources[at].start
            is_alike = (node.shape, node.lineage) == (start.shape, start.lineage) and not value.had_gradient
            value = None if is_alike and final.requires_grad == tracer.originals[at]._requires_grad else value
        if value or final.sets_grad:
            yield Effect(at, value, final.requires_grad, final.sets_grad, final.grad)


def _varies(argument: UOp) -> bool:
    return isinstance(argument.arg, Draw) or (
        argument.op is Op.VARIABLE and "#" in argument.arg.name and argument.arg.value is None
    )


def _with_values(size: UOp) -> UOp:
    """A variable that the function bound itself is a constant of the graph."""
    return substitute(
        size, {node: as_index(node.arg.value) for node in variables([size]) if node.arg.value is not None}
    )
