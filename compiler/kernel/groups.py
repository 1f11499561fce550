"""Has the work-items of a group share loops and reductions.

All GROUP ranges of a kernel become one LOCAL range. A shared reduction then leaves a partial result in each
work-item. A second stage combines those through shuffles or local memory, and gives every work-item the total.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from tgd.compiler.ir.ops import CLOSERS, AxisType, Op, Scratch
from tgd.compiler.ir.uop import UOp, as_index, substitute
from tgd.compiler.kernel.analysis import KernelAnalysis, condition, extent, guarded, pointer
from tgd.compiler.kernel.ranges import rebuild
from tgd.compiler.kernel.splits import nested, pad, resized
from tgd.compiler.simplify import simplify
from tgd.runtime.devices import Target
from tgd.runtime.errors import KernelOptError

WARP = 32  # work-items that run in step
_FAN_IN = 16  # partial results that one work-item combines, where there are enough for two rounds


def position(axes: Sequence[UOp]) -> UOp:
    """Counts through the axes' turns, the last axis fastest."""
    count = as_index(0)
    for axis in axes:
        count = count * (axis.hi + 1) + axis
    return count


def turns(axes: Collection[UOp]) -> int:
    return math.prod(extent(axis).hi for axis in axes)


def work_items(analysis: KernelAnalysis) -> list[UOp]:
    """The LOCAL ranges. Neighbouring work-items differ in the last."""
    return sorted(analysis.of_type(AxisType.LOCAL), key=lambda axis: -int(axis.arg.number))


def share_out(effect: UOp, axes: Sequence[UOp], items: Sequence[UOp], number: int) -> UOp:
    """Ends ranges of fixed extents by dealing their turns out to work-items, in a new loop with that number."""
    flat = UOp.range(turns(axes), number, AxisType.LOOP)
    digits = {axis: flat // turns(axes[at + 1 :]) % (axis.hi + 1) for at, axis in enumerate(axes)}
    closer, flat = pad(substitute(effect, digits).end(flat), flat, turns(items))
    rounds = resized(flat, extent(flat) // turns(items))
    return substitute(closer.src[0], {flat: rounds * turns(items) + position(items)}).end(rounds)


def with_work_items(ast: UOp, items: UOp) -> UOp:
    top = ast.src[0]
    body, *ranges = top.src if top.op is Op.END else (top,)
    return ast.with_src((body.end(*nested([*ranges, items])),))


def leave_to_first(store: UOp, items: Sequence[UOp]) -> UOp:
    """Of work-items that would all store to one shared place, only the first does."""
    if pointer(store).op is Op.PARAM or pointer(store).arg.is_local:
        for axis in items:
            if axis not in store.src[1].ranges | condition(store).ranges:
                store = guarded(store, axis < 1)
    return store


def across_warp(value: UOp, op: Op = Op.ADD, count: int = WARP) -> UOp:
    """Combined over each run of `count` work-items, a power of two. All of a warp has to get here together."""
    while count := count // 2:
        value = value.apply(op, UOp(Op.SHUFFLE, value.dtype, (value,), count))
    return value


def lower_groups(ast: UOp, target: Target) -> UOp:
    analysis = KernelAnalysis(ast)
    if not (groups := analysis.of_type(AxisType.GROUP)):
        return ast
    for closer in analysis.closers:
        if len(closer.ranges.union(closer.src[1:]).intersection(groups)) > 1 and set(closer.src[1:]) & set(groups):
            raise KernelOptError("one GROUP axis is inside another, and both would need the same work-items")
    items = UOp.range(groups[0].hi + 1, min(axis.arg.number for axis in groups), AxisType.LOCAL)
    others, numbers = work_items(analysis), itertools.count(analysis.next_scratch)
    are_neighbours = all(items.arg.number < axis.arg.number for axis in others) and not items.hi & items.hi + 1
    fills_warps = "shuffle" in target.features and are_neighbours and turns([*others, items]) % WARP == 0

    def change(original: UOp, node: UOp) -> UOp:
        if original in groups:
            return items
        if node.op is Op.STORE and original.ranges.isdisjoint(groups):
            return guarded(node, items < 1)
        if node.op not in CLOSERS or items not in node.src[1:]:
            return node
        if node.op is Op.END:
            return node.src[0].end(*(axis for axis in node.src[1:] if axis is not items))
        # Copies of one reduction get the same ranges, so that they share loops, and so barriers.
        number = analysis.next_number + 2 * groups.index(original.src[1])
        value, count = node.src[0], items.hi + 1
        if fills_warps and not any(extent(axis).ranges for axis in node.ranges):
            value = across_warp(value, node.arg, min(count, WARP))
            if count <= WARP:
                return value
            warp = UOp.range(count // WARP, number, AxisType.REDUCE)
            return _exchange(value, others, items, count, warp * WARP, next(numbers)).reduce(warp, op=node.arg)
        if count > 2 * _FAN_IN and count % _FAN_IN == 0:
            part = UOp.range(_FAN_IN, number + 1, AxisType.REDUCE)
            spread = part * (count // _FAN_IN) + items % (count // _FAN_IN)
            value = _exchange(value, others, items, count, spread, next(numbers)).reduce(part, op=node.arg)
            count //= _FAN_IN
        each = UOp.range(count, number, AxisType.REDUCE)
        return _exchange(value, others, items, count, each, next(numbers)).reduce(each, op=node.arg)

    return simplify(with_work_items(rebuild(analysis.nodes, change), items))


def _exchange(value: UOp, others: Sequence[UOp], items: UOp, count: int, source: UOp, number: int) -> UOp:
    """The value that work-item `source` has, which is among the first `count` along `items`."""
    lanes = int(value.shape[0]) if value.shape else 1
    scratch = UOp(Op.SCRATCH, value.dtype, (), Scratch(number, turns(others) * count * lanes, is_local=True))

    def element(memory: UOp, item: UOp) -> UOp:
        return UOp(Op.LOAD, value.dtype, (memory, (position(others) * count + item) * lanes), lanes)

    return element(scratch.after(element(scratch, items).store(value, items < count)), source)
