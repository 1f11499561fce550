"""Operators that work element by element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from tgd.client.tensor import Tensor
from tgd.client.tensor.promotion import result_type
from tgd.compiler.ir.ops import Op
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType
from tgd.torch.lazy.templates import Context, Slot
from tgd.torch.lazy.types import Unsupported, tgd_type
from tgd.torch.operators.table import LOWERINGS, lowers, named


def pointwise(names: str, function: Callable[..., Any]) -> None:
    """The function gets each operand as a tensor, of the type that the result is computed in."""

    @lowers(names, takes_slots=True)
    def lowering(context: Context, *args: Any, **kwargs: Any) -> Any:
        def converted(value: Any) -> Any:
            return value if value is None or isinstance(value, str) else context.tensor(value, context.exact)

        return function(*map(converted, args), **{name: converted(value) for name, value in kwargs.items()})


def of_c_library(name: str) -> Callable[..., Tensor]:
    return lambda x, *others: x._apply(Op.MATH, name, *(other._node for other in others))


for _name in [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "ceil",
    "copysign",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "fmod",
    "log",
    "log10",
    "log1p",
    "log2",
    "maximum",
    "minimum",
    "neg",
    "reciprocal",
    "relu",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
]:
    pointwise(_name, getattr(Tensor, _name))
for _name in ("erfc", "hypot", "lgamma"):
    pointwise(_name, of_c_library(_name))

pointwise("add", lambda a, b, alpha=1: a + b * alpha)
pointwise("sub", lambda a, b, alpha=1: a - b * alpha)
pointwise("rsub", lambda a, b, alpha: b - a * alpha)
pointwise("mul", operator.mul)
pointwise("div", lambda a, b, rounding_mode=None: a.div(b, rounding_mode=rounding_mode))
pointwise("floor_divide", operator.floordiv)
pointwise("remainder", operator.mod)
pointwise("addcmul", lambda x, a, b, value: x + value * a * b)
pointwise("addcdiv", lambda x, a, b, value: x + value * a / b)
pointwise("fmax", lambda a, b: (b.isnan() | (a > b)).where(a, b))
pointwise("fmin", lambda a, b: (b.isnan() | (a < b)).where(a, b))
pointwise("lerp", lambda a, b, share: (share.abs() < 0.5).where(a + (b - a) * share, b - (b - a) * (1 - share)))
pointwise("clamp", Tensor.clamp)
pointwise("clamp_min", lambda x, low: x.clamp(low, None))
pointwise("clamp_max", lambda x, high: x.clamp(None, high))
pointwise("round.default", Tensor.round)
pointwise("sgn", Tensor.sign)
pointwise("angle", lambda x: x.isnan().where(x, (x < 0).cast(x.dtype) * math.pi))
pointwise("pow.Tensor_Tensor pow.Scalar", operator.pow)
pointwise("gelu", lambda x, approximate: x.gelu(approximate))
pointwise("bitwise_left_shift __lshift__", Tensor.lshift)
pointwise("bitwise_right_shift __rshift__", Tensor.rshift)
pointwise("hardshrink_backward softshrink_backward", lambda g, x, limit: (x.abs() <= limit).where(0, g))
pointwise("threshold_backward", lambda g, x, limit: (x <= limit).where(0, g))


def _for_each(name: str, overloads: str = "") -> None:
    """An optimizer's operator on lists of tensors is one call, and so costs far less than one for each tensor."""
    of_one = LOWERINGS[next(op for op in named(name) if op._overloadname in ("Tensor", "default"))]

    @lowers(" ".join(f"_foreach_{name}.{each}" for each in overloads.split()) or f"_foreach_{name}", takes_slots=True)
    def lowering(context: Context, *args: Any, **kwargs: Any) -> Any:
        count = len(context.results)
        rows = zip(context.results, *(arg if isinstance(arg, list) else [arg] * count for arg in args))
        return [of_one(context.expecting([spec], context.device), *own, **kwargs) for spec, *own in rows]


for _name in [
    "abs",
    "add",
    "clamp_max",
    "clamp_min",
    "div",
    "lerp",
    "maximum",
    "minimum",
    "mul",
    "neg",
    "reciprocal",
    "sign",
    "sqrt",
    "sub",
]:
    _for_each(_name)
for _name in ("addcdiv", "addcmul"):
    _for_each(_name, "Scalar ScalarList")


@lowers("pow.Tensor_Scalar")
def _power(context: Context, x: Tensor, exponent: float) -> Tensor:
    return context.tensor(x, context.exact) ** exponent


@lowers("nextafter")
def _next_after(context: Context, x: Tensor, toward: Tensor) -> Tensor:
    if context.dtype.is_half:
        raise Unsupported("it for floats of 16 bits")
    return of_c_library("nextafter")(x.cast(context.dtype), toward.cast(context.dtype))


def _common_type(a: Tensor, b: Any) -> DType:
    if isinstance(b, Slot) and b.is_whole:
        return a.dtype
    if isinstance(b, Slot | float):
        return a.dtype if a.dtype.is_float else tgd_type(torch.get_default_dtype())
    dtype = result_type(a._node, b._node if isinstance(b, Tensor) else b)
    return dtypes.int64 if a.dtype is dtypes.bool and dtype.is_integer else dtype


def _comparison(name: str) -> None:
    @lowers(name, takes_slots=True)
    def lowering(context: Context, a: Any, b: Any) -> Any:
        dtype = _common_type(a, b) if isinstance(a, Tensor) else _common_type(b, a)
        return getattr(operator, name)(context.tensor(a, dtype), context.tensor(b, dtype))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)

lowers("logical_and")(lambda _, a, b: a.bool() & b.bool())
lowers("logical_or")(lambda _, a, b: a.bool() | b.bool())
lowers("logical_xor")(lambda _, a, b: a.bool() ^ b.bool())
lowers("logical_not")(lambda _, x: x.logical_not())
lowers("isnan")(lambda _, x: x.isnan())
lowers("isinf")(lambda _, x: x.isinf())
lowers("signbit")(lambda _, x: x._as_tensor(1, x.dtype).copysign(x) < 0 if x.dtype.is_float else x < 0)


@lowers("where.self", takes_slots=True)
def _where(context: Context, condition: Tensor, a: Any, b: Any) -> Tensor:
    return condition.where(context.tensor(a, context.dtype), context.tensor(b, context.dtype))


@lowers("masked_fill", takes_slots=True)
def _masked_fill(context: Context, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return mask.where(context.tensor(value, x.dtype), x)


@lowers("frexp.Tensor")
def _split_exponent(context: Context, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.cast(context.exact)
    fraction_bits, bias = (52, 1022) if x.dtype is dtypes.float64 else (23, 126)
    is_tiny, is_special = x.abs() < 2.0**-bias, x.eq(0) | ~x.isfinite()
    bits = is_tiny.where(x * 2.0**fraction_bits, x).bitcast(dtypes.SIGNED[x.dtype.itemsize])
    exponent = (bits >> fraction_bits & 2 * bias + 3) - bias
    fraction = (bits - (exponent << fraction_bits)).bitcast(x.dtype)
    return is_special.where(x, fraction), is_special.where(0, is_tiny.where(exponent - fraction_bits, exponent))
