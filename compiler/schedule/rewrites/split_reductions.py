"""Cuts a long reduction into two: its parts run side by side, and a sum of sums loses far less to rounding."""

from __future__ import annotations

import math

from tgd.compiler.ir.arguments import Fold
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.sizes import capacity, is_static, upper

_LONG = 1 << 14
_LONG_BOUND = 1 << 18  # a size that varies is mostly far below its bound, and the parts are sized for that
_PART = 1 << 9
_MAX_PARTIALS = 1 << 22


def split_reduction(node: UOp, longest: int = _LONG) -> UOp:
    if node.op is not Op.FOLD:
        return node
    (op, axes, _), source_shape = node.arg, node.src[0].shape
    sizes = [upper(source_shape[axis]) for axis in axes]
    if not is_static(tuple(source_shape[axis] for axis in axes)):
        longest = _LONG_BOUND
    part = max(_PART, capacity(source_shape) // _MAX_PARTIALS)
    if math.prod(sizes) <= max(longest, 4 * part):
        return node
    # A part is whole trailing axes, and a run of the axis before them.
    first = next(at for at in range(len(axes)) if math.prod(sizes[at + 1 :]) <= part)
    block = part // math.prod(sizes[first + 1 :])
    partial = UOp(Op.FOLD, node.dtype, node.src, Fold(op, axes[first:], block))
    return split_reduction(UOp(Op.FOLD, node.dtype, (partial,), Fold(op, axes[: first + 1])), _PART)
