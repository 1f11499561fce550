"""Python's operators, such as `+`, `@` and `<`."""

from __future__ import annotations

from tgd.client.tensor.mixin import Self
from tgd.client.tensor.promotion import Operand
from tgd.compiler.ir.ops import Op


class Operators:
    __slots__ = ()
    __hash__ = object.__hash__

    def __add__(self: Self, other: Operand) -> Self:
        return self._binary(Op.ADD, other)

    def __radd__(self: Self, other: Operand) -> Self:
        return self._binary(Op.ADD, other, True)

    def __sub__(self: Self, other: Operand) -> Self:
        return self._binary(Op.SUB, other)

    def __rsub__(self: Self, other: Operand) -> Self:
        return self._binary(Op.SUB, other, True)

    def __mul__(self: Self, other: Operand) -> Self:
        return self._binary(Op.MUL, other)

    def __rmul__(self: Self, other: Operand) -> Self:
        return self._binary(Op.MUL, other, True)

    def __truediv__(self: Self, other: Operand) -> Self:
        return self._binary(Op.DIV, other)

    def __rtruediv__(self: Self, other: Operand) -> Self:
        return self._binary(Op.DIV, other, True)

    def __and__(self: Self, other: Operand) -> Self:
        return self._binary(Op.AND, other)

    def __rand__(self: Self, other: Operand) -> Self:
        return self._binary(Op.AND, other, True)

    def __or__(self: Self, other: Operand) -> Self:
        return self._binary(Op.OR, other)

    def __ror__(self: Self, other: Operand) -> Self:
        return self._binary(Op.OR, other, True)

    def __xor__(self: Self, other: Operand) -> Self:
        return self._binary(Op.XOR, other)

    def __rxor__(self: Self, other: Operand) -> Self:
        return self._binary(Op.XOR, other, True)

    def __floordiv__(self: Self, other: Operand) -> Self:
        return self.div(other, False, "floor")

    def __rfloordiv__(self: Self, other: Operand) -> Self:
        return self.div(other, True, "floor")

    def __mod__(self: Self, other: Operand) -> Self:
        return self.mod(other)

    def __rmod__(self: Self, other: Operand) -> Self:
        return self.mod(other, True)

    def __pow__(self: Self, other: Operand) -> Self:
        return self.pow(other)

    def __rpow__(self: Self, other: Operand) -> Self:
        return self.pow(other, True)

    def __lshift__(self: Self, other: Operand) -> Self:
        return self.lshift(other)

    def __rlshift__(self: Self, other: Operand) -> Self:
        return self.lshift(other, True)

    def __rshift__(self: Self, other: Operand) -> Self:
        return self.rshift(other)

    def __rrshift__(self: Self, other: Operand) -> Self:
        return self.rshift(other, True)

    def __matmul__(self: Self, other: Operand) -> Self:
        return self.matmul(other)

    def __rmatmul__(self: Self, other: Operand) -> Self:
        return self.matmul(other, True)

    def __lt__(self: Self, other: Operand) -> Self:
        return self._binary(Op.LT, other)

    def __gt__(self: Self, other: Operand) -> Self:
        return self._binary(Op.LT, other, True)

    def __le__(self: Self, other: Operand) -> Self:
        return self._binary(Op.LE, other)

    def __ge__(self: Self, other: Operand) -> Self:
        return self._binary(Op.LE, other, True)

    def __eq__(self: Self, other: Operand) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self._binary(Op.EQ, other)

    def __ne__(self: Self, other: Operand) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self._binary(Op.NE, other)

    def __neg__(self: Self) -> Self:
        return self.neg()

    def __pos__(self: Self) -> Self:
        return self.clone()

    def __abs__(self: Self) -> Self:
        return self.abs()

    def __invert__(self: Self) -> Self:
        return self.bitwise_not()
