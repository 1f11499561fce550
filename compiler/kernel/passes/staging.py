"""Copies the shared operands of a STAGE reduction to local memory, a tile at a time.

An operand is shared if it is the same along a LOCAL or a LOOP axis. On a GPU, the work-items of a group fill a tile
together, and each then reads all of its part. On a CPU, one work-item packs a panel, and then loops over many rows.
Either way, what the operand takes to compute, such as widening, masking or unpacking, is done once.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tgd.compiler.affine import stride
from tgd.compiler.ir.ops import ARITHMETIC, INDEX, AxisType, Op, Scratch
from tgd.compiler.ir.uop import UOp, substitute, toposort
from tgd.compiler.kernel.analysis import SIDE_BY_SIDE, KernelAnalysis, extent, pointer, static_extent
from tgd.compiler.kernel.groups import position, share_out, turns, work_items
from tgd.compiler.kernel.passes.register_transposes import fill_by_squares
from tgd.compiler.kernel.ranges import rebuild
from tgd.compiler.simplify import simplify
from tgd.runtime.devices import NATIVE_C, Target
from tgd.runtime.errors import KernelOptError


def stage_operands(ast: UOp, target: Target) -> UOp:
    analysis = KernelAnalysis(ast)
    if not analysis.of_type(AxisType.STAGE):
        return ast
    groups, numbers = analysis.of_type(AxisType.GROUP), itertools.count(analysis.next_number)
    staged: dict[UOp, UOp] = {}

    def stage(_: UOp, node: UOp) -> UOp:
        if node.op is not Op.REDUCE or not (
            tiled := [axis for axis in node.src[1:] if axis.arg.type is AxisType.STAGE]
        ):
            return node
        own = [axis for axis in groups if axis in node.ranges]
        if groups and not own:
            raise KernelOptError("beside a GROUP axis, STAGE applies only to a reduction that has one too")
        items = [*own, *work_items(analysis)]
        for operand in _shared_operands(node, tiled, analysis.written):
            if operand not in staged:
                number = analysis.next_scratch + len(staged)
                staged[operand] = _through_tile(operand, tiled, items, number, numbers, target)
        return substitute(node, staged)

    def relabel(_: UOp, node: UOp) -> UOp:
        is_staged = node.op is Op.RANGE and node.arg.type is AxisType.STAGE
        return UOp.range(extent(node), node.arg.number, AxisType.REDUCE) if is_staged else node

    return simplify(rebuild(list(toposort([rebuild(analysis.nodes, stage)])), relabel))


def _shared_operands(reduction: UOp, tiled: list[UOp], written: set[UOp]) -> list[UOp]:
    sharers = {axis for axis in reduction.ranges if axis.arg.type in (AxisType.LOCAL, AxisType.LOOP)}

    def is_shared(node: UOp) -> bool:
        if node.shape or node.dtype is INDEX or node.ranges.isdisjoint(tiled) or node.ranges >= sharers:
            return False
        below = toposort([node])
        loads = [load for load in below if load.op is Op.LOAD]
        is_plain = not any(other.op in (Op.REDUCE, Op.SCRATCH) for other in below)
        return is_plain and bool(loads) and written.isdisjoint(map(pointer, loads))

    def is_open(node: UOp) -> bool:
        return (node.op in ARITHMETIC or node.op is Op.MMA) and node.dtype is not INDEX and not is_shared(node)

    return list(filter(is_shared, toposort(reduction.src[:1], is_open)))


def _through_tile(
    operand: UOp, tiled: list[UOp], items: list[UOp], number: int, numbers: Iterator[int], target: Target
) -> UOp:
    # The tile is laid out for its readers. The axis that was split off first, which is the one for lanes, is last.
    lanes = [axis for axis in operand.ranges if axis.arg.type in SIDE_BY_SIDE]
    parts = sorted([*items, *lanes], key=lambda axis: -axis.arg.number)
    axes = [axis for axis in (*tiled, *parts) if axis in operand.ranges]
    if not all(map(static_extent, axes)):
        raise KernelOptError("STAGE needs ranges of fixed extents for its tile")
    tile = UOp(Op.SCRATCH, operand.dtype, (), Scratch(number, turns(axes), is_local=True))
    if (
        target.format == NATIVE_C
        and not items
        and (turned := fill_by_squares(tile, operand, axes, numbers)) is not None
    ):
        return tile.after(turned).load(position(axes))
    fill = tile.load(position(axes)).store(operand)
    # It is filled in the order of the memory that it comes from.
    source = max((node for node in toposort([operand]) if node.op is Op.LOAD), key=lambda load: len(load.ranges))
    steps = {axis: abs(stride(source.src[1], axis) or 1 << 62) for axis in axes}
    order = sorted(axes, key=lambda axis: -steps[axis])
    loops = {axis: UOp.range(extent(axis), next(numbers), AxisType.LOOP) for axis in order}
    if not items:
        if axes[-1].arg.type in SIDE_BY_SIDE:
            loops[axes[-1]] = UOp.range(extent(loops.pop(axes[-1])), next(numbers), AxisType.UPCAST)
        return tile.after(substitute(fill, loops).end(*loops.values())).load(position(axes))
    values, last, lanes = dict(loops), order[-1], []
    if steps[last] == 1 and (last.hi + 1) % 4 == 0:
        loops[last] = UOp.range((last.hi + 1) // 4, next(numbers), AxisType.LOOP)
        lanes = [UOp.range(4, next(numbers), AxisType.UPCAST)]
        values[last] = loops[last] * 4 + lanes[0]
    fill = share_out(substitute(fill, values).end(*lanes), list(loops.values()), items, next(numbers))
    return tile.after(fill).load(position(axes))
