"""Arithmetic, comparisons and bits, element by element. Operands broadcast, and mix types as in PyTorch."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from tgd.client.tensor.base import TensorBase
from tgd.client.tensor.mixin import Self
from tgd.client.tensor.promotion import Operand, as_node, check_fits, result_type
from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import COMPARISONS, INDEX, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.sizes import tidy
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, Number

_INTEGRAL = frozenset({Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR})
_DIVISIONS = frozenset({Op.IDIV, Op.MOD})
_NEUTRAL = {Op.ADD: 0, Op.SUB: 0, Op.MUL: 1, Op.DIV: 1}


class Arithmetic:
    __slots__ = ()

    def _operand(self: Self, value: Operand, dtype: DType | None = None) -> UOp | Number:
        """A tensor's node, a size that varies, or a Python number."""
        if isinstance(value, TensorBase):
            return value._node
        if isinstance(value, float | int | np.generic):
            number = value.item() if isinstance(value, np.generic) else value
            if isinstance(number, float | int):
                return number
        if isinstance(value, UOp):
            return tidy(value) if value.dtype is INDEX else value
        if isinstance(value, list | tuple | np.ndarray):
            return self._from_data(value, self.device, dtype)._node
        raise TypeError(f"a tensor cannot be combined with {type(value).__name__}")

    def _as_tensor(self: Self, value: Operand, dtype: DType) -> Self:
        """An operand as a tensor of that type."""
        node = as_node(self._operand(value, dtype), dtype)
        return self._wrap(node if node.device else UOp(Op.FILL, dtype, (node,), Place((), self.device)))

    def _ensure_tensor(self: Self, value: Any) -> Self:
        """A tensor as it is, or an array or a list as one of its own type, on this tensor's device."""
        return cast(Self, value) if isinstance(value, TensorBase) else self._from_data(value, self.device)

    def _as_stored(self: Self, value: Operand) -> Self:
        """A value that is to be stored in this tensor's elements."""
        check_fits(value, self.dtype)
        return self._as_tensor(value, self.dtype)

    def _binary(self: Self, op: Op, other: Operand, is_reflected: bool = False) -> Self:
        mine: UOp = self._node
        theirs = self._operand(other)
        result = dtype = result_type(mine, theirs)
        is_number = not isinstance(theirs, UOp)
        if op is Op.DIV and not dtype.is_float:
            result = dtype = dtypes.float32
        if (op in _INTEGRAL and dtype.is_float) or (dtype is dtypes.bool and op in (Op.SUB, Op.SHL, Op.SHR)):
            raise TypeError(f"{op.name.lower()} is not defined on {dtype}")
        if op in COMPARISONS:
            result = dtypes.bool
        elif is_number and dtype.is_half:
            dtype = dtypes.float32  # so that the number is not rounded first
        # Sums and bits wrap. To the others, a number outside the type has to keep its value.
        if dtype.is_integer and not isinstance(theirs, UOp) and not dtype.min <= theirs <= dtype.max:
            if op in COMPARISONS:
                mine, theirs, dtype = (mine.cast(dtype) & 0), 1 if theirs > 0 else -1, dtypes.int32
            elif op in (Op.MAX, Op.MIN):
                if (op is Op.MAX) == (theirs > 0):  # it would be the result
                    raise ValueError(f"{theirs} does not fit {dtype}")
                return self.astype(result)
            elif not -(1 << 63) <= theirs < 1 << (63 if op in _DIVISIONS else 64):
                raise ValueError(f"{theirs} does not fit int64")
            elif op in _DIVISIONS:
                dtype = dtypes.int64
        if is_number and theirs == _NEUTRAL.get(op) and (op in (Op.ADD, Op.MUL) or not is_reflected):
            return self.clone() if result is mine.dtype else self.cast(result)
        # A driver turns division and shifts by a constant into something far cheaper.
        is_constant = op in (Op.IDIV, Op.MOD, Op.SHL, Op.SHR) and not is_reflected
        a, b = mine.cast(dtype), as_node(theirs, dtype, is_constant)
        return self._wrap((b.apply(op, a) if is_reflected else a.apply(op, b)).cast(result))

    def add(self: Self, x: Operand, reverse: bool = False) -> Self:
        """`self + x`, or with `reverse`, `x + self`."""
        return self._binary(Op.ADD, x, reverse)

    def sub(self: Self, x: Operand, reverse: bool = False) -> Self:
        """`self - x`, or with `reverse`, `x - self`."""
        return self._binary(Op.SUB, x, reverse)

    def mul(self: Self, x: Operand, reverse: bool = False) -> Self:
        """`self * x`, or with `reverse`, `x * self`."""
        return self._binary(Op.MUL, x, reverse)

    def bitwise_and(self: Self, x: Operand, reverse: bool = False) -> Self:
        """`self & x`, for integers or bools."""
        return self._binary(Op.AND, x, reverse)

    def bitwise_or(self: Self, x: Operand, reverse: bool = False) -> Self:
        """`self | x`, for integers or bools."""
        return self._binary(Op.OR, x, reverse)

    def bitwise_xor(self: Self, x: Operand, reverse: bool = False) -> Self:
        """`self ^ x`, for integers or bools."""
        return self._binary(Op.XOR, x, reverse)

    def eq(self: Self, other: Operand) -> Self:
        """`self == other`, as a tensor of bools."""
        return self._binary(Op.EQ, other)

    def ne(self: Self, other: Operand) -> Self:
        """`self != other`, as a tensor of bools."""
        return self._binary(Op.NE, other)

    def maximum(self: Self, other: Operand) -> Self:
        """The greater of each pair of elements, or NaN if either is NaN."""
        return self._binary(Op.MAX, other)

    def minimum(self: Self, other: Operand) -> Self:
        """The lesser of each pair of elements, or NaN if either is NaN."""
        return self._binary(Op.MIN, other)

    def neg(self: Self) -> Self:
        """`-self`."""
        if self.dtype is dtypes.bool:
            raise TypeError("bools cannot be negated: use ~ or logical_not()")
        return self._apply(Op.NEG)

    def bitwise_not(self: Self) -> Self:
        """`~self`: each bit of an integer flipped, or each bool negated."""
        return self ^ (True if self.dtype is dtypes.bool else -1)

    def logical_not(self: Self) -> Self:
        """True where an element is zero or false."""
        return ~self.bool()

    def lshift(self: Self, x: Operand, reverse: bool = False) -> Self:
        """`self << x`, or with `reverse`, `x << self`. A count beyond the type's width shifts every bit out."""
        return self._shift(Op.SHL, x, reverse)

    def rshift(self: Self, x: Operand, reverse: bool = False) -> Self:
        """`self >> x`, or with `reverse`, `x >> self`. A signed integer keeps its sign."""
        return self._shift(Op.SHR, x, reverse)

    def _shift(self: Self, op: Op, other: Operand, reverse: bool) -> Self:
        """C takes the count modulo the width. Here a count past the width shifts everything out."""
        dtype = result_type(self._node, self._operand(other))
        bits = 8 * dtype.itemsize
        if not reverse and isinstance(other, int) and 0 <= other < bits:
            return self._binary(op, other)
        x, count = self._promoted_with(other, reverse)
        emptied = x._binary(op, bits - 1) if op is Op.SHR and dtype.kind == "int" else 0
        return ((count >= 0) & (count < bits)).where(x._binary(op, count), emptied)

    def _promoted_with(self: Self, other: Operand, reverse: bool = False) -> tuple[Self, Self]:
        """Both operands as tensors of their common type."""
        dtype = result_type(self._node, self._operand(other))
        mine, theirs = self.cast(dtype), self._as_tensor(other, dtype)
        return (theirs, mine) if reverse else (mine, theirs)

    def where(self: Self, x: Operand, y: Operand) -> Self:
        """`x` where this tensor is true, and `y` elsewhere. Unlike in PyTorch, this tensor is the condition."""
        first, second = self._operand(x), self._operand(y)
        dtype = result_type(first, second)
        check_fits(first, dtype)
        check_fits(second, dtype)
        return self._wrap(self._node.cast(dtypes.bool).where(as_node(first, dtype), as_node(second, dtype)))

    def masked_fill(self: Self, mask: Operand, value: Operand) -> Self:
        """A tensor with `value` where `mask` is true, and this tensor's elements elsewhere."""
        return self._as_tensor(mask, dtypes.bool).where(self._as_stored(value), self)
