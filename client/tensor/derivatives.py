"""The derivative of each operation of the IR, in terms of tensor operations, so that it has one in turn.

A rule gets the gradient of a node, the node and its sources, and gives the gradient of one source. That may still
have the node's broadcast shape, and be on its devices. Where a derivative is not defined, the choice is PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from tgd.compiler.ir.arguments import Windows
from tgd.compiler.ir.ops import Op

if TYPE_CHECKING:
    from tgd.client.tensor.mixin import AnyTensor as Value

_SLOPES: dict[str, Callable[[Value, Value], Value]] = {  # of y = f(x)
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: 1 / (x * math.log(2)),
    "log10": lambda x, y: 1 / (x * math.log(10)),
    "log1p": lambda x, y: 1 / (x + 1),
    "sqrt": lambda x, y: 0.5 / y,
    "sin": lambda x, y: x.cos(),
    "cos": lambda x, y: -x.sin(),
    "tan": lambda x, y: 1 + y * y,
    "asin": lambda x, y: (1 - x * x).rsqrt(),
    "acos": lambda x, y: -(1 - x * x).rsqrt(),
    "atan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: x.cosh(),
    "cosh": lambda x, y: x.sinh(),
    "tanh": lambda x, y: 1 - y * y,
    "asinh": lambda x, y: (x * x + 1).rsqrt(),
    "acosh": lambda x, y: (x * x - 1).rsqrt(),
    "atanh": lambda x, y: 1 / (1 - x * x),
    "erf": lambda x, y: (-x * x).exp() * (2 / math.sqrt(math.pi)),
    "sigmoid": lambda x, y: y * (1 - y),
    "fabs": lambda x, y: x.sign(),
}
_FLAT = ("floor", "ceil", "trunc", "rint", "sign")


def derivative(g: Value, y: Value, sources: list[Value], which: int) -> Value:
    op, arg = y._node.op, y._node.arg
    x = sources[which]
    match op:
        case Op.ADD | Op.CONTIGUOUS | Op.EXPAND | Op.ASSIGN | Op.COPY | Op.SHARD:
            return g
        case Op.NEG:
            return -g
        case Op.SUB:
            return -g if which else g
        case Op.MUL:
            return g * sources[1 - which]
        case Op.DIV:
            return -g * y / x if which else g / sources[1]
        case Op.MAX | Op.MIN:
            other = sources[1 - which]
            return (x < other if op is Op.MAX else x > other).where(0, x.eq(other).where(g / 2, g))
        case Op.WHERE:
            return sources[0].where(g, 0) if which == 1 else sources[0].where(0, g)
        case Op.CAST:
            return g.cast(x.dtype)
        case Op.MATH if arg in _FLAT:
            return g.zeros_like()
        case Op.MATH:
            return g * (_SLOPES[arg](x, y) if len(sources) == 1 else _partial(arg, y, sources[0], sources[1], which))
        case Op.JOIN:
            return g.narrow(arg.split.axis, sum(arg.split.sizes[:which]), arg.split.sizes[which])
        case Op.RESHAPE:
            return g.reshape(x.shape)
        case Op.PERMUTE:
            return g.permute([arg.index(axis) for axis in range(g.ndim)])
        case Op.SLICE | Op.PAD:
            return _adjoint_of_slice(g, y, x)
        case Op.WINDOW:
            rank = len(arg.strides)
            landed = g._apply(Op.UNWINDOW, Windows(arg.strides, arg.dilations, (*x.shape, *y.shape[-rank:])))
            return landed.sum(range(-rank, 0))
        case Op.UNWINDOW:
            # Each offset within the window reads its own layer of the gradient.
            rank = len(arg.strides)
            every = g.permute(*range(g.ndim - rank, g.ndim), *range(g.ndim - rank))
            windows = every._apply(Op.WINDOW, Windows(arg.strides, arg.dilations, (*x.shape[-rank:], *x.shape)))
            offsets = "KLMNOPQRST"[:rank]
            return g.einsum(f"{offsets}...{offsets}->...{offsets}", windows)
        case Op.GATHER:
            return x.zeros_like()._scatter(arg, sources[1], g, Op.ADD)
        case Op.UPDATE:
            return g._apply(Op.SLICE, arg) if which else g._apply(Op.UPDATE, arg, sources[1].zeros_like()._node)
        case Op.SCATTER:
            return _of_scatter(g, y, sources, which)
        case Op.FOLD:
            return _of_fold(g, y, x)
    raise TypeError(f"{op.name.lower()} has no gradient")


def _partial(name: str, y: Value, a: Value, b: Value, which: int) -> Value:
    if name == "pow":
        return (a.eq(0) & (b >= 0)).where(0, y * a.log()) if which else b.eq(0).where(0, b * a ** (b - 1))
    if name == "atan2":
        return (a.eq(0) & b.eq(0)).where(0, (-a if which else b) / (a * a + b * b))
    if name == "fmod":
        return -(a / b).trunc() if which else y.ones_like()
    return y.zeros_like() if which else a.sign() * y.sign()


def _adjoint_of_slice(g: Value, y: Value, x: Value) -> Value:
    region = y._node.arg._replace(sizes=x.shape)
    if y._node.op is Op.SLICE:
        return g._apply(Op.PAD, region)
    # Negative padding has cropped some elements. They need a place to be sliced from.
    margins = []
    for start, step, size, padded in zip(*region, y.shape):
        low, high = (start, start + step * (size - 1))[:: 1 if step > 0 else -1]
        margins.append((_overhang(-low), _overhang(high + 1 - padded)))
    starts = tuple(start + before if before else start for start, (before, _) in zip(region.starts, margins))
    return g.pad(margins)._apply(Op.SLICE, region._replace(starts=starts))


def _overhang(size: object) -> int:
    return max(size, 0) if isinstance(size, int) else 0


def _share_of_product(x: Value, zeros: Value, rest: Value) -> Value:
    """The product of the other factors, given how many of all are zero, and the product of those that are not."""
    is_zero = x.eq(0)
    return zeros.eq(is_zero.int()).where(rest / is_zero.where(1, x), 0)


def _of_fold(g: Value, y: Value, x: Value) -> Value:
    op, axes, _ = y._node.arg
    if op is Op.ADD:
        return g.expand(x.shape)
    if op is Op.MUL:
        return g * _share_of_product(x, x.eq(0).sum(axes, True), x.eq(0).where(1, x).prod(axes, True))
    is_chosen = x.eq(y).cast(x.dtype)
    return g / is_chosen.sum(axes, keepdim=True) * is_chosen


def _of_scatter(g: Value, y: Value, sources: list[Value], which: int) -> Value:
    (axis, op), (old, index, new) = y._node.arg, sources

    def at_source(x: Value) -> Value:
        return x._apply(Op.GATHER, axis, index._node) if which else x

    if op is None and not which:
        return g._scatter(axis, index, new.zeros_like(), None)
    if op is None or op is Op.ADD:
        return at_source(g)
    if op is Op.MUL:
        zeros = old.eq(0).int()._scatter(axis, index, new.eq(0).int(), Op.ADD)
        rest = old.eq(0).where(1, old)._scatter(axis, index, new.eq(0).where(1, new), Op.MUL)
        return at_source(g) * _share_of_product(sources[which], at_source(zeros), at_source(rest))
    is_chosen = new.eq(y._apply(Op.GATHER, axis, index._node))
    ties = old.eq(y).cast(g.dtype)._scatter(axis, index, is_chosen.cast(g.dtype), Op.ADD)
    return (is_chosen if which else old.eq(y)).where(at_source(g / ties), 0)
