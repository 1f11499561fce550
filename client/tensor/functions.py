"""Mathematical functions and activations, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Self, TypeVar

from tgd.client.tensor.arithmetic import Arithmetic, Operand, result_type
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.runtime import dtypes

T = TypeVar("T", bound="Functions")


def _function(name: str) -> Callable[[T], T]:
    return lambda self: self._as_float()._then(Op.MATH, name)


def _rounding(name: str) -> Callable[[T], T]:
    return lambda self: self._then(Op.MATH, name) if self.dtype.is_float else self.clone()


class Functions(Arithmetic):
    __slots__ = ()

    exp, exp2, expm1 = _function("exp"), _function("exp2"), _function("expm1")
    log, log2, log10, log1p = _function("log"), _function("log2"), _function("log10"), _function("log1p")
    sin, cos, tan = _function("sin"), _function("cos"), _function("tan")
    asin, acos, atan = _function("asin"), _function("acos"), _function("atan")
    sinh, cosh, tanh = _function("sinh"), _function("cosh"), _function("tanh")
    asinh, acosh, atanh = _function("asinh"), _function("acosh"), _function("atanh")
    sqrt, erf, sigmoid = _function("sqrt"), _function("erf"), _function("sigmoid")
    floor, ceil, trunc, round = _rounding("floor"), _rounding("ceil"), _rounding("trunc"), _rounding("rint")

    def _function_of_two(self, name: str, other: Operand, reverse: bool = False) -> Self:
        x, y = self._pair(other, reverse)
        return x._as_float()._then(Op.MATH, name, y._as_float().uop)

    def atan2(self, x: Operand) -> Self:
        return self._function_of_two("atan2", x)

    def copysign(self, x: Operand) -> Self:
        return self._function_of_two("copysign", x)

    def reciprocal(self) -> Self:
        return 1 / self

    def rsqrt(self) -> Self:
        return self._precisely(lambda x: 1 / x.sqrt())

    def square(self) -> Self:
        return self * self

    def abs(self) -> Self:
        if self.dtype.is_float:
            return self._then(Op.MATH, "fabs")
        return (self < 0).where(-self, self) if self.dtype.kind == "int" else self.clone()

    __abs__ = abs

    def sign(self) -> Self:
        if self.dtype.is_float:
            return self._then(Op.MATH, "sign")
        return self.clip(-1, 1) if self.dtype.kind == "int" else self.ne(0).cast(self.dtype)

    def _is_integral(self, other: Operand) -> bool:
        dtype = result_type(self.uop, self._operand(other))
        if dtype is dtypes.bool:
            raise TypeError("bools cannot be divided or raised to a power: cast them first")
        return dtype.is_integer

    def div(self, x: Operand, reverse: bool = False, rounding_mode: str | None = None) -> Self:
        """True division, or with `rounding_mode`, "floor" or "trunc". An integer divided by zero is zero."""
        if rounding_mode is None:
            return self._binary(Op.DIV, x, reverse)
        if rounding_mode not in ("floor", "trunc"):
            raise ValueError(f'rounding_mode is None, "floor" or "trunc", not {rounding_mode!r}')
        a, b = self._pair(x, reverse)
        if self._is_integral(x):
            down = self._binary(Op.IDIV, x, reverse)
            return down if rounding_mode == "floor" else down + ((a < 0).ne(b < 0) & (a % b).ne(0))
        if rounding_mode == "trunc":
            return (a / b).trunc()
        # Dividing first could round up to a whole number that the exact quotient is just short of.
        rest = a.fmod(b)
        whole = ((a - rest) / b).round() - (rest.ne(0) & (rest < 0).ne(b < 0)).cast(a.dtype)
        return b.eq(0).where((a / b).floor(), whole)

    def idiv(self, x: Operand, reverse: bool = False) -> Self:
        """Division that rounds toward zero, as in C."""
        return self.div(x, reverse, "trunc")

    def mod(self, x: Operand, reverse: bool = False) -> Self:
        """The remainder with the divisor's sign, as in Python."""
        if self._is_integral(x):
            return self._binary(Op.MOD, x, reverse)
        a, b = self._pair(x, reverse)
        rest = a.fmod(b)
        return (rest.ne(0) & (rest < 0).ne(b < 0)).where(rest + b, rest)

    def fmod(self, x: Operand) -> Self:
        """The remainder with the dividend's sign, as in C."""
        a, b = self._pair(x)
        return a - a.idiv(b) * b if self._is_integral(x) else self._function_of_two("fmod", x)

    def pow(self, x: Operand, reverse: bool = False) -> Self:
        exponent = None if reverse else self._operand(x)
        is_integral = self._is_integral(x)
        if exponent is not None and not isinstance(exponent, UOp):
            if is_integral and exponent < 0:
                raise ValueError("an integer cannot be raised to a negative power: cast it to a float first")
            if is_integral:
                return self._pair(x)[0]._whole_power(int(exponent))
            if exponent in (1, 2, 3, 4, -1, -2):
                whole = int(exponent)
                return self._precisely(lambda y: (y if whole > 0 else 1 / y)._whole_power(abs(whole)))
            if exponent in (0.5, -0.5):
                return self.sqrt() if exponent > 0 else self.rsqrt()
        if not is_integral:
            return self._function_of_two("pow", x, reverse)
        base, power = self._pair(x, reverse)
        result, square = self._tensor(1, base.dtype), base
        for bit in range(8 * base.dtype.itemsize - (base.dtype.kind == "int")):
            result, square = (power >> bit & 1).where(result * square, result), square * square
        return ((power < 0) & base.abs().ne(1)).where(0, result)

    def _whole_power(self, exponent: int) -> Self:
        if exponent < 2:
            return self.clone() if exponent else self._tensor(1, self.dtype).expand(self.shape)
        squared = self.square()._whole_power(exponent // 2)
        return squared * self if exponent % 2 else squared

    __pow__, __mod__ = pow, mod

    def __rpow__(self, other: Operand) -> Self:
        return self.pow(other, True)

    def __rmod__(self, other: Operand) -> Self:
        return self.mod(other, True)

    def __floordiv__(self, other: Operand) -> Self:
        return self.div(other, False, "floor")

    def __rfloordiv__(self, other: Operand) -> Self:
        return self.div(other, True, "floor")

    def clamp(self, min_: Operand = None, max_: Operand = None) -> Self:
        if min_ is None and max_ is None:
            raise ValueError("clamp needs a lower bound, an upper bound, or both")
        raised = self if min_ is None else self._bounded(min_, is_upper=False)
        return raised if max_ is None else raised._bounded(max_, is_upper=True)

    def _bounded(self, bound: Operand, is_upper: bool) -> Self:
        """A bound that is NaN gives NaN, though nothing is beyond it."""
        is_beyond: Self = self > bound if is_upper else self < bound
        if isinstance(limit := self._operand(bound), UOp):
            is_beyond = is_beyond | self._wrap(limit).isnan() if limit.dtype.is_float else is_beyond
        elif self.dtype.is_integer and isinstance(limit, int):  # which need not fit, if nothing can be beyond it
            return self.minimum(limit) if is_upper else self.maximum(limit)
        elif math.isnan(limit):
            is_beyond = is_beyond | True
        return is_beyond.where(bound, self)

    clip = clamp

    def lerp(self, end: Operand, weight: Operand) -> Self:
        start, stop = self._as_float()._pair(end)
        share = self._tensor(weight, start.dtype)
        return (share < 0.5).where(start + (stop - start) * share, stop - (stop - start) * (1 - share))

    def logaddexp(self, x: Operand) -> Self:
        a, b = self._as_float()._pair(x)
        is_unbounded = a.isinf() & a.eq(b)  # where their difference would be NaN
        gap = is_unbounded.where(0, a) - is_unbounded.where(0, b)
        return a.maximum(b) + (-gap.abs()).exp().log1p()

    def isnan(self) -> Self:
        return self.ne(self)

    def isinf(self, detect_positive: bool = True, detect_negative: bool = True) -> Self:
        x = self._as_float()
        return (x.eq(math.inf) & detect_positive) | (x.eq(-math.inf) & detect_negative)

    def isfinite(self) -> Self:
        return self._as_float().abs() < math.inf

    def isclose(self, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Self:
        a, b = self._as_float()._pair(other)
        is_near = ((a - b).abs() <= atol + rtol * b.abs()) & b.isfinite()
        return is_near | a.eq(b) | (a.isnan() & b.isnan() & equal_nan)

    # Activations. Where one has a kink, the gradient at it is PyTorch's.

    def relu(self) -> Self:
        return (self <= 0).where(0, self)

    def relu6(self) -> Self:
        return self.hardtanh(0, 6)

    def leaky_relu(self, neg_slope: float = 0.01) -> Self:
        return (self > 0).where(self, self * neg_slope)

    def hardtanh(self, min_val: float = -1, max_val: float = 1) -> Self:
        return (self <= min_val).where(min_val, (self >= max_val).where(max_val, self))

    def hardsigmoid(self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        return self._precisely(lambda x: (x * alpha + beta).hardtanh(0, 1))

    def hardswish(self) -> Self:
        return self._precisely(lambda x: x * (x + 3).relu6() / 6)

    def elu(self, alpha: float = 1.0) -> Self:
        return self._precisely(lambda x: (x > 0).where(x, x.clamp(max_=0).expm1() * alpha))

    def celu(self, alpha: float = 1.0) -> Self:
        return self._precisely(lambda x: (x > 0).where(x, (x.clamp(max_=0) / alpha).expm1() * alpha))

    def selu(self, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Self:
        return self._precisely(lambda x: x.elu(alpha) * gamma)

    def silu(self) -> Self:
        return self._precisely(lambda x: x * x.sigmoid())

    swish = silu

    def gelu(self, approximate: str = "tanh") -> Self:
        """With `approximate="none"`, the exact function."""
        if approximate == "none":
            return self._precisely(lambda x: 0.5 * x * (1 + (x * math.sqrt(0.5)).erf()))
        if approximate != "tanh":
            raise ValueError(f'approximate is "tanh" or "none", not {approximate!r}')
        # (1 + tanh(y)) / 2 is sigmoid(2y), which is the cheaper of the two.
        return self._precisely(lambda x: x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid())

    def quick_gelu(self) -> Self:
        return self._precisely(lambda x: x * (x * 1.702).sigmoid())

    def softplus(self, beta: float = 1.0) -> Self:
        return self._precisely(lambda x: (x * beta).logaddexp(0) / beta)

    def logsigmoid(self) -> Self:
        return -(-self._as_float()).softplus()

    def mish(self) -> Self:
        return self._precisely(lambda x: x * x.softplus().tanh())

    def softsign(self) -> Self:
        return self._precisely(lambda x: x / (1 + x.abs()))
