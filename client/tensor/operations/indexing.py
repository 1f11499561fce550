"""NumPy's indexing, for reading and for assignment, and gather and scatter.

An index from the client that is out of range raises IndexError. One in a tensor is not known until the kernel
runs: there it reads as zero, and a write to it is skipped.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from msgspec import Struct

from tgd.client.lazy.tracing import require_natural
from tgd.client.tensor.base import TensorBase
from tgd.client.tensor.mixin import Self
from tgd.client.tensor.promotion import Operand
from tgd.compiler.ir import derive
from tgd.compiler.ir.arguments import Scatter, StridedSlice
from tgd.compiler.ir.ops import INDEX, Op
from tgd.compiler.ir.uop import Shape, Size, UOp, as_index
from tgd.compiler.sizes import product, tidy, upper
from tgd.runtime import dtypes

_COMBINE = {"sum": Op.ADD, "mean": Op.ADD, "prod": Op.MUL, "amax": Op.MAX, "amin": Op.MIN}


class _Selection(Struct):
    """A key, as a slice of every axis, a reshape, and then index arrays along some of the new axes."""

    spans: list[tuple[Size, int, Size]] = []  # start, step and size
    shape: list[Size] = []
    arrays: dict[int, Any] = {}
    is_scattered: bool = False  # whether slices stand between the arrays, whose axes then go first

    @property
    def region(self) -> StridedSlice:
        return StridedSlice(*zip(*self.spans)) if self.spans else StridedSlice((), (), ())


class Indexing:
    __slots__ = ()

    def __iter__(self: Self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __contains__(self: Self, value: Operand) -> bool:
        return bool(self.eq(value).any())

    def __getitem__(self: Self, key: Any) -> Self:
        selection = self._parse_key(key)
        x = self._slice(selection.region).reshape(selection.shape)
        if not selection.arrays:
            return x
        axes = list(selection.arrays)
        others = [axis for axis in range(x.ndim) if axis not in axes]
        at = 0 if selection.is_scattered else axes[0]
        flat = self._flat_positions(list(selection.arrays.values()), [x.shape[axis] for axis in axes])
        x = x.permute(*others[:at], *axes, *others[at:]).flatten(at, at + len(axes) - 1)
        return x._take(at, flat.flatten()).unflatten(at, flat.shape)

    def __setitem__(self: Self, key: Any, value: Operand) -> None:
        new, old = self._as_stored(value), self._wrap(self._node_to_update())
        if isinstance(key, TensorBase) and key.dtype is dtypes.bool and new.numel() == 1:
            if key.shape != self.shape[: key.ndim]:
                raise IndexError(f"a mask of shape {key.shape} does not fit shape {self.shape}")
            mask = cast(Self, key).reshape(*key.shape, *[1] * (self.ndim - key.ndim))
            self._assign(mask.where(new.reshape(), old)._node)
            return
        selection = self._parse_key(key)
        region = selection.region
        is_whole = region.sizes == self.shape and all(start == 0 for start in region.starts)
        if not selection.arrays:
            part = new._broadcast_for(tuple(selection.shape)).reshape(region.sizes)
            if is_whole:
                self._assign(part._node)
            else:
                self._update(old._apply(Op.UPDATE, region, part._node)._node)
        elif is_whole and len(selection.arrays) == 1 and tuple(selection.shape) == self.shape:
            [(axis, array)] = selection.arrays.items()
            positions = self._flat_positions([array], [self.shape[axis]])
            before, after = self.shape[:axis], self.shape[axis + 1 :]
            rows = new._broadcast_for((*before, *positions.shape, *after)).reshape(*before, positions.numel(), *after)
            self._update(
                old._scatter(
                    axis, positions.reshape(*[1] * axis, positions.numel(), *[1] * len(after)), rows, None
                )._node
            )
        else:
            # Counted from 1, since an index that is out of range gives 0.
            places = (self._iota(self.numel(), self.device) + 1).reshape(self.shape)[key] - 1
            flat = old.flatten()._scatter(0, places.flatten(), new._broadcast_for(places.shape).flatten(), None)
            self._update(flat.reshape(self.shape)._node)

    def _broadcast_for(self: Self, shape: Shape) -> Self:
        extra = max(self.ndim - len(shape), 0)
        return (self.reshape(self.shape[extra:]) if all(size == 1 for size in self.shape[:extra]) else self).expand(
            shape
        )

    def _parse_key(self: Self, key: Any) -> _Selection:
        parts = [p for part in (key if isinstance(key, tuple) else (key,)) for p in self._parse_index(part)]
        used = sum(part is not None and part is not Ellipsis for part in parts)
        if used > self.ndim or sum(part is Ellipsis for part in parts) > 1:
            raise IndexError(f"too many indices for shape {self.shape}")
        is_array = [isinstance(part, TensorBase | np.ndarray | _MaskAxis) for part in parts]
        # As in NumPy, an integer counts as an array when there are others.
        picks = [at for at, part in enumerate(parts) if is_array[at] or isinstance(part, int | UOp)]
        selection = _Selection(is_scattered=any(is_array) and picks[-1] - picks[0] >= len(picks))
        dots = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
        parts[dots : dots + 1] = [slice(None)] * (self.ndim - used)
        for part in parts:
            if part is None:
                selection.shape.append(1)
                continue
            axis = len(selection.spans)
            size = self.shape[axis]
            if isinstance(part, int | UOp):
                selection.spans.append((_position(part, axis, size), 1, 1))
                continue
            if not isinstance(part, slice):
                selection.arrays[len(selection.shape)] = self._index_array(part, axis)
            selection.spans.append(_span(part if isinstance(part, slice) else slice(None), axis, size))
            selection.shape.append(selection.spans[-1][2])
        return selection

    def _parse_index(self: Self, part: Any) -> list[Any]:
        if part is None or part is Ellipsis or isinstance(part, slice):
            return [part]
        if isinstance(part, UOp) and part.dtype is INDEX:
            return [tidy(part)]
        if isinstance(part, TensorBase) and part.dtype.is_integer:
            return [part]
        if type(part) is int or isinstance(part, np.integer):
            return [int(part)]
        array = np.asarray(part)  # a mask is read back: the result's shape depends on it
        if array.dtype.kind == "b" and array.ndim:
            return [_MaskAxis(size, found) for size, found in zip(array.shape, array.nonzero())]
        if array.dtype.kind not in "iu" and (array.size or not isinstance(part, list)):
            raise IndexError(
                f"an index is an integer, a slice, None, ..., or an array of integers or bools, not {part!r}"
            )
        return [array.astype(np.int64)]

    def _index_array(self: Self, part: Any, axis: int) -> Any:
        size = self.shape[axis]
        if isinstance(part, _MaskAxis):
            if part.size != int(size):
                raise IndexError(f"a mask of {part.size} does not fit axis {axis} of shape {self.shape}")
            part = part.positions
        if isinstance(part, TensorBase):
            return part
        for extreme in (part.min(), part.max()) if part.size else ():
            _position(int(extreme), axis, size)
        return self._from_data(part, self.device, dtypes.int32 if upper(size) < 1 << 31 else dtypes.int64)

    def _flat_positions(self: Self, arrays: list[Self], sizes: list[Size]) -> Self:
        """The position in those axes taken as one, or a negative number where some index is out of range."""
        try:
            functools.reduce(derive.broadcast, (array.shape for array in arrays))
        except ValueError:
            raise IndexError(f"index arrays of shapes {[array.shape for array in arrays]} do not broadcast") from None
        is_narrow = upper(product(sizes)) < 1 << 31 and all(
            dtypes.promote(a.dtype, dtypes.int32) is dtypes.int32 for a in arrays
        )
        wide = [array.cast(dtypes.int32 if is_narrow else dtypes.int64) for array in arrays]
        flat, *rest = ((array < 0).where(array + size, array) for array, size in zip(wide, sizes))
        bound = sizes[0]
        for array, size in zip(rest, sizes[1:]):
            is_valid = (flat >= 0) & (flat < bound) & (array >= 0) & (array < size)
            flat, bound = is_valid.where(flat * size + array, -1), product((bound, size))
        return flat

    def _cropped_to(self: Self, index: Self, free_axis: int | None, operation: str) -> Self:
        if not index.dtype.is_integer:
            raise TypeError(f"{operation} needs an index of integers, not of {index.dtype}")
        if index.ndim != self.ndim:
            raise ValueError(f"{operation} needs an index with as many axes as shape {self.shape}, not {index.shape}")
        try:
            return self.shrink([None if axis == free_axis else (0, size) for axis, size in enumerate(index.shape)])
        except IndexError:
            raise ValueError(f"{operation} has an index of shape {index.shape}, too large for {self.shape}") from None

    def gather(self: Self, dim: int, index: Self) -> Self:
        """The element at `index[i, j, ...]` along `dim`, and at `i, j, ...` along the others."""
        if not self.ndim:
            return self.reshape(1).gather(dim, index.reshape(1)).reshape(index.shape)
        return self._cropped_to(index, self._axis(dim), "gather")._apply(Op.GATHER, self._axis(dim), index._node)

    def _scatter(self: Self, axis: int, index: Self, new: Self, op: Op | None) -> Self:
        return self._apply(Op.SCATTER, Scatter(axis, op), index._node, new._node)

    def _scatter_part(self: Self, dim: int, index: Self, src: Operand, op: Op | None) -> Self:
        """The index may cover only a corner of the other axes."""
        axis = self._axis(dim)
        if isinstance(src, TensorBase) and src.dtype is not self.dtype:
            raise TypeError(f"cannot scatter {src.dtype} into a tensor of {self.dtype}: cast it first")
        corner = self._cropped_to(index, axis, "scatter")
        new = self._as_stored(src) if op is None else self._as_tensor(src, self.dtype)
        new = new._cropped_to(index, None, "scatter") if new.ndim else new.expand(index.shape)
        done = corner._scatter(axis, index, new, op)
        return (
            done
            if corner.shape == self.shape
            else self._apply(Op.UPDATE, corner._range_along(0, 0, corner.shape[0]), done._node)
        )

    def scatter(self: Self, dim: int, index: Self, src: Operand, reduce: str | None = None) -> Self:
        """A tensor like this one, with the elements of `src` written at the positions `index` along `dim`.

        It is the inverse of `gather`. Where indices repeat the last wins, unless `reduce` is "add" or "multiply".
        """
        if reduce not in (None, "add", "multiply"):
            raise ValueError(f'reduce is None, "add" or "multiply", not {reduce!r}')
        return self._scatter_part(dim, index, src, {"add": Op.ADD, "multiply": Op.MUL, None: None}[reduce])

    def scatter_reduce(self: Self, dim: int, index: Self, src: Self, reduce: str, include_self: bool = True) -> Self:
        """Like `scatter`, but combines all that lands on one element, by "sum", "prod", "mean", "amax" or "amin".

        With `include_self`, this tensor's own element is one of them. `src` has this tensor's type, or a narrower one.
        """
        if reduce not in _COMBINE:
            raise ValueError(f"reduce is one of {', '.join(_COMBINE)}, not {reduce!r}")
        if isinstance(src, TensorBase) and dtypes.promote(src.dtype, self.dtype) is self.dtype:
            src = src.astype(self.dtype, copy=False)
        neutral = {"prod": 1, "amax": self.dtype.min, "amin": self.dtype.max}.get(reduce, 0)
        start = self if include_self else self.scatter(dim, index, neutral)
        result = start._scatter_part(dim, index, src, _COMBINE[reduce])
        if reduce != "mean":
            return result
        counts = self.full_like(int(include_self), dtype=dtypes.int32).scatter(dim, index, 1, "add").maximum(1)
        return result / counts if self.dtype.is_float else (result // counts).cast(self.dtype)


class _MaskAxis(Struct):
    size: int
    positions: Any


def _position(index: Size, axis: int, size: Size) -> Size:
    complaint = f"index {index} is out of range for axis {axis}, of size {size}"
    if isinstance(index, UOp) and index.lo < 0:
        require_natural(index + size, complaint)
        require_natural(size - 1 - index, complaint)
        return tidy(index % size)
    position = tidy(index + size) if isinstance(index, int) and index < 0 else index
    require_natural(position, complaint)
    require_natural(size - 1 - position, complaint)
    return position


def _span(part: slice, axis: int, size: Size) -> tuple[Size, int, Size]:
    """Integers are clipped to the axis, as in Python. A Variable has to lie within it."""
    step = 1 if part.step is None else operator.index(part.step)
    if not any(isinstance(end, UOp) for end in (part.start, part.stop, size)):
        picked = range(*part.indices(int(size)))
        return picked.start if picked else 0, step if len(picked) > 1 else 1, len(picked)
    if step < 1:
        raise IndexError(f"a slice with Variables needs a positive step, not {step}")

    def place(end: Any, default: Size) -> Size:
        if end is None or isinstance(end, UOp):
            return default if end is None else tidy(end)
        return tidy((as_index(size) + end).maximum(0) if end < 0 else as_index(size).minimum(end))

    start, stop = place(part.start, 0), place(part.stop, size)
    for room in (start, stop - start, size - stop):
        require_natural(room, f"slice {start}:{stop} is out of range for axis {axis}, of size {size}")
    return start, step, tidy((stop - start + step - 1) // step)
