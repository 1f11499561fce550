"""Computes lazy values: looks their graph's structure up, binds buffers to its plan, and replays that."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tgd.client.cluster.events.spans import spanned
from tgd.client.lazy.constants import upload_constants
from tgd.client.lazy.holders import held_from_outside, tensors_built_on
from tgd.client.lazy.nodes import as_lazy
from tgd.client.lazy.plans import Plan, Planner, Result, bound_to, to_read, value_of
from tgd.client.lazy.values import (
    buffers_of,
    devices_of,
    hand_over,
    is_computed,
    is_differentiable,
    output,
    send_unsent,
    set_result,
)
from tgd.compiler.ir.ops import Lineage, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.schedule.compile import Schedule
from tgd.compiler.schedule.structure import FlatGraph, flatten, storage_of
from tgd.compiler.shard.pieces import size_in_bytes
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import Number
from tgd.runtime.items import ExecItem

_WORTH_SAVING = 1 << 16  # bytes; a smaller buffer is copied sooner than its readers are found


class _Bound(NamedTuple):
    plan: Plan
    bindings: dict[Buffer, Buffer]
    values: dict[str, Number]
    results: dict[UOp, Result]
    in_place: list[tuple[UOp, UOp]]  # each input whose buffer a result takes, and that result


@spanned("schedule")
def realize(roots: Sequence[UOp], is_read: bool = False) -> None:
    """Afterwards each root `is_computed`. With `is_read`, small ones are on their way back."""
    for planner, group in _by_cluster(roots).items():
        planner.lock.run(partial(_realize, planner, group, is_read))


def _realize(planner: Planner, roots: list[UOp], is_read: bool) -> None:
    if bound := _bind(planner, roots):
        found = (bound.results.get(storage_of(root)) for root in roots if is_read)
        prefetch = [buffer for result in found if result for buffer in to_read(result.buffers, result.split)]
        bound.plan.replay(bound.bindings, bound.values, prefetch)
        for node, result in bound.results.items():
            set_result(node, result.buffers, result.split, result.keeps_past)
            planner.scheduled.pop(node, None)
        for old, new in bound.in_place:
            hand_over(old, new)


def schedule(roots: Sequence[UOp]) -> list[ExecItem]:
    """The items that `realize` would run. If they are run, the roots take their results."""
    items: list[ExecItem] = []
    for planner, group in _by_cluster(roots).items():
        with planner.lock:
            if bound := _bind(planner, group):
                planner.scheduled.update(bound.results)
                items += [item.bind(bound.bindings, bound.values) for item in bound.plan.schedule.items]
    return items


def schedules(roots: Sequence[UOp]) -> list[Schedule]:
    """What computing the roots would take on each of their clusters. Nothing is allocated."""
    groups = _by_cluster(roots).items()
    return [planner.compile(flatten(group).structure(group, [])) for planner, group in groups]


def _take_scheduled_results(planner: Planner) -> None:
    """Nodes take their results if the items that `schedule` gave for them have been run."""
    for node, result in list(planner.scheduled.items()):
        if _versions(result.buffers) != result.versions:
            del planner.scheduled[node]
            set_result(node, result.buffers, result.split, result.keeps_past)


def _by_cluster(roots: Sequence[UOp]) -> dict[Planner, list[UOp]]:
    groups: dict[Planner, list[UOp]] = {}
    for root in roots:
        groups.setdefault(Planner.of(devices_of(root)[0]), []).append(root)
    return groups


def _bind(planner: Planner, wanted: list[UOp]) -> _Bound | None:
    if planner.scheduled:
        _take_scheduled_results(planner)
    if not (roots := [root for root in wanted if not is_computed(root)]):
        return None
    flat = flatten(roots)
    if upload_constants(roots, flat):
        return _bind(planner, roots)
    if others := _readers_in_the_way(flat) + _other_outputs(flat):
        roots += others
        flat = flatten(roots)
    held = held_from_outside(flat.positions)
    # A gradient may yet be asked of these, so all that they were computed from has to stay as it is.
    past = toposort([node for node in held if node.lineage is Lineage.LIVE], is_differentiable)
    values = {name: value_of(argument) for name, argument in flat.arguments.items()}
    plan = planner.plan(flat.structure(roots, [*held, *(node for node in past if node.device)]))
    nodes = {position: node for node, position in flat.positions.items()}
    send_unsent([nodes[position] for position in plan.schedule.inputs])
    bindings: dict[Buffer, Buffer] = {}
    for position, slot in plan.schedule.inputs.items():
        bindings.update(zip(slot.buffers, buffers_of(nodes[position])))
    results = {}
    for position, slot in plan.schedule.results.items():
        node = nodes[position]
        if planner.scheduled and (earlier := planner.scheduled.get(node)) and earlier.split == slot.split:
            # One that was to be computed in place is still its old value's, which something may have come to hold.
            spare = zip(slot.buffers, earlier.buffers)
            bindings = {old: new for old, new in spare if new not in bindings.values()} | bindings
        buffers = bound_to(slot.buffers, bindings, as_lazy(node).origin)
        results[node] = Result(buffers, slot.split, node in past and node.lineage is Lineage.LIVE, _versions(buffers))
    bound_to(plan.schedule.temporaries, bindings)
    return _Bound(plan, bindings, values, results, [(nodes[old], nodes[new]) for old, new in plan.in_place])


def _versions(buffers: tuple[Buffer, ...]) -> list[int]:
    return [buffer._version for buffer in buffers]


def _other_outputs(flat: FlatGraph) -> list[UOp]:
    """A custom kernel's outputs are kept together, or it would run again for each."""
    several = [node for node in flat.positions if node.op is Op.CUSTOM and len(node.arg.outputs) > 1]
    outputs = (output(node.src, node.arg, at) for node in several for at in node.arg.outputs)
    return [node for node in outputs if node not in flat.positions]


def _readers_in_the_way(flat: FlatGraph) -> list[UOp]:
    """Tensors not yet computed that read what an update is about to overwrite.

    Computed along with it, they let it go in place. They are left alone if that is more than copying the buffer.
    """
    updates = {node for node in flat.positions if node.op is Op.UPDATE or node.op is Op.SCATTER}
    old = {storage_of(update.src[0]) for update in updates}
    old = {node for node in old if node.op is Op.BUFFER and size_in_bytes(node) >= _WORTH_SAVING}
    if not old:
        return []
    readers = [node for node in tensors_built_on(old, lambda node: node not in updates) if not is_computed(node)]
    return readers if sum(map(size_in_bytes, readers)) < sum(map(size_in_bytes, old)) else []
