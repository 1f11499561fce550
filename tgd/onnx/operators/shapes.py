"""Operators that make, measure and rearrange tensors."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal, TypeVar, cast

import numpy as np

from tgd.client.tensor import Tensor
from tgd.onnx.operators.registry import Call, Data, Ints, operator
from tgd.onnx.values import SMALL, Array, Value, dtype_of, is_small, on_client, shape_of
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

D = TypeVar("D", bound=Data)


def axis_of(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def take(x: D, axis: int, index: Data | int | slice) -> D:
    key: Any = (*[slice(None)] * axis_of(axis, x.ndim), index, ...)
    return cast(D, x[key])


@operator("Flatten")
def flatten(x: Data, *, axis: int = 1) -> Data:
    shape, at = shape_of(x), axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(shape[:at]), math.prod(shape[at:]))


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(shape_of(x)[start:end], np.int64)


@operator("Size")
def size(x: Value) -> Array:
    return np.array(math.prod(shape_of(x)), np.int64)


@operator("ConstantOfShape")
def constant_of_shape(sizes: Ints, *, call: Call, value: Value = None) -> Value:
    return expand(np.zeros((), np.float32) if value is None else on_client(value).reshape(()), sizes, call=call)


@operator("Expand")
def expand(x: Value, sizes: Ints, *, call: Call) -> Value:
    wanted = np.broadcast_shapes(shape_of(x), tuple(sizes))
    if is_small(x) and math.prod(wanted) <= SMALL:
        return np.broadcast_to(x, wanted).copy()
    return call.tensor(x).expand(wanted)


@operator("Tile")
def tile(x: Value, repeats: Ints, *, call: Call) -> Value:
    if len(repeats) != len(x.shape):
        raise ValueError(f"repeats {repeats} do not fit shape {x.shape}")
    if is_small(x) and x.size * math.prod(repeats) <= SMALL:
        return np.tile(x, repeats)
    return call.tensor(x).repeat(repeats)


@operator("Range")
def arange(start: Array, limit: Array, delta: Array, *, call: Call, stash_type: Literal[1] = 1) -> Value:
    dtype, (first, last, step) = dtype_of(start), (number.item() for number in (start, limit, delta))
    exact = dtypes.float32 if dtype.is_half else dtype
    if dtype.is_integer:
        count = len(range(first, last, step))
    else:
        count = max(math.ceil((exact.dtype.type(last) - first) / step), 0)
    if count <= SMALL:
        return (np.arange(count, dtype=exact.dtype) * step + first).astype(dtype.dtype)
    return (Tensor.arange(count, dtype=exact, device=call.home) * step + first).cast(dtype)


@operator("EyeLike")
def eye_like(x: Value, *, call: Call, dtype: DType | None = None, k: int = 0) -> Tensor:
    rows, columns = (Tensor.arange(count, device=call.home) for count in shape_of(x))
    return (columns - rows.unsqueeze(1)).eq(k).cast(dtype or dtype_of(x))


@operator("Trilu")
def trilu(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


@operator("Reshape")
def reshape(x: Data, sizes: Ints, *, allowzero: int = 0) -> Data:
    return x.reshape([size if size or allowzero else shape_of(x)[axis] for axis, size in enumerate(sizes)])


@operator("Transpose")
def transpose(x: Data, *, perm: Ints | None = None) -> Data:
    order = perm or list(reversed(range(x.ndim)))
    return x.permute(order) if isinstance(x, Tensor) else x.transpose(order)


@operator("Squeeze")
def squeeze(x: Data, axes: Ints | None = None) -> Data:
    if any(x.shape[axis] != 1 for axis in axes or ()):
        raise ValueError(f"axes {axes} of shape {x.shape} are not all of size 1")
    return x.squeeze(tuple(axes) if axes else None)


@operator("Unsqueeze")
def unsqueeze(x: Data, axes: Ints) -> Data:
    sizes = list(shape_of(x))
    for axis in sorted(axis_of(axis, x.ndim + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@operator("Concat")
def concat(*parts: Value, call: Call, axis: int) -> Data:
    parts = tuple(part for part in parts if part.shape != (0,)) or parts  # PyTorch takes that for empty in any rank
    if all(map(is_small, parts)):
        return np.concatenate(parts, axis)
    first, *rest = map(call.tensor, parts)
    return first.cat(*rest, dim=axis) if rest else first


@operator("Split")
def split(
    x: Data, split: Ints | None = None, *, call: Call, axis: int = 0, num_outputs: int | None = None
) -> tuple[Data, ...]:
    total, count = shape_of(x)[axis], num_outputs or call.outputs
    if not split:
        most = -(-total // count)
        split = [min(most, max(total - part * most, 0)) for part in range(count)]
    if sum(split) != total or min(split) < 0:
        raise ValueError(f"parts of {split} do not add up to {total}")
    return tuple(take(x, axis, slice(*ends)) for ends in itertools.pairwise(itertools.accumulate(split, initial=0)))


@operator("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: Array | None = None,
    axes: Ints | None = None,
    *,
    call: Call,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    axes = list(range(x.ndim)) if axes is None else [axis_of(axis, x.ndim) for axis in axes]
    pairs = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    if mode == "constant":
        fill = value.item() if value is not None and value.size else 0
        return x.pad([pairs.get(axis) for axis in range(x.ndim)], value=fill)
    for axis, (before, after) in pairs.items():
        if before or after:
            kept = np.arange(int(x.shape[axis]))[max(-before, 0) : min(after, 0) or None]
            x = take(x, axis, call.tensor(np.pad(kept, (max(before, 0), max(after, 0)), mode)))
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, channels, height, width), side = shape_of(x), blocksize
    depth = channels // side**2
    if mode == "DCR":
        x = x.reshape(batch, side, side, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, side, side, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * side, width * side)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, channels, height, width), side = shape_of(x), blocksize
    blocks = x.reshape(batch, channels, height // side, side, width // side, side)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.permute(order).reshape(batch, channels * side**2, height // side, width // side)
