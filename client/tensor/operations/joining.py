"""Padding, rolling, and putting tensors side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tgd.client.lazy.concatenation import joined_by_copies, note_join
from tgd.client.tensor.arguments import unpack_args
from tgd.client.tensor.base import Axes, TensorBase
from tgd.client.tensor.mixin import Self
from tgd.compiler.ir.arguments import StridedSlice
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Size
from tgd.compiler.sizes import tidy
from tgd.runtime.dtypes import Number, promote


class Joining:
    __slots__ = ()

    def pad(self: Self, padding: Sequence[Any], mode: str = "constant", value: Number = 0.0) -> Self:
        """Pads by a (before, after) pair or None for each axis, or by PyTorch's flat list, last axis first.

        `mode` is "constant", "reflect", "replicate" or "circular". Negative padding crops.
        """
        if all(pair is None or isinstance(pair, Sequence) for pair in padding):
            pairs = [pair or (0, 0) for pair in padding]
        else:
            pairs = [(0, 0)] * (self.ndim - len(padding) // 2) + [
                padding[at : at + 2] for at in range(0, len(padding), 2)
            ][::-1]
        if len(pairs) != self.ndim or any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"{padding} is not a padding for shape {self.shape}")
        sizes = tuple(tidy(size + before + after) for size, (before, after) in zip(self.shape, pairs))
        if any(isinstance(size, int) and size < 0 for size in sizes):
            raise ValueError(f"{padding} crops more than all of shape {self.shape}")
        if mode == "constant":
            return self._pad_constant(tuple(tidy(before) for before, _ in pairs), sizes, value)
        if mode not in ("reflect", "replicate", "circular"):
            raise ValueError(f'mode is "constant", "reflect", "replicate" or "circular", not {mode!r}')
        result = self.clone()
        for axis, (before, after) in enumerate(pairs):
            result = result._pad_axis(axis, before, after, mode) if before or after else result
        return result

    def _pad_constant(self: Self, starts: tuple[Size, ...], sizes: tuple[Size, ...], value: Number) -> Self:
        if sizes == self.shape and all(start == 0 for start in starts):
            return self.clone()
        padded = self._apply(Op.PAD, StridedSlice(starts, (1,) * self.ndim, sizes))
        if value == 0:
            return padded
        return padded.masked_fill(~self.ones_like(dtype=bool)._pad_constant(starts, sizes, 0), value)

    def _pad_axis(self: Self, axis: int, before: int, after: int, mode: str) -> Self:
        size = self._static_size(axis, f"{mode} padding")
        if mode == "circular" and min(before, after) < 0:  # it wraps what is left after cropping
            cropped = self.narrow(axis, -min(before, 0), size + min(before, 0) + min(after, 0))
            return cropped._pad_axis(axis, max(before, 0), max(after, 0), mode)
        if max(before, after) > {"reflect": size - 1, "circular": size}.get(mode, max(before, after) if size else 0):
            raise ValueError(f"{mode} padding of {before} and {after} is too much for an axis of {size}")
        if isinstance(self.device, tuple):  # a gather would involve all of a split axis, and slices only its ends
            padded = self._between_edges(axis, max(before, 0), max(after, 0), mode)
            return padded.narrow(axis, -min(before, 0), size + before + after)
        at = self._iota(size + before + after, self.device) - before
        if mode == "reflect":
            at = size - 1 - (size - 1 - at.abs()).abs()
        return self._take(axis, at % size if mode == "circular" else at.clip(0, size - 1))

    def _between_edges(self: Self, axis: int, before: int, after: int, mode: str) -> Self:
        size = int(self.shape[axis])

        def edge(count: int, is_first: bool) -> Self:
            if mode == "circular":
                return self.narrow(axis, size - count if is_first else 0, count)
            if mode == "reflect":
                return self._apply(Op.SLICE, self._range_along(axis, count if is_first else size - 2, count, -1))
            return self.narrow(axis, 0 if is_first else size - 1, 1).expand(self._range_along(axis, 0, count).sizes)

        parts = [edge(before, True), self] if before else [self]
        parts += [edge(after, False)] if after else []
        return parts[0].cat(*parts[1:], dim=axis)

    def _take(self: Self, axis: int, positions: Self) -> Self:
        """The slices at a vector of positions along an axis."""
        shape = [positions.shape[0] if at == axis else 1 for at in range(self.ndim)]
        return self._apply(Op.GATHER, axis, positions.reshape(shape)._node)

    def cat(self: Self, *others: Self, dim: int = 0) -> Self:
        """The tensors joined along the existing axis `dim`: `a.cat(b, c)` or `Tensor.cat([a, b, c])`."""
        parts: list[Self] = _parts(self, others)
        first = parts[0]
        axis, dtype = first._axis(dim), first.dtype
        for part in parts:
            if not part.ndim or _without(part.shape, axis) != _without(first.shape, axis) or part.ndim != first.ndim:
                raise ValueError(f"cannot join shapes {first.shape} and {part.shape} along axis {dim}")
            dtype = promote(dtype, part.dtype)
        *starts, total = map(tidy, itertools.accumulate((part.shape[axis] for part in parts), initial=0))
        parts = [part.cast(dtype) for part in parts]
        if len(parts) == 1:
            return parts[0].clone()
        nodes, whole = [part._node for part in parts], first._range_along(axis, 0, total).sizes
        if (joined := joined_by_copies(nodes, axis, whole)) is not None:
            result = first._wrap(joined)
        else:
            places = [part._range_along(axis, start, part.shape[axis]) for part, start in zip(parts, starts)]
            result, *rest = (part._pad_constant(place.starts, whole, 0) for part, place in zip(parts, places))
            for padded, start in zip(rest, starts[1:]):
                result = (result._positions(axis) < start).where(result, padded)
        note_join(result._node, nodes, axis)
        return result

    def stack(self: Self, *others: Self, dim: int = 0) -> Self:
        """Tensors of one shape, joined along a new axis `dim`: `a.stack(b, c)` or `Tensor.stack([a, b, c])`."""
        if others and not isinstance(self, TensorBase):
            raise TypeError("stack takes tensors in one list, or one by one, but not both; give the axis as dim=")
        parts: list[Self] = _parts(self, others)
        first, *rest = (part.unsqueeze(dim) for part in parts)
        if odd := [part for part in rest if part.shape != first.shape]:
            raise ValueError(f"cannot stack shapes {first.squeeze(dim).shape} and {odd[0].squeeze(dim).shape}")
        return first.cat(*rest, dim=dim)

    def roll(self: Self, shifts: int | Sequence[int], dims: Axes = None) -> Self:
        """Moves the elements `shifts` places along each of `dims`. Those that pass the end come back at the start.

        With no `dims`, they move through the flattened tensor, which then takes its shape again.
        """
        distances, axes = unpack_args((shifts,)), unpack_args((0 if dims is None else dims,))
        if len(distances) != len(axes):
            raise ValueError(f"roll needs as many shifts as axes, not {shifts} and {dims}")
        x = self.flatten() if dims is None else self
        for distance, axis in zip(distances, map(x._axis, axes)):
            size = x._static_size(axis, "roll")
            # Element i goes to (i + distance) mod size, so the last `wrapped` of them come first.
            if (wrapped := tidy(distance % max(size, 1))) != 0:
                kept = size - wrapped
                first, rest = x._moved(axis, kept, wrapped, 0), x._moved(axis, 0, kept, wrapped)
                x = (x._positions(axis) < wrapped).where(first, rest)
        return x.reshape(self.shape)

    def _moved(self: Self, axis: int, start: Size, count: Size, destination: Size) -> Self:
        """Zeros of this shape, but for `count` elements along an axis, which go from `start` to `destination`."""
        part = self._apply(Op.SLICE, self._range_along(axis, start, count))
        return part._apply(Op.PAD, self._range_along(axis, destination, self.shape[axis]))


def _parts(first: Any, others: Sequence[Any]) -> list[Any]:
    """Lets `Tensor.cat([a, b])` mean `a.cat(b)`."""
    parts = [*first, *others] if isinstance(first, list | tuple) else [first, *others]
    if not parts or not all(isinstance(part, TensorBase) for part in parts):
        raise TypeError("only one or more tensors can be joined; give the axis as dim=")
    return parts


def _without(shape: tuple[Size, ...], axis: int) -> tuple[Size, ...]:
    return shape[:axis] + shape[axis + 1 :]
