"""The factors of a product, as views of what lies in memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tgd.compiler.affine import stride
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape, UOp, as_index
from tgd.compiler.schedule.indexing import Index, broadcast_index, offset, source_index
from tgd.compiler.shard.pieces import cut, reshape
from tgd.compiler.simplify import simplify

VIEWS = frozenset({Op.RESHAPE, Op.EXPAND, Op.PERMUTE, Op.SLICE})


class View(NamedTuple):
    base: UOp
    steps: list[int | None]  # how far apart neighbours along each axis are in it. None if that varies


def ranges_over(shape: Shape) -> Index:
    return tuple(as_index(0) if size == 1 else UOp.range(size, number) for number, size in enumerate(shape))


def view_of(factor: UOp, axes: Index, through: Collection[Op]) -> View:
    at = broadcast_index(axes, factor.shape)
    while factor.op in through:
        at, factor = source_index(factor, at)[0] if factor.op in VIEWS | {Op.WINDOW} else at, factor.src[0]
    place = simplify(offset(at, factor.shape))
    return View(factor, [stride(place, axis) if axis.op is Op.RANGE else 0 for axis in axes])


def copied(factor: UOp, steps: Sequence[int | None], summed: Sequence[int]) -> UOp:
    """The same factor, from a copy that has the summed axes last, and repeats nothing."""
    factor = reshape(factor, (1,) * (len(steps) - len(factor.shape)) + factor.shape)
    for axis, step in enumerate(steps):
        factor = cut(factor, axis, 0, 1) if step == 0 else factor
    order = (*(axis for axis in range(len(steps)) if axis not in summed), *summed)
    copy = UOp(Op.CONTIGUOUS, factor.dtype, (UOp(Op.PERMUTE, factor.dtype, (factor,), order),))
    return UOp(Op.PERMUTE, factor.dtype, (copy,), tuple(map(order.index, range(len(order)))))
