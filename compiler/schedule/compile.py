"""The compiler's entry point: a Structure in, a Schedule out."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tgd.compiler.ir.arguments import Exchange, Split
from tgd.compiler.ir.ops import OVERWRITES, Op
from tgd.compiler.ir.uop import Shape, UOp, toposort
from tgd.compiler.kernel.copies import as_plain_copy
from tgd.compiler.kernel.pipeline import Compiled
from tgd.compiler.kernel_cache import KernelCache
from tgd.compiler.schedule.fusion import Fusion, must_store
from tgd.compiler.schedule.lowering import Lowered, lower, lower_call
from tgd.compiler.schedule.memory import Placeholder, plan_memory
from tgd.compiler.schedule.ordering import order_work, reads_elsewhere, surviving
from tgd.compiler.schedule.prepare import prepare
from tgd.compiler.schedule.steps import ExchangeStep, KernelStep, Replication, Step
from tgd.compiler.schedule.structure import Structure, rebuild, scalar_name, storage_of
from tgd.compiler.shard.pieces import Shards, home, size_in_bytes
from tgd.compiler.shard.ranks import Asymmetric, as_one
from tgd.compiler.sizes import capacity, span, tidy
from tgd.compiler.tracking import note_schedule, track_rewrites
from tgd.runtime.buffer import Buffer, Program
from tgd.runtime.dtypes import DType
from tgd.runtime.expr import Var, as_expr
from tgd.runtime.items import Argument, ExecItem, Symbol


class Slot(NamedTuple):
    """The placeholders of one tensor, one for each of its devices."""

    buffers: tuple[Buffer, ...]
    split: Split | None
    shape: Shape | None  # that the split is of


@dataclass(frozen=True)
class Schedule:
    """Items on placeholder buffers. Inputs and results are given by their positions in the structure."""

    items: list[ExecItem]
    inputs: dict[int, Slot]
    results: dict[int, Slot]  # one that was computed in place has its input's buffers
    temporaries: list[Buffer]
    kernels: dict[int, UOp] = field(default_factory=dict)  # the IR of each item that is one, by its position


@track_rewrites
def compile_schedule(structure: Structure, kernel_cache: KernelCache) -> Schedule:
    nodes = _rebuilt(structure)
    if found := as_one(structure, [nodes[at] for at in structure.roots]):
        with contextlib.suppress(Asymmetric):
            return _compile(structure, _rebuilt(found[0]), kernel_cache, Replication(found[1]))
    return _compile(structure, nodes, kernel_cache, Replication(None))


def _rebuilt(structure: Structure) -> list[UOp]:
    nodes: list[UOp] = []
    for entry in structure.entries:
        nodes.append(rebuild(entry, nodes))
    return nodes


def _compile(structure: Structure, nodes: list[UOp], kernel_cache: KernelCache, replication: Replication) -> Schedule:
    roots, held = ([nodes[at] for at in positions] for positions in (structure.roots, structure.held))
    # A collective is finished on all of its devices if anything may still want it, or it would be run again.
    wanted = dict.fromkeys([*map(storage_of, roots), *(node for node in held if node.op is Op.SHARD)])
    shards, order = prepare(list(toposort(roots)), wanted)
    origins = _origins(dict(zip(nodes, structure.origins)), shards)
    simplified: dict[UOp, UOp] = {}
    fusion = _fuse(order, must_store(order) | {part for node in wanted for part in shards[node].parts}, simplified)

    def is_stored(node: UOp) -> bool:
        is_whole = storage_of(node) is node and node in shards and not shards[node].pending
        return node.op is Op.BUFFER or (is_whole and fusion.stored.issuperset(shards[node].parts))

    kept = surviving([*roots, *held], is_stored)
    inputs = {at: node for at, node in enumerate(nodes) if node.op is Op.BUFFER}
    buffers = {part: _placeholder(part, origins) for node in inputs.values() for part in shards[node].parts}
    work = order_work(order, fusion, {part for node in kept for part in shards[node].parts})
    steps = list(_steps(work, fusion, buffers, origins, simplified))
    claimed = {buffers[part] for node in kept if node.op is Op.BUFFER for part in shards[node].parts}

    def own_buffer(part: UOp) -> Buffer:
        """Parts of different tensors can be one and the same, but each tensor has to own its memory."""
        buffer = buffers[part]
        if buffer in claimed:
            copy = ExecItem.copy(buffer := _placeholder(part, origins), buffers[part])
            steps.append(replace(copy, origin=origins[part]))
        claimed.add(buffer)
        return buffer

    def slot(node: UOp, find: Callable[[UOp], Buffer]) -> Slot:
        parts, split, _ = shards[node]
        return Slot(replication.buffers(map(find, parts)), split, node.shape if split else None)

    given = {at: slot(node, buffers.__getitem__) for at, node in inputs.items()}
    results = {at: slot(node, own_buffer) for at, node in enumerate(nodes) if node in kept and at not in inputs}
    own_steps = list(replication.steps(steps))
    calls = {at: step for at, step in enumerate(own_steps) if isinstance(step, KernelStep)}
    found = dict(zip(calls, kernel_cache.find((call.lowered.ast, call.device) for call in calls.values())))
    items = [_launch(step, *found[at]) if isinstance(step, KernelStep) else step for at, step in enumerate(own_steps)]
    items, temporaries = plan_memory(
        items, {buffer for slot in (*given.values(), *results.values()) for buffer in slot.buffers}
    )
    note_schedule(roots, items)
    return Schedule(items, given, results, temporaries, {at: call.lowered.ast for at, call in calls.items()})


def _launch(call: KernelStep, kernel: Compiled, program: Program) -> ExecItem:
    lowered = call.lowered

    def argument(node: UOp, dtype: DType) -> Argument:
        if node.op is Op.PARAM:
            return lowered.buffers[int(node.arg.position)]
        if node.op is Op.SCALAR:
            return Symbol(Var(scalar_name(lowered.scalars[node.arg].arg)), dtype.name)
        return Symbol(node.to_expr(), dtype.name)

    item = ExecItem.kernel(
        program,
        kernel.function.name,
        [argument(*parameter) for parameter in kernel.parameters],
        global_size=kernel.global_size,
        local_size=kernel.local_size,
        writes=[lowered.buffers[at] for at in lowered.outputs],
        reads=[lowered.buffers[at] for at in lowered.updated],
        estimates=kernel.estimates,
    )
    item = replace(item, origin=call.origin)
    return item.bind({}, lowered.offsets) if any(item.variables()) else item


def _fuse(order: list[UOp], forced: set[UOp], simplified: dict[UOp, UOp]) -> Fusion:
    fusion = Fusion(order, forced, simplified)
    # A part that is computed from other parts of the same tensor is stored first, which beats copying the whole.
    partial = [k for node, k in fusion.kernels.items() if node.op in OVERWRITES and node.op is not Op.ASSIGN]
    clashing = {storage_of(s) for kernel in partial if reads_elsewhere(kernel) for s in kernel.output.src[1:]}
    return Fusion(order, forced | clashing, simplified) if clashing - forced else fusion


def _origins(lines: Mapping[UOp, str], shards: Mapping[UOp, Shards]) -> defaultdict[UOp, str]:
    """The user's line for each part. What the compiler has put in takes that of the first tensor that needs it."""
    origins: defaultdict[UOp, str] = defaultdict(str)
    for node, line in lines.items():
        if line and node in shards:
            for part in toposort(shards[node].parts, lambda part: part not in origins):
                origins.setdefault(part, line)
    return origins


def _steps(
    work: list[tuple[UOp, bool]],
    fusion: Fusion,
    buffers: dict[UOp, Buffer],
    origins: Mapping[UOp, str],
    simplified: dict[UOp, UOp],
) -> Iterator[Step]:
    """Gives each node of the work a buffer as it goes."""
    for node, is_in_place in work:
        if node.op is Op.OUTPUT:
            buffers[node] = buffers[node.src[0].src[node.arg]]
            continue
        if node.op is Op.CALL and isinstance(node.arg, Exchange):
            yield _exchange(node, [buffers[storage_of(source)] for source in node.src], origins[node])
            continue
        if node.op is Op.CALL:
            lowered = lower_call(node, buffers)
            if any(capacity(node.src[at].shape) for at in lowered.outputs):
                yield KernelStep(home(node), lowered, origins[node])
            continue
        old = buffers.get(storage_of(node.src[0])) if node.src else None
        buffers.setdefault(node, old if old and is_in_place else _placeholder(node, origins))
        if old and (node.op is Op.COPY or (node.op in (Op.UPDATE, Op.SCATTER, Op.OWN) and not is_in_place)):
            copy = ExecItem.copy(buffers[node], old, tidy(span(node.shape) * node.dtype.itemsize))
            yield replace(copy, origin=origins[node])
        if (kernel := fusion.kernels.get(node)) and kernel.sources:
            lowered = lower(kernel, buffers, simplified)
            folds = [step.use.node for step in kernel.steps if step.use.node.op is Op.FOLD]
            origin = origins[max(folds, key=lambda fold: capacity(fold.src[0].shape), default=node)]
            yield _as_copy(lowered, origin) or KernelStep(home(node), lowered, origin)


def _exchange(call: UOp, buffers: Sequence[Buffer], origin: str) -> ExchangeStep:
    first, count = call.src[0], len(buffers) // 2
    size = as_expr(tidy((sum(call.arg.blocks) or span(first.shape)) * first.dtype.itemsize))
    return ExchangeStep(call.arg, first.dtype, size, buffers[:count], buffers[count:], origin)


def _placeholder(node: UOp, origins: Mapping[UOp, str]) -> Buffer:
    return Placeholder(home(node), size_in_bytes(node), origins[node])


def _as_copy(lowered: Lowered, origin: str) -> ExecItem | None:
    """A kernel that only moves one run of elements needs no compiling."""
    if (copy := as_plain_copy(lowered.ast, lowered.offsets)) is None:
        return None
    target, source = lowered.buffers[0], lowered.buffers[copy.position]
    item = ExecItem.copy(target.view(copy.target, copy.size), source.view(copy.source, copy.size))
    return replace(item, origin=origin)
