"""Operators, comparisons and casts, with PyTorch's rules for mixing types."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from tgd.client.lazy.tracing import size_as
from tgd.client.lazy.values import scalar
from tgd.client.tensor.base import TensorBase
from tgd.client.tensor.movement import Movement
from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import COMPARISONS, INDEX, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.sizes import tidy
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, DTypeLike, Number, as_dtype, promote

Operand: TypeAlias = Any  # a tensor, a number, a bound Variable, or an array or a list that can be made a tensor
T = TypeVar("T", bound="Arithmetic")

_CATEGORY = {"bool": 0, "uint": 1, "int": 1, "float": 2}
_INTEGRAL = frozenset({Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR})
_UNWRAPPED = frozenset({Op.IDIV, Op.MOD})
_NEUTRAL = {Op.ADD: 0, Op.SUB: 0, Op.MUL: 1, Op.DIV: 1}


def _operator(op: Op, is_reflected: builtins.bool = False) -> Callable[[T, Operand], T]:
    return lambda self, other: self._binary(op, other, is_reflected)


def _method(op: Op) -> Callable[..., Any]:
    def method(self: T, x: Operand, reverse: builtins.bool = False) -> T:
        return self._binary(op, x, reverse)

    return method


def _in_place(op: Op) -> Callable[[T, Operand], T]:
    def update(self: T, other: Operand) -> T:
        self._current()
        result = self._binary(op, other)
        if _CATEGORY[result.dtype.kind] > _CATEGORY[self.dtype.kind]:
            raise TypeError(f"the result is {result.dtype}, which cannot be stored in a tensor of {self.dtype}")
        return self.assign(result.cast(self.dtype))

    return update


class Arithmetic(Movement):
    __slots__ = ()
    __hash__ = object.__hash__

    def _operand(self, value: Operand, dtype: DType | None = None) -> UOp | Number:
        """A tensor's node, a size that varies, or a Python number."""
        if isinstance(value, TensorBase):
            return value.uop
        if isinstance(value, builtins.float | builtins.int | np.generic):
            number = value.item() if isinstance(value, np.generic) else value
            if isinstance(number, builtins.float | builtins.int):
                return number
        if isinstance(value, UOp):
            return tidy(value) if value.dtype is INDEX else value
        if isinstance(value, list | tuple | np.ndarray):
            return type(self)(value, self.device, dtype).uop
        raise TypeError(f"a tensor cannot be combined with {type(value).__name__}")

    def _tensor(self, value: Operand, dtype: DType) -> Self:
        """An operand as a tensor of that type."""
        node = as_node(self._operand(value, dtype), dtype)
        return self._wrap(node if node.device else UOp(Op.FILL, dtype, (node,), Place((), self.device)))

    def _filling(self, value: Operand) -> Self:
        """A value that is to be stored in this tensor's elements."""
        check_fits(value, self.dtype)
        return self._tensor(value, self.dtype)

    def _binary(self, op: Op, other: Operand, is_reflected: builtins.bool = False) -> Self:
        mine, theirs = self.uop, self._operand(other)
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
            elif not -(1 << 63) <= theirs < 1 << (63 if op in _UNWRAPPED else 64):
                raise ValueError(f"{theirs} does not fit int64")
            elif op in _UNWRAPPED:
                dtype = dtypes.int64
        if is_number and theirs == _NEUTRAL.get(op) and (op in (Op.ADD, Op.MUL) or not is_reflected):
            return self.clone() if result is mine.dtype else self.cast(result)
        # A driver turns division and shifts by a constant into something far cheaper.
        is_constant = op in (Op.IDIV, Op.MOD, Op.SHL, Op.SHR) and not is_reflected
        a, b = mine.cast(dtype), as_node(theirs, dtype, is_constant)
        return self._wrap((b.apply(op, a) if is_reflected else a.apply(op, b)).cast(result))

    add, sub, mul = _method(Op.ADD), _method(Op.SUB), _method(Op.MUL)
    bitwise_and, bitwise_or, bitwise_xor = _method(Op.AND), _method(Op.OR), _method(Op.XOR)
    __add__, __radd__, __iadd__ = _operator(Op.ADD), _operator(Op.ADD, True), _in_place(Op.ADD)
    __sub__, __rsub__, __isub__ = _operator(Op.SUB), _operator(Op.SUB, True), _in_place(Op.SUB)
    __mul__, __rmul__, __imul__ = _operator(Op.MUL), _operator(Op.MUL, True), _in_place(Op.MUL)
    __truediv__, __rtruediv__, __itruediv__ = _operator(Op.DIV), _operator(Op.DIV, True), _in_place(Op.DIV)
    __and__, __rand__, __iand__ = _operator(Op.AND), _operator(Op.AND, True), _in_place(Op.AND)
    __or__, __ror__, __ior__ = _operator(Op.OR), _operator(Op.OR, True), _in_place(Op.OR)
    __xor__, __rxor__, __ixor__ = _operator(Op.XOR), _operator(Op.XOR, True), _in_place(Op.XOR)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, True)
    eq, ne = _operator(Op.EQ), _operator(Op.NE)
    maximum, minimum = _operator(Op.MAX), _operator(Op.MIN)

    def __eq__(self, other: Operand) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self, other: Operand) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    def neg(self) -> Self:
        if self.dtype is dtypes.bool:
            raise TypeError("bools cannot be negated: use ~ or logical_not()")
        return self._then(Op.NEG)

    __neg__ = neg
    __pos__ = Movement.clone

    def bitwise_not(self) -> Self:
        return self ^ (True if self.dtype is dtypes.bool else -1)

    __invert__ = bitwise_not

    def logical_not(self) -> Self:
        return ~self.bool()

    def lshift(self, x: Operand, reverse: builtins.bool = False) -> Self:
        return self._shift(Op.SHL, x, reverse)

    def rshift(self, x: Operand, reverse: builtins.bool = False) -> Self:
        return self._shift(Op.SHR, x, reverse)

    def _shift(self, op: Op, other: Operand, reverse: builtins.bool) -> Self:
        """C takes the count modulo the width. Here a count past the width shifts everything out."""
        dtype = result_type(self.uop, self._operand(other))
        bits = 8 * dtype.itemsize
        if not reverse and isinstance(other, builtins.int) and 0 <= other < bits:
            return self._binary(op, other)
        x, count = self._pair(other, reverse)
        emptied = x._binary(op, bits - 1) if op is Op.SHR and dtype.kind == "int" else 0
        return ((count >= 0) & (count < bits)).where(x._binary(op, count), emptied)

    __lshift__, __rshift__ = lshift, rshift

    def __rlshift__(self, other: Operand) -> Self:
        return self.lshift(other, True)

    def __rrshift__(self, other: Operand) -> Self:
        return self.rshift(other, True)

    def _pair(self, other: Operand, reverse: builtins.bool = False) -> tuple[Self, Self]:
        """Both operands as tensors of their common type."""
        dtype = result_type(self.uop, self._operand(other))
        mine, theirs = self.cast(dtype), self._tensor(other, dtype)
        return (theirs, mine) if reverse else (mine, theirs)

    def where(self, x: Operand, y: Operand) -> Self:
        """`x` where this tensor is true, and `y` elsewhere."""
        first, second = self._operand(x), self._operand(y)
        dtype = result_type(first, second)
        check_fits(first, dtype)
        check_fits(second, dtype)
        return self._wrap(self.uop.cast(dtypes.bool).where(as_node(first, dtype), as_node(second, dtype)))

    def masked_fill(self, mask: Operand, value: Operand) -> Self:
        return self._tensor(mask, dtypes.bool).where(self._filling(value), self)

    def assign(self, value: Operand) -> Self:
        """Gives this tensor a new value. Whatever was made from the old one, slices included, keeps that."""
        if isinstance(value, TensorBase) and value.dtype is not self.dtype:
            raise TypeError(f"cannot assign {value!r} to {self!r}: cast it first")
        self._assign(self._filling(value).expand(self.shape).uop)
        return self

    def replace(self, value: Self) -> Self:
        """As `assign`, but the value may have another type or device."""
        if value.shape != self.shape:
            raise ValueError(f"cannot replace a tensor of shape {self.shape} with one of shape {value.shape}")
        self._replace(value.clone().uop)
        return self

    def cast(self, dtype: DTypeLike) -> Self:
        return self._wrap(self.uop.cast(as_dtype(dtype)))

    def astype(self, dtype: DTypeLike, *, copy: builtins.bool = True) -> Self:
        """`cast`, by NumPy's name. With `copy=False`, a tensor that has the type already is itself the result."""
        return self.cast(dtype) if as_dtype(dtype) is not self.dtype else self.clone() if copy else self

    def bitcast(self, dtype: DTypeLike) -> Self:
        """The same bytes as another type. Between sizes, the last axis grows or shrinks, lowest byte first."""
        old, new = self.dtype, as_dtype(dtype)
        if dtypes.bool in (old, new):
            return self.cast(dtypes.uint8).bitcast(new) if old is dtypes.bool else self.bitcast(dtypes.uint8).bool()
        if old.itemsize == new.itemsize:
            return self._wrap(self.uop.bitcast(new))
        if not self.ndim or self._fixed(self.ndim - 1, "bitcast") * old.itemsize % new.itemsize:
            raise ValueError(f"the last axis of {old}{list(self.shape)} is not a whole number of {new}")
        bits, unsigned = self.bitcast(dtypes.UNSIGNED[old.itemsize]), dtypes.UNSIGNED[new.itemsize]
        width, lead = 8 * min(old.itemsize, new.itemsize), self.shape[:-1]
        if (count := new.itemsize // old.itemsize) > 1:
            groups = bits.reshape(*lead, self.shape[-1] // count, count).cast(unsigned)
            parts = (groups.narrow(-1, part, 1) << width * part for part in range(count))
            return functools.reduce(lambda a, b: a | b, parts).squeeze(-1).bitcast(new)
        count = old.itemsize // new.itemsize
        shifts = self._wrap(UOp(Op.IOTA, bits.dtype, (), Place((count,), self.device))) * width
        return bits.unsqueeze(-1)._binary(Op.SHR, shifts).cast(unsigned).flatten(-2).bitcast(new)

    def _as_float(self) -> Self:
        return self if self.dtype.is_float else self.cast(dtypes.float32)

    def _precisely(self, compute: Callable[[Self], Self]) -> Self:
        """A function of several steps, on at least float32, and rounded once."""
        x = self._as_float()
        return compute(x.cast(dtypes.float32)).cast(x.dtype) if x.dtype.is_half else compute(x)

    def half(self) -> Self:
        return self.cast(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.cast(dtypes.bfloat16)

    def double(self) -> Self:
        return self.cast(dtypes.float64)

    def long(self) -> Self:
        return self.cast(dtypes.int64)

    def short(self) -> Self:
        return self.cast(dtypes.int16)

    def float(self) -> Self:
        return self.cast(dtypes.float32)

    def int(self) -> Self:
        return self.cast(dtypes.int32)

    def bool(self) -> Self:
        return self.cast(dtypes.bool)


def result_type(a: UOp | Number, b: UOp | Number) -> DType:
    """A number, or a tensor with no axes, does not widen a tensor of its own category."""
    (weak, low), (strong, high) = sorted((_standing(a), _standing(b)), key=lambda standing: standing[1])
    return strong if low < high and _CATEGORY[weak.kind] <= _CATEGORY[strong.kind] else promote(weak, strong)


def _standing(operand: UOp | Number) -> tuple[DType, int]:
    if isinstance(operand, UOp):
        return (dtypes.int32, 0) if operand.dtype is INDEX else (operand.dtype, 2 if operand.shape else 1)
    if isinstance(operand, float | bool):
        return dtypes.float32 if isinstance(operand, float) else dtypes.bool, 0
    return dtypes.int32 if -(1 << 31) <= operand < 1 << 31 else dtypes.int64, 0


def check_fits(value: object, dtype: DType) -> None:
    """Arithmetic wraps, but a number that is only stored has to fit. As in PyTorch, -1 may stand for all bits set."""
    if dtype.is_integer and isinstance(value, int | float | np.number):
        number = value.item() if isinstance(value, np.number) else value
        if not (dtype.min or -dtype.max) <= number <= dtype.max:
            raise ValueError(f"{number} does not fit {dtype}")


def as_node(operand: UOp | Number, dtype: DType, is_constant: bool = False) -> UOp:
    if isinstance(operand, UOp):
        return size_as(operand, dtype) if operand.dtype is INDEX else operand.cast(dtype)
    return UOp.const(dtype, operand) if is_constant else scalar(operand, dtype)
