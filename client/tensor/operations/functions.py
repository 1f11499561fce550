"""Mathematical functions, element by element."""

from __future__ import annotations

import math

from tgd.client.tensor.mixin import Self
from tgd.client.tensor.promotion import Operand, result_type
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.runtime import dtypes


class Functions:
    __slots__ = ()

    def exp(self: Self) -> Self:
        """e to the power of each element."""
        return self._as_float()._apply(Op.MATH, "exp")

    def exp2(self: Self) -> Self:
        """2 to the power of each element."""
        return self._as_float()._apply(Op.MATH, "exp2")

    def expm1(self: Self) -> Self:
        """`exp(x) - 1`, accurate also near zero."""
        return self._as_float()._apply(Op.MATH, "expm1")

    def log(self: Self) -> Self:
        """The natural logarithm."""
        return self._as_float()._apply(Op.MATH, "log")

    def log2(self: Self) -> Self:
        """The logarithm to base 2."""
        return self._as_float()._apply(Op.MATH, "log2")

    def log10(self: Self) -> Self:
        """The logarithm to base 10."""
        return self._as_float()._apply(Op.MATH, "log10")

    def log1p(self: Self) -> Self:
        """`log(1 + x)`, accurate also near zero."""
        return self._as_float()._apply(Op.MATH, "log1p")

    def sin(self: Self) -> Self:
        """The sine of angles in radians."""
        return self._as_float()._apply(Op.MATH, "sin")

    def cos(self: Self) -> Self:
        """The cosine of angles in radians."""
        return self._as_float()._apply(Op.MATH, "cos")

    def tan(self: Self) -> Self:
        """The tangent of angles in radians."""
        return self._as_float()._apply(Op.MATH, "tan")

    def asin(self: Self) -> Self:
        """The inverse sine, in radians."""
        return self._as_float()._apply(Op.MATH, "asin")

    def acos(self: Self) -> Self:
        """The inverse cosine, in radians."""
        return self._as_float()._apply(Op.MATH, "acos")

    def atan(self: Self) -> Self:
        """The inverse tangent, in radians."""
        return self._as_float()._apply(Op.MATH, "atan")

    def sinh(self: Self) -> Self:
        """The hyperbolic sine."""
        return self._as_float()._apply(Op.MATH, "sinh")

    def cosh(self: Self) -> Self:
        """The hyperbolic cosine."""
        return self._as_float()._apply(Op.MATH, "cosh")

    def tanh(self: Self) -> Self:
        """The hyperbolic tangent."""
        return self._as_float()._apply(Op.MATH, "tanh")

    def asinh(self: Self) -> Self:
        """The inverse hyperbolic sine."""
        return self._as_float()._apply(Op.MATH, "asinh")

    def acosh(self: Self) -> Self:
        """The inverse hyperbolic cosine."""
        return self._as_float()._apply(Op.MATH, "acosh")

    def atanh(self: Self) -> Self:
        """The inverse hyperbolic tangent."""
        return self._as_float()._apply(Op.MATH, "atanh")

    def sqrt(self: Self) -> Self:
        """The square root."""
        return self._as_float()._apply(Op.MATH, "sqrt")

    def erf(self: Self) -> Self:
        """The Gauss error function."""
        return self._as_float()._apply(Op.MATH, "erf")

    def sigmoid(self: Self) -> Self:
        """The logistic function, `1 / (1 + exp(-x))`."""
        return self._as_float()._apply(Op.MATH, "sigmoid")

    def floor(self: Self) -> Self:
        """Rounds down to a whole number."""
        return self._apply(Op.MATH, "floor") if self.dtype.is_float else self.clone()

    def ceil(self: Self) -> Self:
        """Rounds up to a whole number."""
        return self._apply(Op.MATH, "ceil") if self.dtype.is_float else self.clone()

    def trunc(self: Self) -> Self:
        """Rounds toward zero."""
        return self._apply(Op.MATH, "trunc") if self.dtype.is_float else self.clone()

    def round(self: Self) -> Self:
        """Rounds to the nearest whole number, and a half to the even one."""
        return self._apply(Op.MATH, "rint") if self.dtype.is_float else self.clone()

    def _function_of_two(self: Self, name: str, other: Operand, reverse: bool = False) -> Self:
        x, y = self._promoted_with(other, reverse)
        return x._as_float()._apply(Op.MATH, name, y._as_float()._node)

    def atan2(self: Self, x: Operand) -> Self:
        """The angle of the point (`x`, `self`), in radians from -pi to pi."""
        return self._function_of_two("atan2", x)

    def copysign(self: Self, x: Operand) -> Self:
        """The magnitude of each element, with the sign of `x`."""
        return self._function_of_two("copysign", x)

    def reciprocal(self: Self) -> Self:
        """`1 / self`."""
        return 1 / self

    def rsqrt(self: Self) -> Self:
        """`1 / sqrt(self)`."""
        return self._upcasting(lambda x: 1 / x.sqrt())

    def square(self: Self) -> Self:
        """`self * self`."""
        return self * self

    def abs(self: Self) -> Self:
        """The absolute value."""
        if self.dtype.is_float:
            return self._apply(Op.MATH, "fabs")
        return (self < 0).where(-self, self) if self.dtype.kind == "int" else self.clone()

    def sign(self: Self) -> Self:
        """-1, 0 or 1, as an element is negative, zero or positive."""
        if self.dtype.is_float:
            return self._apply(Op.MATH, "sign")
        return self.clip(-1, 1) if self.dtype.kind == "int" else self.ne(0).cast(self.dtype)

    def _is_integral(self: Self, other: Operand) -> bool:
        dtype = result_type(self._node, self._operand(other))
        if dtype is dtypes.bool:
            raise TypeError("bools cannot be divided or raised to a power: cast them first")
        return dtype.is_integer

    def div(self: Self, x: Operand, reverse: bool = False, rounding_mode: str | None = None) -> Self:
        """True division, or with `rounding_mode`, "floor" or "trunc". An integer divided by zero is zero."""
        if rounding_mode is None:
            return self._binary(Op.DIV, x, reverse)
        if rounding_mode not in ("floor", "trunc"):
            raise ValueError(f'rounding_mode is None, "floor" or "trunc", not {rounding_mode!r}')
        a, b = self._promoted_with(x, reverse)
        if self._is_integral(x):
            down = self._binary(Op.IDIV, x, reverse)
            return down if rounding_mode == "floor" else down + ((a < 0).ne(b < 0) & (a % b).ne(0))
        if rounding_mode == "trunc":
            return (a / b).trunc()
        # Dividing first could round up to a whole number that the exact quotient is just short of.
        rest = a.fmod(b)
        whole = ((a - rest) / b).round() - (rest.ne(0) & (rest < 0).ne(b < 0)).cast(a.dtype)
        return b.eq(0).where((a / b).floor(), whole)

    def idiv(self: Self, x: Operand, reverse: bool = False) -> Self:
        """Division that rounds toward zero, as in C."""
        return self.div(x, reverse, "trunc")

    def mod(self: Self, x: Operand, reverse: bool = False) -> Self:
        """The remainder with the divisor's sign, as in Python."""
        if self._is_integral(x):
            return self._binary(Op.MOD, x, reverse)
        a, b = self._promoted_with(x, reverse)
        rest = a.fmod(b)
        return (rest.ne(0) & (rest < 0).ne(b < 0)).where(rest + b, rest)

    def fmod(self: Self, x: Operand) -> Self:
        """The remainder with the dividend's sign, as in C."""
        a, b = self._promoted_with(x)
        return a - a.idiv(b) * b if self._is_integral(x) else self._function_of_two("fmod", x)

    def pow(self: Self, x: Operand, reverse: bool = False) -> Self:
        """`self ** x`, or with `reverse`, `x ** self`."""
        exponent = None if reverse else self._operand(x)
        is_integral = self._is_integral(x)
        if exponent is not None and not isinstance(exponent, UOp):
            if is_integral and exponent < 0:
                raise ValueError("an integer cannot be raised to a negative power: cast it to a float first")
            if is_integral:
                return self._promoted_with(x)[0]._integer_power(int(exponent))
            if exponent in (1, 2, 3, 4, -1, -2):
                whole = int(exponent)
                return self._upcasting(lambda y: (y if whole > 0 else 1 / y)._integer_power(abs(whole)))
            if exponent in (0.5, -0.5):
                return self.sqrt() if exponent > 0 else self.rsqrt()
        if not is_integral:
            return self._function_of_two("pow", x, reverse)
        base, power = self._promoted_with(x, reverse)
        result, square = self._as_tensor(1, base.dtype), base
        for bit in range(8 * base.dtype.itemsize - (base.dtype.kind == "int")):
            result, square = (power >> bit & 1).where(result * square, result), square * square
        return ((power < 0) & base.abs().ne(1)).where(0, result)

    def _integer_power(self: Self, exponent: int) -> Self:
        if exponent < 2:
            return self.clone() if exponent else self._as_tensor(1, self.dtype).expand(self.shape)
        squared = self.square()._integer_power(exponent // 2)
        return squared * self if exponent % 2 else squared

    def clamp(self: Self, min_: Operand = None, max_: Operand = None) -> Self:
        """Each element, raised to at least `min_` and then lowered to at most `max_`. One of them may be None.

        They can also be given as `min=` and `max=`. `clip` is another name for this method.
        """
        if min_ is None and max_ is None:
            raise ValueError("clamp needs a lower bound, an upper bound, or both")
        raised = self if min_ is None else self._bounded(min_, is_upper=False)
        return raised if max_ is None else raised._bounded(max_, is_upper=True)

    def _bounded(self: Self, bound: Operand, is_upper: bool) -> Self:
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

    def lerp(self: Self, end: Operand, weight: Operand) -> Self:
        """Linear interpolation: `self + weight * (end - self)`."""
        start, stop = self._as_float()._promoted_with(end)
        share = self._as_tensor(weight, start.dtype)
        return (share < 0.5).where(start + (stop - start) * share, stop - (stop - start) * (1 - share))

    def logaddexp(self: Self, x: Operand) -> Self:
        """`log(exp(self) + exp(x))`, without overflow."""
        a, b = self._as_float()._promoted_with(x)
        is_unbounded = a.isinf() & a.eq(b)  # where their difference would be NaN
        gap = is_unbounded.where(0, a) - is_unbounded.where(0, b)
        return a.maximum(b) + (-gap.abs()).exp().log1p()

    def isnan(self: Self) -> Self:
        """True where an element is NaN."""
        return self.ne(self)

    def isinf(self: Self, detect_positive: bool = True, detect_negative: bool = True) -> Self:
        """True where an element is infinite. Either sign can be left out."""
        x = self._as_float()
        return (x.eq(math.inf) & detect_positive) | (x.eq(-math.inf) & detect_negative)

    def isfinite(self: Self) -> Self:
        """True where an element is neither infinite nor NaN."""
        return self._as_float().abs() < math.inf

    def isclose(self: Self, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Self:
        """True where `abs(self - other) <= atol + rtol * abs(other)`."""
        a, b = self._as_float()._promoted_with(other)
        is_near = ((a - b).abs() <= atol + rtol * b.abs()) & b.isfinite()
        return is_near | a.eq(b) | (a.isnan() & b.isnan() & equal_nan)
