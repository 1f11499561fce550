"""Slices, gathers and scatters. An index may be negative, and then counts from the end."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import numpy as np

from tgd.client.tensor import Tensor
from tgd.onnx.operators.registry import Call, Data, Ints, operator
from tgd.onnx.operators.shapes import axis_of, take
from tgd.onnx.values import Array, shape_of

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along one axis, shaped to broadcast against the tensor."""
    return Tensor.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (x.ndim - 1 - axis_of(axis, x.ndim)))


def _natural(index: Tensor, size: int) -> Tensor:
    return (index < 0).where(index + size, index)


@operator("Slice")
def slice_(x: Data, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Data:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        # Going backwards from before the first element, Python gives nothing, and ONNX starts at that element.
        x = take(x, axis, slice(max(start, -int(x.shape[axis])), end, step))
    return x


@operator("Gather")
def gather(x: Data, indices: Data, *, call: Call, axis: int = 0) -> Data:
    if isinstance(indices, Tensor):
        return take(call.tensor(x), axis, indices)
    size = shape_of(x)[axis]
    if (strange := indices[(indices < -size) | (indices >= size)]).size:
        raise ValueError(f"index {strange[0]} is out of range for axis {axis} of shape {x.shape}")
    if not indices.ndim:
        return take(x, axis, int(indices))
    return take(x, axis, call.tensor(indices) if isinstance(x, Tensor) else indices)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _natural(indices, int(x.shape[axis])))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [positions(indices[..., 0], axis) for axis in range(batch_dims)]
    return x[(*batches, *(indices[..., part] for part in range(int(indices.shape[-1]))))]


@operator("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    indices = _natural(indices, int(x.shape[axis]))
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    shape, (*outer, depth) = shape_of(x), shape_of(indices)
    rows = Tensor.zeros(outer, dtype=indices.dtype, device=indices.device)
    for axis in range(depth):
        rows = rows * shape[axis] + _natural(indices[..., axis], shape[axis])
    count, width = math.prod(outer), math.prod(shape[depth:])
    table, rows = x.reshape(math.prod(shape[:depth]), width), rows.reshape(count, 1).expand(count, width)
    return scatter_elements(table, rows, updates.reshape(count, width), reduction=reduction).reshape(shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    places = positions(update, axis)
    if starts is not None:
        places = places + starts.reshape(-1, *[1] * (update.ndim - 1))
    places = places % cache.shape[axis] if mode == "circular" else places
    return cache.scatter(axis, places.expand(update.shape), update)


@operator("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = _natural(indices.long(), int(depth)).unsqueeze(-1).eq(Tensor.arange(int(depth), device=indices.device))
    return classes.where(values[1], values[0]).movedim(-1, axis)


@operator("Compress")
def compress(x: Tensor, condition: Array, *, call: Call, axis: int | None = None) -> Tensor:
    return take(x.flatten() if axis is None else x, axis or 0, call.tensor(np.flatnonzero(condition)))


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: int = 0) -> Tensor:
    times, lengths = positions(x, time_axis), lengths.reshape(-1, *[1] * (x.ndim - 1 - batch_axis))
    return x.gather(time_axis, (times < lengths).where(lengths - 1 - times, times).expand(x.shape))
