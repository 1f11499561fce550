"""Operations that rearrange elements. They cost nothing themselves: they become index arithmetic in a kernel."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tgd.client.lazy.nodes import Hold
from tgd.client.lazy.tracing import require_natural
from tgd.client.lazy.values import OVERWRITTEN, DifferentiableForm, is_computed, mark, reshaped
from tgd.client.tensor.arguments import unpack_args
from tgd.client.tensor.base import Axes
from tgd.client.tensor.mixin import Self
from tgd.compiler.ir.arguments import StridedSlice, Windows
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape, Size, UOp
from tgd.compiler.sizes import exact_quotient, product, tidy


class Movement:
    __slots__ = ()

    def reshape(self: Self, *shape: Any) -> Self:
        """The same elements in another shape. One size may be -1, and None keeps an axis as it is.

        `view` is another name for this method.
        """
        node = self._node
        sizes = [node.shape[at] if size is None else tidy(size) for at, size in enumerate(unpack_args(shape))]
        count = product(node.shape)
        if sizes.count(-1) == 1:
            missing = exact_quotient(count, product(size for size in sizes if size != -1))
            sizes[sizes.index(-1)] = -1 if missing is None else missing
        if product(sizes) != count or any(isinstance(size, int) and size < 0 for size in sizes):
            raise ValueError(f"cannot reshape {node.shape} to {unpack_args(shape)}")
        return self.clone() if tuple(sizes) == node.shape else self._wrap(reshaped(node, tuple(sizes)))

    view = reshape

    def expand(self: Self, *shape: Any) -> Self:
        """Repeats axes of size 1, and adds leading ones. -1 or None keeps an axis as it is."""
        wanted = unpack_args(shape)
        have = (1,) * (len(wanted) - self.ndim) + self.shape
        sizes = tuple(old if size is None or size == -1 else tidy(size) for old, size in zip(have, wanted))
        if len(have) > len(wanted) or any(
            a not in (1, b) or (isinstance(b, int) and b < 0) for a, b in zip(have, sizes)
        ):
            raise ValueError(f"cannot expand {self.shape} to {wanted}")
        return self.clone() if sizes == self.shape else self._apply(Op.EXPAND, sizes)

    def _reshaped(self: Self, *shape: Size) -> Self:
        """`reshape` without its checks, for sizes that are known to fit."""
        return self._wrap(reshaped(self._node, shape))

    def permute(self: Self, *order: Any, dims: Sequence[int] | None = None) -> Self:
        """The axes in another order: axis `i` of the result is axis `order[i]` of this tensor."""
        order = order if dims is None else (*order, dims)
        axes = tuple(map(self._axis, unpack_args(order)))
        if sorted(axes) != list(range(self.ndim)):
            raise ValueError(f"{unpack_args(order)} is not an order of the axes of shape {self.shape}")
        moved = [axis for axis in axes if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self._wrap(reshaped(self._node, tuple(self.shape[axis] for axis in axes)))
        return self._apply(Op.PERMUTE, axes)

    def transpose(self: Self, dim0: int = 1, dim1: int = 0) -> Self:
        """The axes `dim0` and `dim1` swapped."""
        order = list(range(max(self.ndim, 1)))
        first, second = self._axis(dim0), self._axis(dim1)
        order[first], order[second] = second, first
        return self.permute(order[: self.ndim])

    @property
    def T(self: Self) -> Self:
        """The first two axes swapped."""
        return self.transpose() if self.ndim > 1 else self.clone()

    def movedim(self: Self, source: int, destination: int) -> Self:
        """The axis `source` moved to the position `destination`."""
        order = [axis for axis in range(self.ndim) if axis != self._axis(source)]
        order.insert(self._axis(destination), self._axis(source))
        return self.permute(order[: self.ndim])

    def squeeze(self: Self, dim: Axes = None) -> Self:
        """Drops the axes of size 1: all of them, or those among `dim`."""
        axes = self._axes(dim)
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def unsqueeze(self: Self, dim: int) -> Self:
        """Inserts an axis of size 1 at the position `dim`."""
        at, shape = self._axis(dim, extra=1), self.shape
        return self._wrap(reshaped(self._node, (*shape[:at], 1, *shape[at:])))

    def flatten(self: Self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merges the axes from `start_dim` to `end_dim` into one."""
        first, last, shape = self._axis(start_dim), self._axis(end_dim), self.shape
        if first > last:
            raise ValueError(f"cannot flatten from axis {start_dim} back to axis {end_dim}")
        return self.reshape(*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :])

    def unflatten(self: Self, dim: int, sizes: Sequence[Size]) -> Self:
        """Splits the axis `dim` into axes of these sizes, of which one may be -1."""
        at = self._axis(dim)
        return self.reshape(*self.shape[:at], *sizes, *self.shape[at + 1 :])

    def _standing_for(self: Self, function: Callable[..., Self], *inputs: Self) -> Self:
        """This value, with the gradients of a function of those inputs that gives the same, but more slowly.

        They are not kept alive, since a tensor that something still holds cannot share or give up its memory.
        """
        nodes = [weakref.ref(_without_reshapes(tensor._node)) for tensor in (self, *inputs)]
        shapes, wrap = [tensor.shape for tensor in inputs], self._wrap

        @functools.cache
        def twin() -> Hold | None:
            found = [node for ref in nodes if (node := ref()) is not None and node.arg is not OVERWRITTEN]
            if len(found) < len(nodes) or is_computed(found[0]):
                return None
            return Hold(function(*(wrap(reshaped(node, shape)) for node, shape in zip(found[1:], shapes)))._node)

        return wrap(mark(self._node, DifferentiableForm(twin, self._node.lineage)))

    def _slice(self: Self, region: StridedSlice) -> Self:
        is_whole = region.sizes == self.shape and all(start == 0 for start in region.starts)
        return self.clone() if is_whole else self._apply(Op.SLICE, region)

    def _range_along(self: Self, axis: int, start: Size, size: Size, step: int = 1) -> StridedSlice:
        """All of the other axes, and this much of one."""

        def placed(value: Any, others: tuple[Any, ...]) -> tuple[Any, ...]:
            return (*others[:axis], value, *others[axis + 1 :])

        rank = self.ndim
        return StridedSlice(placed(tidy(start), (0,) * rank), placed(step, (1,) * rank), placed(tidy(size), self.shape))

    def narrow(self: Self, dim: int, start: Size, length: Size) -> Self:
        """The `length` elements from `start` along the axis `dim`."""
        axis = self._axis(dim)
        for size in (start, length, self.shape[axis] - start - length):
            require_natural(size, f"{length} elements from {start} are out of range for axis {axis} of {self.shape}")
        return self._slice(self._range_along(axis, start, length))

    def shrink(self: Self, arg: Sequence[tuple[Size, Size] | None]) -> Self:
        """A slice of the tensor, given by a (start, stop) pair for each axis, or None for all of it."""
        if len(arg) != self.ndim:
            raise ValueError(f"shrink needs a pair for each axis of {self.shape}, not {arg}")
        result = self.clone()
        for axis, pair in enumerate(arg):
            result = result if pair is None else result.narrow(axis, pair[0], pair[1] - pair[0])
        return result

    def flip(self: Self, axis: int | Sequence[int], *more: int) -> Self:
        """The elements in reverse order along each of the given axes."""
        result = self.clone()
        for at in self._axes([*unpack_args((axis,)), *more]):
            result = result._slice(result._range_along(at, self.shape[at] - 1, self.shape[at], -1))
        return result

    def split(self: Self, sizes: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Cuts the axis `dim` into parts of the listed sizes, or of one size, where the last may be smaller."""
        total = self._static_size(self._axis(dim), "split")
        if not isinstance(sizes, Sequence):
            if sizes < 1 and total:
                raise ValueError(f"cannot split into parts of {sizes}")
            sizes = [min(sizes, total - start) for start in range(0, max(total, 1), max(sizes, 1))]
        if sum(sizes) != total:
            raise ValueError(f"parts of {list(sizes)} do not add up to {total}")
        return tuple(self.narrow(dim, sum(sizes[:part]), size) for part, size in enumerate(sizes))

    def chunk(self: Self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """Cuts the axis `dim` into at most `chunks` parts of one size. The last may be smaller."""
        if chunks < 1:
            raise ValueError(f"cannot cut a tensor into {chunks} chunks")
        return self.split(-(-self._static_size(self._axis(dim), "chunk") // chunks), dim)

    def repeat(self: Self, *repeats: Any) -> Self:
        """Tiles the tensor, by a count for each axis. Further counts, which come first, add axes."""
        counts = unpack_args(repeats)
        shape = (1,) * (len(counts) - self.ndim) + self.shape
        if len(counts) < self.ndim or not all(map(_can_repeat, shape, counts)):
            raise ValueError(f"repeat needs a count of 0 or more for each axis of shape {self.shape}, not {counts}")
        spaced = self.reshape([part for size in shape for part in (1, size)])
        tiled = spaced.expand([part for pair in zip(counts, shape) for part in pair])
        return tiled.reshape([product(pair) for pair in zip(counts, shape)])

    def repeat_interleave(self: Self, repeats: int, dim: int | None = None) -> Self:
        """Repeats each element `repeats` times in a row along `dim`, or along the flattened tensor."""
        x, at = self.flatten() if dim is None or not self.ndim else self, self._axis(dim or 0)
        before, size, after = x.shape[:at], x.shape[at], x.shape[at + 1 :]
        if not _can_repeat(size, repeats):
            raise ValueError(f"an element cannot be repeated {repeats} times")
        return x.unsqueeze(at + 1).expand(*before, size, repeats, *after).reshape(*before, size * repeats, *after)

    def _windows(self: Self, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Self:
        """Slides a window over the last axes: (..., *spatial) becomes (..., *positions, *sizes)."""
        lead = self.ndim - len(sizes)
        spatial = [self._static_size(axis, "a sliding window") for axis in range(lead, self.ndim)]
        if min(*sizes, *strides, *dilations) < 1:
            raise ValueError(f"window {sizes}, stride {strides} and dilation {dilations} have to be positive")
        counts = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(spatial, sizes, strides, dilations)]
        if min(counts) < 1:
            raise ValueError(
                f"a window of {tuple(sizes)} with dilation {tuple(dilations)} does not fit in {tuple(spatial)}"
            )
        shape: Shape = (*self.shape[:lead], *counts, *sizes)
        return self._apply(Op.WINDOW, Windows(tuple(strides), tuple(dilations), shape))

    def unfold(self: Self, dim: int, size: int, step: int) -> Self:
        """Each run of `size` elements along `dim`, `step` apart. The elements of a run make a new last axis."""
        axis, size = self._axis(dim), operator.index(size)
        if not self.ndim:
            return self.reshape(1).unfold(0, size, step).narrow(0, 0, 1).squeeze(0)
        if size == 0 and step > 0:
            count = self._static_size(axis, "unfold") // step + 1
            return self.narrow(axis, 0, 0).reshape(*self.shape[:axis], count, *self.shape[axis + 1 :], 0)
        return self.movedim(axis, -1)._windows([size], [step], [1]).movedim(-2, axis)

    def diagonal(self: Self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """The elements at `i` along `dim1` and `i + offset` along `dim2`, as a last axis in the place of those two."""
        if self.ndim < 2 or (first := self._axis(dim1)) == (second := self._axis(dim2)):
            raise ValueError(f"a diagonal needs two different axes of shape {self.shape}, not {dim1} and {dim2}")
        rows, columns = self._static_size(first, "a diagonal"), self._static_size(second, "a diagonal")
        row, column = max(-offset, 0), max(offset, 0)
        count = max(min(rows - row, columns - column), 0)
        others = [axis for axis in range(self.ndim) if axis not in (first, second)]
        flat = self.permute(*others, first, second).flatten(-2)
        return flat._slice(flat._range_along(len(others), row * columns + column if count else 0, count, columns + 1))

    def diag(self: Self) -> Self:
        """A square matrix with this vector on its diagonal."""
        if self.ndim != 1:
            raise ValueError(f"diag needs a vector, not shape {self.shape}")
        size = self._static_size(0, "diag")
        return self._apply(Op.PAD, StridedSlice((0,), (size + 1,), (size * size,))).reshape(size, size)

    def meshgrid(self: Self, *others: Self, indexing: str = "ij") -> tuple[Self, ...]:
        """A grid for each of the vectors, which holds its value at each combination of their positions.

        `indexing="xy"` swaps the first two axes of each grid.
        """
        if indexing not in ("ij", "xy"):
            raise ValueError(f'indexing is "ij" or "xy", not {indexing!r}')
        lines = [line.flatten() for line in (self, *others)]
        shape = [line.shape[0] for line in lines]
        grids = [line.reshape(-1, *[1] * (len(lines) - 1 - at)).expand(shape) for at, line in enumerate(lines)]
        return tuple(grid.T if indexing == "xy" else grid for grid in grids)


def _can_repeat(size: Size, count: Size) -> bool:
    """A count of -1 leaves an axis of size 1 as it is, as in `expand`."""
    return not isinstance(count, int) or count >= 0 or (size, count) == (1, -1)


def _without_reshapes(node: UOp) -> UOp:
    while node.op is Op.RESHAPE:
        node = node.src[0]
    return node
