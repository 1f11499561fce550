"""Applies options. UPCAST, UNROLL, LOCAL and LOOP are one operation: split a range, and label the inner part.

Where the amount does not divide the extent, no lane is ever masked. A loop is followed by a second one for the
rest. A tile on the grid is moved back to overlap its neighbour, or has its last element repeated.
"""

from __future__ import annotations

from collections.abc import Sequence

from tgd.compiler.ir.ops import CLOSERS, VOID, AxisType, Op, Opt, OptOps
from tgd.compiler.ir.uop import UOp, as_index
from tgd.compiler.kernel.ranges import rebuild, reindex
from tgd.compiler.kernel.survey import Survey, extent
from tgd.compiler.linear import stride
from tgd.compiler.simplify import simplify
from tgd.runtime.errors import KernelOptError

_SPLITS = {
    OptOps.UPCAST: (AxisType.UPCAST, (AxisType.GLOBAL, AxisType.LOOP)),
    OptOps.UNROLL: (AxisType.UNROLL, (AxisType.REDUCE,)),
    OptOps.LOCAL: (AxisType.LOCAL, (AxisType.GLOBAL,)),
    OptOps.LOOP: (AxisType.LOOP, (AxisType.GLOBAL,)),
}
_MAX_COPIES = 64


def apply_opt(ast: UOp, opt: Opt) -> UOp:
    survey = Survey(ast)
    axis = _find(survey, opt, opt.axis)
    if opt.op is OptOps.SWAP:
        return _swap(survey, opt, axis, _find(survey, opt, opt.amount))
    if opt.op is OptOps.PREFETCH:
        return _prefetch(survey, axis, opt.amount)
    kind, allowed = _SPLITS[opt.op]
    if axis.arg.type not in allowed:
        raise KernelOptError(f"{opt} does not apply to a {axis.arg.type.name} axis")
    if not 1 < opt.amount <= extent(axis).hi:
        raise KernelOptError(f"{opt} needs an amount from 2 to the axis's extent, {extent(axis).hi}")
    if kind in (AxisType.UPCAST, AxisType.UNROLL) and opt.amount > _MAX_COPIES:
        raise KernelOptError(f"{opt} would copy the code more than {_MAX_COPIES} times")
    if survey.carries(axis):
        raise KernelOptError(f"{opt}: each turn of that loop depends on the one before")

    def change(_: UOp, node: UOp) -> UOp:
        if node.op in CLOSERS:
            for candidate in node.src[1:]:
                if candidate.arg.number == opt.axis:
                    return _split(survey, node, candidate, opt, kind)
        return node

    return simplify(rebuild(survey.nodes, change))


def _find(survey: Survey, opt: Opt, number: int) -> UOp:
    for axis in survey.axes:
        if axis.arg.number == number:
            return axis
    raise KernelOptError(f"{opt}: the kernel has no axis {number}, only {[axis.arg.number for axis in survey.axes]}")


def _swap(survey: Survey, opt: Opt, first: UOp, second: UOp) -> UOp:
    if not first.arg.type is second.arg.type is AxisType.GLOBAL:
        raise KernelOptError(f"{opt} applies to two GLOBAL axes")
    other = {first: second, second: first}

    def change(_: UOp, node: UOp) -> UOp:
        return node.with_src(tuple(other.get(s, s) for s in node.src)) if node.op is Op.END else node

    return rebuild(survey.nodes, change)


def _prefetch(survey: Survey, axis: UOp, turns: int) -> UOp:
    streams = survey.streams

    def change(original: UOp, node: UOp) -> UOp:
        if original not in streams or not (step := stride(node.src[1], axis)):
            return node
        pointer, index, *condition = node.src
        hint = UOp(Op.PREFETCH, VOID, (pointer, index + step * turns))
        return node.with_src((UOp(Op.AFTER, pointer.dtype, (pointer, hint)), index, *condition))

    return simplify(rebuild(survey.nodes, change))


def _split(survey: Survey, closer: UOp, axis: UOp, opt: Opt, kind: AxisType) -> UOp:
    size, amount, number = extent(axis), opt.amount, survey.next_number
    at = closer.src.index(axis, 1)
    before, after = closer.src[1:at], closer.src[at + 1 :]
    inner = UOp.range(amount, number, kind)
    is_even = simplify(size % amount) is as_index(0)

    def outer_range(count: UOp) -> UOp:
        return UOp.range(simplify(count), axis.arg.number, axis.arg.type)

    def over(value: UOp, *ranges: UOp) -> UOp:
        return reindex(closer, {axis: value}, _nested(ranges))

    if is_even or axis.arg.type is not AxisType.GLOBAL:
        outer = outer_range(size // amount)
        if is_even:
            return over(outer * amount + inner, *before, outer, inner, *after)
        main = over(outer * amount + inner, outer, inner, *after)
        left = UOp.range(simplify(size % amount), number + 1, axis.arg.type)
        rest = over(size // amount * amount + left, left, *after)
        if closer.op is Op.END:
            return main.group(rest).end(*before)
        return main.apply(closer.arg, rest).reduce(closer.arg, *before)

    outer = outer_range((size + amount - 1) // amount)
    start = outer * amount
    if kind is AxisType.LOOP:
        inner = UOp.range(simplify((size - start).minimum(amount)), number, kind)
        return over(start + inner, *before, outer, inner, *after)
    if kind is AxisType.LOCAL:
        # Work-items past the end skip the body, as a loop of no turns.
        is_inside = UOp.range(simplify((size - start - inner).minimum(1)), number + 1, AxisType.LOOP)
        return over((start + inner).minimum(size - 1), *before, outer, inner, is_inside, *after)
    if survey.is_in_place:
        raise KernelOptError(f"{opt} would update some elements twice, since {amount} does not divide {size}")
    value = start.minimum(size - amount) + inner if size.lo >= amount else (start + inner).minimum(size - 1)
    return over(value, *before, outer, inner, *after)


def _nested(ranges: Sequence[UOp]) -> list[UOp]:
    return sorted(ranges, key=lambda axis: int(axis.arg.type))
