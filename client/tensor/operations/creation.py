"""Tensors made from nothing but a shape and a few numbers. They take no memory until something needs them stored."""

from __future__ import annotations

import math
from typing import Any, Unpack

from tgd.client.lazy.values import Detached, mark
from tgd.client.tensor.arguments import Options, as_shape, read_options
from tgd.client.tensor.mixin import Self
from tgd.client.tensor.promotion import as_node, check_fits, result_type
from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import Home, Lineage, Op
from tgd.compiler.ir.uop import Size, UOp
from tgd.compiler.sizes import tidy, upper
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, Number


class Creation:
    __slots__ = ()

    def _as_leaf(self: Self, dtype: DType, options: Options) -> Self:
        tensor = self.cast(dtype)
        if dtype.is_float:  # it is its own tensor to a gradient, whatever others have the same value
            tensor = self._wrap(mark(tensor._node, Detached(Lineage.NONE)))
        if (wanted := options.get("requires_grad")) is not None:
            tensor.requires_grad = wanted
        return tensor

    def _options_like(self: Self, options: Options) -> Options:
        return {**options, "dtype": options.get("dtype") or self.dtype, "device": options.get("device") or self.device}

    @classmethod
    def empty(cls: type[Self], *shape: Any, **options: Unpack[Options]) -> Self:
        """A tensor whose elements are not set.

        Like each function that creates a tensor, it takes `dtype`, `device` and `requires_grad` as keywords.
        """
        dtype, device = read_options(options, dtypes.float32)
        return cls._wrap(UOp(Op.EMPTY, dtype, (), Place(as_shape(shape), device, object())))._as_leaf(dtype, options)

    @classmethod
    def full(cls: type[Self], shape: Any, fill_value: Number | UOp, **options: Unpack[Options]) -> Self:
        """A tensor with `fill_value` in each element. Its type follows the value, unless `dtype` is given."""
        value = fill_value.item() if hasattr(fill_value, "item") else fill_value
        dtype, device = read_options(options, result_type(value, value))
        check_fits(value, dtype)
        node = UOp(Op.FILL, dtype, (as_node(value, dtype),), Place(as_shape((shape,)), device))
        return cls._wrap(node)._as_leaf(dtype, options)

    @classmethod
    def zeros(cls: type[Self], *shape: Any, **options: Unpack[Options]) -> Self:
        """A tensor of zeros, of float32 unless `dtype` is given."""
        return cls.full(as_shape(shape), 0.0, **options)

    @classmethod
    def ones(cls: type[Self], *shape: Any, **options: Unpack[Options]) -> Self:
        """A tensor of ones, of float32 unless `dtype` is given."""
        return cls.full(as_shape(shape), 1.0, **options)

    def empty_like(self: Self, **options: Unpack[Options]) -> Self:
        """A tensor with this one's shape, type and device, whose elements are not set."""
        return self.empty(self.shape, **self._options_like(options))

    def full_like(self: Self, fill_value: Number, **options: Unpack[Options]) -> Self:
        """A tensor with this one's shape, type and device, filled with `fill_value`."""
        return self.full(self.shape, fill_value, **self._options_like(options))

    def zeros_like(self: Self, **options: Unpack[Options]) -> Self:
        """Zeros with this tensor's shape, type and device."""
        return self.full_like(0, **options)

    def ones_like(self: Self, **options: Unpack[Options]) -> Self:
        """Ones with this tensor's shape, type and device."""
        return self.full_like(1, **options)

    @classmethod
    def _iota(cls: type[Self], count: Size, device: Home) -> Self:
        dtype = dtypes.int32 if upper(count) < 1 << 31 else dtypes.int64
        return cls._wrap(UOp(Op.IOTA, dtype, (), Place((count,), device)))

    def _positions(self: Self, axis: int) -> Self:
        """0, 1, 2, ... along one axis, shaped to broadcast against this tensor."""
        size = self.shape[axis]
        return self._iota(size, self.device).reshape(size, *[1] * (self.ndim - 1 - self._axis(axis)))

    @classmethod
    def arange(cls: type[Self], start: Any, stop: Any = None, step: float = 1, **options: Unpack[Options]) -> Self:
        """The numbers from `start` up to but not including `stop`, `step` apart. `arange(n)` counts from 0.

        Integers give int32 where that holds them, and floats give float32. The ends may be bound Variables, if the step
        is 1.
        """
        start, stop = (0, start) if stop is None else (start, stop)
        if step == 0:
            raise ValueError("arange needs a step other than 0")
        if isinstance(start, UOp) or isinstance(stop, UOp):
            if step != 1:
                raise ValueError("arange between Variables needs a step of 1")
            dtype, device = read_options(options, dtypes.int32)
            return cls._iota(tidy(stop - start), device)._binary(Op.ADD, start)._as_leaf(dtype, options)
        if all(hasattr(number, "__index__") for number in (start, stop, step)):
            count, exact = (
                len(range(start, stop, int(step))),
                dtypes.int32 if max(abs(start), abs(stop)) < 1 << 31 else dtypes.int64,
            )
        else:
            count, exact = max(0, math.ceil((stop - start) / step)), dtypes.float32
        dtype, device = read_options(options, exact)
        if dtype is dtypes.bool and count > 2:  # as in NumPy
            raise TypeError(f"arange cannot make {count} different bools")
        exact = dtypes.float64 if exact.is_float and dtype is dtypes.float64 else exact
        return (cls._iota(count, device).cast(exact) * step)._binary(Op.ADD, start)._as_leaf(dtype, options)

    @classmethod
    def linspace(cls: type[Self], start: float, stop: float, steps: int, **options: Unpack[Options]) -> Self:
        """`steps` evenly spaced numbers from `start` to `stop`, with both ends."""
        dtype, device = read_options(options, dtypes.float32)
        if dtype is dtypes.bool:
            raise TypeError("linspace makes numbers, not bools")
        [count] = as_shape((steps,))
        at = cls._iota(count, device).cast(dtypes.float64 if dtype is dtypes.float64 else dtypes.float32)
        step = (stop - start) / max(steps - 1, 1)
        # Each half is measured from its own end, so both ends are exact.
        return (
            (at < max(steps // 2, 1)).where(at * step + start, stop - (steps - 1 - at) * step)._as_leaf(dtype, options)
        )

    @classmethod
    def eye(cls: type[Self], n: int, m: int | None = None, **options: Unpack[Options]) -> Self:
        """A matrix of `n` rows and `m` columns (`n` by default), with ones on its diagonal and zeros elsewhere."""
        dtype, device = read_options(options, dtypes.float32)
        rows, columns = as_shape((n, n if m is None else m))
        return cls._iota(rows, device).unsqueeze(1).eq(cls._iota(columns, device))._as_leaf(dtype, options)

    def _distance_from_diagonal(self: Self) -> Self:
        if self.ndim < 2:
            raise ValueError(f"a triangle needs a matrix, not shape {self.shape}")
        return self._positions(-1) - self._positions(-2)

    def triu(self: Self, diagonal: Size = 0) -> Self:
        """The upper triangle of the last two axes, with zeros below it. A positive `diagonal` moves its edge up."""
        return self.masked_fill(self._distance_from_diagonal() < diagonal, 0)

    def tril(self: Self, diagonal: Size = 0) -> Self:
        """The lower triangle of the last two axes, with zeros above it. A positive `diagonal` moves its edge up."""
        return self.masked_fill(self._distance_from_diagonal() > diagonal, 0)

    def one_hot(self: Self, num_classes: int) -> Self:
        """Adds a last axis of `num_classes`, which is 1 at the position that each element names, and 0 elsewhere."""
        if not self.dtype.is_integer:
            raise TypeError(f"one_hot needs integers, not {self.dtype}")
        return self.unsqueeze(-1).eq(self._iota(as_shape((num_classes,))[0], self.device)).int()
