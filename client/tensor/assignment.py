"""Giving a tensor a new value: `assign`, `replace`, and operators such as `+=`."""

from __future__ import annotations

from tgd.client.tensor.base import TensorBase
from tgd.client.tensor.mixin import Self
from tgd.client.tensor.promotion import CATEGORY, Operand
from tgd.compiler.ir.ops import Op


class Assignment:
    __slots__ = ()

    def assign(self: Self, value: Operand) -> Self:
        """Gives this tensor a new value. Whatever was made from the old one, slices included, keeps that."""
        if isinstance(value, TensorBase) and value.dtype is not self.dtype:
            raise TypeError(f"cannot assign {value!r} to {self!r}: cast it first")
        self._assign(self._as_stored(value).expand(self.shape)._node)
        return self

    def replace(self: Self, value: Self) -> Self:
        """As `assign`, but the value may have another type or device."""
        if value.shape != self.shape:
            raise ValueError(f"cannot replace a tensor of shape {self.shape} with one of shape {value.shape}")
        self._replace(value.clone()._node)
        return self

    def _in_place(self: Self, op: Op, other: Operand) -> Self:
        self._node_to_update()
        result = self._binary(op, other)
        if CATEGORY[result.dtype.kind] > CATEGORY[self.dtype.kind]:
            raise TypeError(f"the result is {result.dtype}, which cannot be stored in a tensor of {self.dtype}")
        return self.assign(result.cast(self.dtype))

    def __iadd__(self: Self, other: Operand) -> Self:
        return self._in_place(Op.ADD, other)

    def __isub__(self: Self, other: Operand) -> Self:
        return self._in_place(Op.SUB, other)

    def __imul__(self: Self, other: Operand) -> Self:
        return self._in_place(Op.MUL, other)

    def __itruediv__(self: Self, other: Operand) -> Self:
        return self._in_place(Op.DIV, other)

    def __iand__(self: Self, other: Operand) -> Self:
        return self._in_place(Op.AND, other)

    def __ior__(self: Self, other: Operand) -> Self:
        return self._in_place(Op.OR, other)

    def __ixor__(self: Self, other: Operand) -> Self:
        return self._in_place(Op.XOR, other)
