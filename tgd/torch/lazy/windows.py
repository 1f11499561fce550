"""A PyTorch tensor is a window on flat memory: sizes, strides and an offset. This reads and writes through one.

Nearly every window is a slice of the memory in some shape, with its axes in another order. The compiler fuses those for
free. The rest, such as those of `unfold`, are gathered and scattered.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from msgspec import Struct

from tgd.client.tensor import Tensor
from tgd.compiler.ir.arguments import StridedSlice
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Size
from tgd.runtime.dtypes import DType
from tgd.torch.lazy.types import tgd_type

Ints = tuple[int, ...]


class Cut(NamedTuple):
    """One axis of the memory, and the part of it that a window takes."""

    extent: int
    start: int | None  # None if each call gives it, so that one graph serves for every batch of `data[i : i + n]`
    step: int
    size: int

    @property
    def last_start(self) -> int:
        return self.extent - 1 - self.step * (self.size - 1)


class Window(Struct, frozen=True, cache_hash=True):
    dtype: DType
    elements: int  # in the memory
    shape: Ints
    strides: Ints
    cuts: tuple[Cut, ...] | None  # None if it is no slice
    offset: int = 0  # of one that is no slice

    @property
    def is_whole(self) -> bool:
        return self.cuts is not None and all(cut.size == cut.extent for cut in self.cuts)

    @property
    def repeats_elements(self) -> bool:
        return any(size > 1 and not stride for size, stride in zip(self.shape, self.strides))

    @property
    def axes(self) -> list[int]:
        """Those that move through the memory, the outermost first."""
        return _moving(self.shape, self.strides)


@functools.lru_cache(maxsize=1 << 14)
def window_of(
    shape: Ints, strides: Ints, offset: int, dtype: torch.dtype, memory_bytes: int, can_move: bool
) -> tuple[Window, Ints]:
    """With `can_move`, where the window starts is no part of it, and is given separately."""
    kind, shape = tgd_type(dtype), tuple(shape)
    elements = memory_bytes // kind.itemsize
    if 0 in shape:
        return Window(kind, 0, shape, strides, ()), ()
    if offset + span(shape, strides) > elements:
        raise RuntimeError(f"sizes {shape}, strides {strides} and offset {offset} reach past {elements} elements")
    if (cuts := _cuts(shape, strides, offset, elements)) is None:
        return Window(kind, elements, shape, strides, None, offset), ()
    starts = tuple(cut.start or 0 for cut in cuts if can_move and cut.last_start)
    cuts = tuple(cut._replace(start=None) if can_move and cut.last_start else cut for cut in cuts)
    return Window(kind, elements, shape, strides, cuts), starts


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a window's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Ints:
    """The strides of memory that holds the axes in this order, with no gaps."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dense = dense_strides(shape, outermost_first(strides))
    return all(size == 1 or stride == other for size, stride, other in zip(shape, strides, dense))


def _moving(shape: Ints, strides: Ints) -> list[int]:
    return [axis for axis in outermost_first(strides) if shape[axis] > 1 and strides[axis]]


def _cuts(shape: Ints, strides: Ints, offset: int, elements: int) -> tuple[Cut, ...] | None:
    runs: list[tuple[int, int]] = []  # the stride and the size of each group of axes that follow on from each other
    for axis in _moving(shape, strides):
        joins = runs and runs[-1][0] == strides[axis] * shape[axis]
        runs.append((strides[axis], shape[axis] * (runs.pop()[1] if joins else 1)))
    cuts, block = [], elements
    for stride, size in [*runs, (1, 1)]:
        unit = math.gcd(stride, block)
        cuts.append(cut := Cut(block // unit, offset % block // unit, stride // unit, size))
        if offset % block // unit > cut.last_start:
            return None
        block = unit
    return tuple(cut for cut in cuts if cut.extent > 1)


def read(window: Window, memory: Tensor, starts: Iterator[Size]) -> Tensor:
    """`memory` has any shape, and its elements in the order in which they lie."""
    memory, axes = _typed(memory, window), window.axes
    if window.cuts is None:
        part = memory.flatten()._take(0, _places(window, memory))
    else:
        part = memory.reshape([cut.extent for cut in window.cuts])._slice(_region(window.cuts, starts))
    part = part.reshape([window.shape[axis] for axis in axes]).permute([*map(axes.index, sorted(axes))])
    return part.reshape([size if axis in axes else 1 for axis, size in enumerate(window.shape)]).expand(window.shape)


def write(window: Window, memory: Tensor, starts: Iterator[Size], value: Tensor) -> Tensor:
    """The memory, with `value` in the window."""
    axes = window.axes
    value = value.shrink([None if axis in axes else (0, 1) for axis in range(value.ndim)])
    value = value.permute([*axes, *(axis for axis in range(value.ndim) if axis not in axes)])
    if window.is_whole:
        return value
    memory = _typed(memory, window)
    if window.cuts is None:
        return memory.flatten()._scatter(0, _places(window, memory), value.flatten(), None)
    region = _region(window.cuts, starts)
    return memory.reshape([cut.extent for cut in window.cuts])._apply(
        Op.UPDATE, region, value.reshape(region.sizes)._node
    )


def _typed(memory: Tensor, window: Window) -> Tensor:
    if memory.dtype is window.dtype:
        return memory
    return memory.flatten()[: window.elements * window.dtype.itemsize // memory.dtype.itemsize].bitcast(window.dtype)


def _region(cuts: Sequence[Cut], starts: Iterator[Size]) -> StridedSlice:
    first = tuple(next(starts) if cut.start is None else cut.start for cut in cuts)
    return StridedSlice(first, tuple(cut.step for cut in cuts), tuple(cut.size for cut in cuts))


def _places(window: Window, memory: Tensor) -> Tensor:
    places = memory._as_tensor(window.offset, memory._iota(window.elements, memory.device).dtype)
    for axis in window.axes:
        places = (
            places.unsqueeze(-1)
            + memory._iota(window.shape[axis], memory.device).cast(places.dtype) * window.strides[axis]
        )
    return places.flatten()
