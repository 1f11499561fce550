"""Arithmetic, logic, activations and casts. ONNX broadcasts as NumPy does, and keeps its operands' type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

from tgd.client.tensor import Tensor
from tgd.onnx.operators.registry import Call, operator
from tgd.onnx.values import Unsupported, Value, dtype_of, is_small, on_client
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

_SAME_NAME = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor HardSwish Log Log1p Mish Neg
Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"""
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b if a.dtype.is_float else a.idiv(b),
    "Equal": lambda a, b: a.eq(b),
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "PRelu": lambda x, slope: (x < 0).where(x * slope, x),
    **dict.fromkeys(("And", "BitwiseAnd"), lambda a, b: a & b),
    **dict.fromkeys(("Or", "BitwiseOr"), lambda a, b: a | b),
    **dict.fromkeys(("Xor", "BitwiseXor"), lambda a, b: a ^ b),
}


def _method(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: getattr(x, name)().cast(x.dtype)


for _name in _SAME_NAME.split():
    operator(_name)(_method(_name.lower()))
for _name, _function in _BINARY.items():
    operator(_name)(_function)
operator("Not")(operator("BitwiseNot")(_method("bitwise_not")))
operator("IsNaN")(lambda x: x.isnan())
operator("Where")(lambda condition, x, y: condition.where(x, y))
operator("Max")(lambda *terms: functools.reduce(Tensor.maximum, terms))
operator("Min")(lambda *terms: functools.reduce(Tensor.minimum, terms))
operator("Sum")(lambda *terms: functools.reduce(Tensor.add, terms))
operator("Mean")(lambda *terms: functools.reduce(Tensor.add, terms) / len(terms))


def widened(x: Tensor) -> Tensor:
    """A computation of several steps on 16-bit floats is made in float32, and rounded once."""
    return x.float() if x.dtype.is_half else x


@operator("Pow")
def power(x: Tensor, y: Value, *, call: Call) -> Tensor:
    if x.dtype.is_float and is_small(y) and y.size == 1 and y.ndim <= x.ndim:
        return x ** float(y.item())  # a small whole power is a few products
    exponent = call.tensor(y)
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return x ** exponent.cast(x.dtype)
    exact = dtypes.float64 if x.dtype.itemsize == 8 else dtypes.float32
    return (x.cast(exact) ** exponent.cast(exact)).cast(x.dtype)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    if fmod:
        return a.fmod(b)
    return (a % b).copysign(b) if a.dtype.is_float else a % b


@operator("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf(bool(detect_positive), bool(detect_negative))


@operator("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else x.clip(low, high)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.elu(alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.celu(alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return x.selu(alpha, gamma)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return x.gelu(approximate)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return x.hardsigmoid(alpha, beta)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.leaky_relu(alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x > alpha).where(x, 0)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (widened(x) * (widened(x) * alpha).sigmoid()).cast(x.dtype)


# `saturate` and `round_mode` only apply to 8-bit floats, which are refused.


@operator("Cast")
def cast(x: Tensor, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(to)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, call: Call, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.astype(dtype_of(like).dtype) if is_small(x) else call.tensor(x).cast(dtype_of(like))


@operator("BitCast")
def bit_cast(x: Tensor, *, to: DType) -> Tensor:
    if to.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {to} differ in width")
    return x.bitcast(to)


@operator("Dropout")
def dropout(x: Tensor, ratio: Value = 0.5, training_mode: bool = False, *, seed: Any = None) -> tuple[Tensor, Tensor]:
    if training_mode and on_client(ratio):
        raise Unsupported("in training mode")
    return x, x.ones_like(dtype=dtypes.bool)
