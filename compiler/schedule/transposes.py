"""Turns the operands of a large product like `a.T @ b`, such as a weight's gradient, to lie along its sum.

Each step of such a sum is a whole row further on. Where rows are a multiple of a power of two, all the steps fall in
a few sets of a CPU's caches. With 32 registers a tall tile makes up for that. With 16, a copy doubles the speed.
The CPU back end transposes so quickly that a copy pays for any long rows.
"""

from __future__ import annotations

import math

from tgd.compiler.heuristics.draft import is_narrow, is_native
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp, as_index
from tgd.compiler.linear import stride
from tgd.compiler.schedule.indexing import broadcast_index, offset, source_index
from tgd.compiler.shard.pieces import cut, home, reshape
from tgd.compiler.simplify import simplify
from tgd.compiler.sizes import capacity, is_static

_CLASHING = 512  # elements
_LONG = 128  # elements
_LEAST_DEPTH = 1024  # fewer lines than this stay in the cache anyway
_LEAST_USES = 256  # of each element, that pay for its copy
_VIEWS = (Op.RESHAPE, Op.EXPAND, Op.PERMUTE, Op.SLICE)


def along_sum(node: UOp) -> UOp:
    if node.op is not Op.FOLD or node.device is None or len(node.arg.axes) != 1 or node.src[0].op is not Op.MUL:
        return node
    terms, [summed] = node.src[0], node.arg.axes
    info = home(node).info
    if not (is_narrow(info) or is_native(info)) or not is_static(terms.shape):
        return node
    shape = tuple(map(int, terms.shape))
    if shape[summed] < (_LONG if is_native(info) else _LEAST_DEPTH) or capacity(node.shape) < _LEAST_USES**2:
        return node
    steps = [_steps(factor, shape) for factor in terms.src]
    if any(math.prod(size for size, step in zip(shape, own) if step == 0) < _LEAST_USES for own in steps):
        return node
    clashes = [bool(step := own[summed]) and step % _CLASHING == 0 for own in steps]
    # The operand that varies along the result's rows is packed into panels anyway, so it is no cause by itself.
    last = max(axis for axis, size in enumerate(shape) if axis != summed and size > 1)
    if is_native(info):
        clashes = [(own[summed] or 0) >= _LONG and own[last] == 0 for own in steps]
    if not any(clash and own[last] == 0 for clash, own in zip(clashes, steps)):
        return node
    factors = [_turned(f, own, summed) if clash else f for f, own, clash in zip(terms.src, steps, clashes)]
    product = UOp(Op.MUL, terms.dtype, tuple(factors))
    return node.with_src((product,)) if product.shape == terms.shape else node


def _steps(factor: UOp, shape: tuple[int, ...]) -> list[int | None]:
    """How far apart neighbours along each axis are in what lies under the factor's views. None if it varies."""
    axes = [as_index(0) if size == 1 else UOp.range(size, number) for number, size in enumerate(shape)]
    at = broadcast_index(tuple(axes), factor.shape)
    while factor.op in (*_VIEWS, Op.MARK, Op.CAST):
        at, factor = source_index(factor, at)[0] if factor.op in _VIEWS else at, factor.src[0]
    place = simplify(offset(at, factor.shape))
    return [stride(place, axis) if axis.op is Op.RANGE else 0 for axis in axes]


def _turned(factor: UOp, steps: list[int | None], summed: int) -> UOp:
    """The same factor, from a copy that has the summed axis last, and repeats nothing."""
    factor = reshape(factor, (1,) * (len(steps) - len(factor.shape)) + factor.shape)
    for axis, step in enumerate(steps):
        factor = cut(factor, axis, 0, 1) if step == 0 else factor
    order = (*(axis for axis in range(len(steps)) if axis != summed), summed)
    copy = UOp(Op.CONTIGUOUS, factor.dtype, (UOp(Op.PERMUTE, factor.dtype, (factor,), order),))
    return UOp(Op.PERMUTE, factor.dtype, (copy,), tuple(map(order.index, range(len(order)))))
