"""Scans and selections, in O(n) work, and sorts, in O(n log² n)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tgd.client.tensor.arguments import as_shape
from tgd.client.tensor.mixin import Self
from tgd.compiler.constant_folding import identity
from tgd.compiler.ir import derive
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DTypeLike, Number

_SCAN_BLOCK = 16  # a scan works out runs of this many directly, and then scans their totals


class Ordering:
    __slots__ = ()

    def _scan(self: Self, op: Op, axis: int) -> Self:
        axis = self._axis(axis)
        if not self.ndim or self.shape[axis] in (0, 1):
            return self.clone()
        x, neutral = self.movedim(axis, -1), identity(op, self.dtype)
        size = self._static_size(axis, "a scan")
        if size <= _SCAN_BLOCK:
            is_earlier = x._positions(-1) <= x._positions(-1).unsqueeze(-1)
            return x.unsqueeze(-2).masked_fill(~is_earlier, neutral)._reduce(op, -1, False).movedim(-1, axis)
        blocks = -(-size // _SCAN_BLOCK), _SCAN_BLOCK
        runs = x.pad((0, -size % _SCAN_BLOCK), value=neutral).unflatten(-1, blocks)._scan(op, -1)
        carried = runs[..., -1]._scan(op, -1).pad((1, -1), value=neutral)
        return runs._binary(op, carried.unsqueeze(-1)).flatten(-2)[..., :size].movedim(-1, axis)

    def cumsum(self: Self, axis: int = 0, dtype: DTypeLike | None = None) -> Self:
        """The running sum along `axis`. Integers add up as int64, unless `dtype` is given."""
        return self._accumulate(dtype, lambda x: x._scan(Op.ADD, axis))

    def cumprod(self: Self, axis: int = 0, dtype: DTypeLike | None = None) -> Self:
        """The running product along `axis`. Integers are multiplied as int64, unless `dtype` is given."""
        return self._accumulate(dtype, lambda x: x._scan(Op.MUL, axis))

    def _running_extreme(self: Self, op: Op, axis: int) -> tuple[Self, Self]:
        axis = self._axis(axis)
        if not self.ndim:
            return self.clone(), self.zeros_like(dtype=dtypes.int32)
        x = self.contiguous()
        is_record = x.eq(x.detach()._scan(op, axis)) | x.isnan()
        indices = is_record.where(x._positions(axis), 0)._scan(Op.MAX, axis)
        return x.gather(axis, indices), indices

    def cummax(self: Self, axis: int = 0) -> tuple[Self, Self]:
        """The greatest element so far along `axis`, and its last position."""
        return self._running_extreme(Op.MAX, axis)

    def cummin(self: Self, axis: int = 0) -> tuple[Self, Self]:
        """The least element so far along `axis`, and its last position."""
        return self._running_extreme(Op.MIN, axis)

    def logcumsumexp(self: Self, axis: int = 0) -> Self:
        """`log(cumsum(exp(self)))` along `axis`, without overflow."""

        def compute(x: Self) -> Self:
            # No one shift keeps every prefix in range, so neighbours are combined at doubling distances.
            x, distance = x.movedim(axis, -1), 1
            while x.ndim and distance < x._static_size(x.ndim - 1, "a scan"):
                x, distance = x.logaddexp(x.pad((distance, -distance), value=-math.inf)).contiguous(), 2 * distance
            return x.movedim(-1, axis)

        return self._upcasting(compute)

    def _true_positions(self: Self, size: int) -> Self:
        """Where the first `size` true elements are in this mask, flattened. Past the last, -1."""
        flat = self.flatten()
        places = flat._positions(0)
        ranks = flat.where(flat.cumsum(0, places.dtype) - 1, -1)
        return places._as_tensor(-1, places.dtype).expand(as_shape((size,)))._scatter(0, ranks, places, None)

    def masked_select(self: Self, mask: Self, size: int | None = None, fill_value: Number = 0) -> Self:
        """The elements where the mask is true. It waits for the mask, on which the result's size depends.

        Given a `size`, it does not wait, and so can be jitted: the result is cut to that, or filled up.
        """
        if (mask := self._ensure_tensor(mask)).dtype is not dtypes.bool:
            raise TypeError(f"masked_select needs a mask of bools, not of {mask.dtype}")
        shape = derive.broadcast(self.shape, mask.shape)
        values, mask = self.expand(shape).flatten(), mask.expand(shape).flatten()
        if size is None:
            return values[mask]
        found = mask._true_positions(size)
        return values._take(0, found).masked_fill(found < 0, fill_value)

    def nonzero(self: Self, size: int | None = None, fill_value: int = 0, *, as_tuple: bool = False) -> Any:
        """A row with the position of each element that is not zero, or with `as_tuple`, a vector for each axis.

        It waits for this tensor, unless given a `size`, as `masked_select` does.
        """
        mask = self.bool().flatten() if as_tuple and not self.ndim else self.bool()
        if size is None:
            rows = self._from_data(
                np.argwhere(mask.numpy()), self.device, dtypes.int32 if int(mask.numel()) < 1 << 31 else None
            )
        else:
            found = mask._true_positions(size).unsqueeze(1)
            sizes = [max(mask._static_size(axis, "nonzero"), 1) for axis in range(mask.ndim)]
            columns = [found // math.prod(sizes[axis + 1 :]) % extent for axis, extent in enumerate(sizes)]
            rows = found[:, :0].cat(*columns, dim=1).masked_fill(found < 0, fill_value)
        return tuple(rows[:, axis] for axis in range(mask.ndim)) if as_tuple else rows

    def _sort_key(self: Self) -> Self:
        """Unsigned integers in the same order as the elements, with NaN last."""
        x = self.detach()
        if x.dtype.itemsize < 4:
            x = x.float() if x.dtype.is_float else x.int()
        unsigned, top = dtypes.UNSIGNED[x.dtype.itemsize], 1 << 8 * x.dtype.itemsize - 1
        if not x.dtype.is_float:
            return x.bitcast(unsigned) ^ (top if x.dtype.kind == "int" else 0)
        bits = x.bitcast(unsigned)
        return x.isnan().where(unsigned.max, (x < 0).where(~bits, bits | top))

    def _bitonic_argsort(self: Self) -> Self:
        """The stable order of 32-bit keys along the last axis, by a bitonic network on (key, position) pairs."""
        size = self._static_size(self.ndim - 1, "sort")
        padded = 1 << max(size - 1, 0).bit_length()
        pairs = (self.cast(dtypes.uint64) << 32 | self._positions(-1).cast(dtypes.uint64)).pad(
            (0, padded - size), value=dtypes.uint64.max
        )
        at = self._iota(padded, self.device)
        for stage in range(1, padded.bit_length()):
            for step in reversed(range(stage)):
                # The two masks are arguments, so that one kernel serves for every step.
                distance, run = (
                    self._as_tensor(UOp(Op.SCALAR, at.dtype, (), 1 << bit), at.dtype) for bit in (step, stage)
                )
                pairs = pairs.contiguous()
                partners = pairs._take(pairs.ndim - 1, at ^ distance)
                takes_less = (at & distance).eq(0).eq((at & run).eq(0))
                pairs = takes_less.where(pairs.minimum(partners), pairs.maximum(partners))
        return pairs[..., :size].int().contiguous()

    def argsort(self: Self, dim: int = -1, descending: bool = False) -> Self:
        """The positions that sort the elements along `dim`. Equal ones keep their order, and NaN is greatest."""
        dim = self._axis(dim)
        if not self.ndim:
            return self.zeros_like(dtype=dtypes.int32)
        key = self._sort_key().movedim(dim, -1)
        key = ~key if descending else key
        order = key.cast(dtypes.uint32)._bitonic_argsort()
        if key.dtype.itemsize == 8:
            order = order.gather(-1, (key >> 32).gather(-1, order)._bitonic_argsort())
        return order.movedim(-1, dim)

    def sort(self: Self, dim: int = -1, descending: bool = False) -> tuple[Self, Self]:
        """The elements in order along `dim`, and the positions that they came from. The sort is stable."""
        order = self.argsort(dim, descending)
        return self.gather(dim, order), order

    def topk(self: Self, k: int, dim: int = -1, largest: bool = True, sorted_: bool = True) -> tuple[Self, Self]:
        """The `k` greatest elements along `dim` (or least, if not `largest`) and their positions, always in order."""
        if not self.ndim or not 0 <= k <= self._static_size(self._axis(dim), "topk"):
            raise ValueError(f"cannot take {k} elements along axis {dim} of shape {self.shape}")
        order = self.argsort(dim, largest).narrow(dim, 0, k)
        return self.gather(dim, order), order
