"""Splits and pads a range in the node that ends it.

Where an amount does not divide the extent, a split masks no lane. A loop is followed by a second one for the rest,
and a tile on the grid is moved back to overlap its neighbour. Work-items, which have to reach barriers together, are
masked instead: that is `pad`.
"""

from __future__ import annotations

from collections.abc import Iterable

from tgd.compiler.constant_folding import identity
from tgd.compiler.ir.ops import AxisType, Op
from tgd.compiler.ir.uop import UOp, as_index, toposort
from tgd.compiler.kernel.analysis import extent, guarded
from tgd.compiler.kernel.ranges import rebuild, reindex
from tgd.compiler.simplify import simplify


def divides(amount: int, axis: UOp) -> bool:
    return simplify(extent(axis) % amount) is as_index(0)


def resized(axis: UOp, size: UOp) -> UOp:
    return UOp.range(simplify(size), axis.arg.number, axis.arg.type)


def nested(ranges: Iterable[UOp]) -> list[UOp]:
    return sorted(ranges, key=lambda axis: int(axis.arg.type))


def pad(closer: UOp, axis: UOp, amount: int) -> tuple[UOp, UOp]:
    """The closer and the range, with turns added that touch no memory and give a reduction its identity."""
    if divides(amount, axis):
        return closer, axis
    padded = resized(axis, (extent(axis) + amount - 1) // amount * amount)
    is_inside = padded < extent(axis)

    def mask(_: UOp, node: UOp) -> UOp:
        return guarded(node, is_inside) if node.op in (Op.LOAD, Op.STORE) and padded in node.ranges else node

    closer = rebuild(list(toposort([reindex(closer, {axis: padded}, closer.src[1:])])), mask)
    if closer.op is Op.REDUCE:
        closer = closer.with_src((is_inside.where(closer.src[0], identity(closer.arg, closer.dtype)), *closer.src[1:]))
    return closer, padded


def split(closer: UOp, axis: UOp, inner: UOp) -> UOp:
    """The closer over `inner` and what is left of the axis. It may use the number after that of `inner`."""
    amount, kind = inner.hi + 1, inner.arg.type
    if kind is AxisType.LOCAL:
        closer, axis = pad(closer, axis, amount)
    size, at = extent(axis), closer.src.index(axis, 1)
    before, after = closer.src[1:at], closer.src[at + 1 :]

    def over(value: UOp, *ranges: UOp) -> UOp:
        return reindex(closer, {axis: value}, nested(ranges))

    outer = resized(axis, size // amount)
    if divides(amount, axis):
        return over(outer * amount + inner, *before, outer, inner, *after)
    if axis.arg.type is not AxisType.GLOBAL:
        main = over(outer * amount + inner, outer, inner, *after)
        left = UOp.range(simplify(size % amount), inner.arg.number + 1, axis.arg.type)
        rest = over(size // amount * amount + left, left, *after)
        if closer.op is Op.END:
            return main.group(rest).end(*before)
        return main.apply(closer.arg, rest).reduce(*before, op=closer.arg)
    outer = resized(axis, (size + amount - 1) // amount)
    start = outer * amount
    if kind is AxisType.LOOP:
        inner = resized(inner, (size - start).minimum(amount))
        return over(start + inner, *before, outer, inner, *after)
    value = start.minimum(size - amount) + inner if size.lo >= amount else (start + inner).minimum(size - 1)
    return over(value, *before, outer, inner, *after)


def split_among(closer: UOp, axis: UOp, items: UOp, is_outer: bool) -> UOp:
    """Deals the turns out to work-items: in rotation, or a run of them to each. A reduction gets a second stage."""
    amount = items.hi + 1
    closer, axis = pad(closer, axis, amount)
    turns = resized(axis, extent(axis) // amount)
    value = items * extent(turns) + turns if is_outer else turns * amount + items
    ranges = [turns if other is axis else other for other in closer.src[1:]]
    if closer.op is Op.END:
        return reindex(closer, {axis: value}, nested([*ranges, items]))
    return reindex(closer, {axis: value}, ranges).reduce(items, op=closer.arg)
