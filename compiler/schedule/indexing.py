"""Movement as arithmetic: where in its source an operation finds the element at a given index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tgd.compiler.ir.arguments import StridedSlice
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape, Size, UOp, as_index
from tgd.compiler.sizes import product, strides, upper

Index: TypeAlias = tuple[UOp, ...]

ZERO = as_index(0)


def source_index(node: UOp, index: Index) -> tuple[Index, list[UOp]]:
    """The index into a movement's source, and the conditions without which the element is zero instead."""
    source, arg = node.src[0], node.arg
    match node.op:
        case Op.RESHAPE:
            return _reshaped(index, node.shape, source.shape), []
        case Op.EXPAND:
            return broadcast_index(index, source.shape), []
        case Op.PERMUTE:
            return tuple(index[arg.index(axis)] for axis in range(len(arg))), []
        case Op.SLICE:
            return region_index(arg, index), []
        case Op.PAD:
            conditions: list[UOp] = []
            places = zip(index, arg.starts, arg.steps, source.shape)
            return tuple(_landed(i - start, step, size, conditions) for i, start, step, size in places), conditions
    count = len(arg.strides)
    lead, places_, offsets = index[: -2 * count], index[-2 * count : -count], index[-count:]
    slides = list(zip(places_, offsets, arg.strides, arg.dilations))
    if node.op is Op.WINDOW:
        return (*lead, *(i * stride + k * dilation for i, k, stride, dilation in slides)), []
    conditions = []
    sizes = source.shape[-2 * count : -count]
    found = [
        _landed(i - k * dilation, stride, size, conditions) for (i, k, stride, dilation), size in zip(slides, sizes)
    ]
    return (*lead, *found, *offsets), conditions


def region_index(region: StridedSlice, index: Index) -> Index:
    return tuple(i * step + start for i, start, step in zip(index, region.starts, region.steps))


def broadcast_index(index: Index, shape: Shape) -> Index:
    return tuple([ZERO if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape)])


def offset(index: Index, shape: Shape) -> UOp:
    """Where an element lies in its buffer."""
    return sum((i * step for i, step in zip(index, strides(shape))), start=ZERO)


def _landed(distance: UOp, step: int, size: Size, conditions: list[UOp]) -> UOp:
    """Which of `size` elements, laid `step` apart, is `distance` from the first. Adds the conditions that one is."""
    distance, step = (distance, step) if step > 0 else (-distance, -step)
    conditions += [distance >= 0, distance // step < size, (distance % step).eq(0)]
    return distance // step


def _reshaped(index: Index, shape: Shape, source_shape: Shape) -> Index:
    """Works on each run of axes whose sizes multiply alike on both sides, so that untouched axes cost nothing."""
    ours = [(i, size) for i, size in zip(index, shape) if size != 1]
    theirs = [size for size in source_shape if size != 1]
    found: list[UOp] = []
    while ours and theirs:
        m, n = _matching_runs([size for _, size in ours], theirs)
        flat = ZERO
        for i, size in ours[:m]:
            flat = flat * size + i
        for axis in range(n):
            digit = flat // product(theirs[axis + 1 : n])
            found.append(digit % theirs[axis] if axis else digit)
        ours, theirs = ours[m:], theirs[n:]
    remaining = iter(found)
    return tuple(ZERO if size == 1 else next(remaining, ZERO) for size in source_shape)


def _matching_runs(ours: Sequence[Size], theirs: Sequence[Size]) -> tuple[int, int]:
    m = n = 1
    while (a := product(ours[:m])) != (b := product(theirs[:n])) and (m < len(ours) or n < len(theirs)):
        if n == len(theirs) or (m < len(ours) and upper(a) < upper(b)):
            m += 1
        else:
            n += 1
    return m, n
