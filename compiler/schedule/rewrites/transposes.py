"""Turns the operands of a large product like `a.T @ b`, such as a weight's gradient, to lie along its sum.

Each step of such a sum is a whole row further on. Where rows are a multiple of a power of two, all the steps fall in
a few sets of a CPU's caches. With 32 registers a tall tile makes up for that. With 16, a copy doubles the speed.
The CPU back end transposes so quickly that a copy pays for any long rows.
"""

from __future__ import annotations

import math

from tgd.compiler.heuristics.builder import is_narrow, is_native
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.schedule.rewrites.factors import VIEWS, copied, ranges_over, view_of
from tgd.compiler.shard.pieces import home
from tgd.compiler.sizes import capacity, is_static

_CLASHING = 512  # elements
_LONG = 128  # elements
_LEAST_DEPTH = 1024  # fewer lines than this stay in the cache anyway
_LEAST_USES = 256  # of each element, that pay for its copy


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
    steps = [view_of(factor, ranges_over(shape), VIEWS | {Op.MARK, Op.CAST}).steps for factor in terms.src]
    if any(math.prod(size for size, step in zip(shape, own) if step == 0) < _LEAST_USES for own in steps):
        return node
    clashes = [bool(step := own[summed]) and step % _CLASHING == 0 for own in steps]
    # The operand that varies along the result's rows is packed into panels anyway, so it is no cause by itself.
    last = max(axis for axis, size in enumerate(shape) if axis != summed and size > 1)
    if is_native(info):
        clashes = [(own[summed] or 0) >= _LONG and own[last] == 0 for own in steps]
    if not any(clash and own[last] == 0 for clash, own in zip(clashes, steps)):
        return node
    factors = [copied(f, own, [summed]) if clash else f for f, own, clash in zip(terms.src, steps, clashes)]
    product = UOp(Op.MUL, terms.dtype, tuple(factors))
    return node.with_src((product,)) if product.shape == terms.shape else node
