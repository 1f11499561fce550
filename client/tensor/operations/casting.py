"""Conversions from one element type to another."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable

from tgd.client.tensor.mixin import Self
from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DTypeLike, as_dtype


class Casting:
    __slots__ = ()

    def cast(self: Self, dtype: DTypeLike) -> Self:
        """The elements converted to `dtype`, like PyTorch's `to(dtype)`. A float becomes an integer by truncation."""
        return self._wrap(self._node.cast(as_dtype(dtype)))

    def astype(self: Self, dtype: DTypeLike, *, copy: builtins.bool = True) -> Self:
        """`cast`, by NumPy's name. With `copy=False`, a tensor that has the type already is itself the result."""
        return self.cast(dtype) if as_dtype(dtype) is not self.dtype else self.clone() if copy else self

    def bitcast(self: Self, dtype: DTypeLike) -> Self:
        """The same bytes as another type. Between sizes, the last axis grows or shrinks, lowest byte first."""
        old, new = self.dtype, as_dtype(dtype)
        if dtypes.bool in (old, new):
            return self.cast(dtypes.uint8).bitcast(new) if old is dtypes.bool else self.bitcast(dtypes.uint8).bool()
        if old.itemsize == new.itemsize:
            return self._wrap(self._node.bitcast(new))
        if not self.ndim or self._static_size(self.ndim - 1, "bitcast") * old.itemsize % new.itemsize:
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

    def _as_float(self: Self) -> Self:
        return self if self.dtype.is_float else self.cast(dtypes.float32)

    def _upcasting(self: Self, compute: Callable[[Self], Self]) -> Self:
        """A function of several steps, on at least float32, and rounded once."""
        x = self._as_float()
        return compute(x.cast(dtypes.float32)).cast(x.dtype) if x.dtype.is_half else compute(x)

    def half(self: Self) -> Self:
        """The elements converted to float16."""
        return self.cast(dtypes.float16)

    def bfloat16(self: Self) -> Self:
        """The elements converted to bfloat16."""
        return self.cast(dtypes.bfloat16)

    def double(self: Self) -> Self:
        """The elements converted to float64."""
        return self.cast(dtypes.float64)

    def long(self: Self) -> Self:
        """The elements converted to int64."""
        return self.cast(dtypes.int64)

    def short(self: Self) -> Self:
        """The elements converted to int16."""
        return self.cast(dtypes.int16)

    def float(self: Self) -> Self:
        """The elements converted to float32."""
        return self.cast(dtypes.float32)

    def int(self: Self) -> Self:
        """The elements converted to int32."""
        return self.cast(dtypes.int32)

    def bool(self: Self) -> Self:
        """True where an element is not zero."""
        return self.cast(dtypes.bool)
