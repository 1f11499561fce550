"""Resize, GridSample and RoiAlign: each element is a weighted sum of the input's elements near some point."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from tgd.client.tensor import Tensor
from tgd.onnx.operators.elementwise import widened
from tgd.onnx.operators.registry import Call, Ints, Limit, operator
from tgd.onnx.operators.shapes import axis_of, take
from tgd.onnx.values import Array, shape_of

T = TypeVar("T", Array, Tensor)
Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]

_TIE = 1e-6  # a point that is this near to the middle between two elements counts as on it
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda points: np.ceil(points - 0.5 - _TIE),
    "round_prefer_ceil": lambda points: np.floor(points + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic(distance: T, a: float) -> T:
    """Keys' kernel, up to a distance of 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    weight: T = (distance <= 1) * near + (distance > 1) * far
    return weight


def _points(mode: str, old: int, new: int, scale: np.floating[Any], region: Array) -> Any:
    """Where each element of the result lies along an axis of the input, worked out in the scale's type.

    A point that should fall on an element lands just before or after it, which decides what is nearest. Runtimes work
    in float32, so with more digits, or the steps in another order, the neighbour would be taken.
    """
    at = np.arange(new, dtype=scale.dtype)
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = region.astype(scale.dtype) if mode == "tf_crop_and_resize" else (0, 1)
        if new == 1:
            return at + (0 if mode == "align_corners" else (start + end) / 2 * (old - 1))
        return start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
    if mode in ("asymmetric", "tf_half_pixel_for_nn"):
        return (at + (0 if mode == "asymmetric" else 0.5)) / scale
    if mode == "pytorch_half_pixel" and new == 1:
        return at
    if mode == "half_pixel_symmetric":
        shift = old / 2 * (1 - new / (old * scale))
        return (shift + (at.astype(np.float64) + 0.5) / scale - 0.5).astype(scale.dtype)
    return (at + 0.5) / scale - 0.5


def _targets(
    olds: Ints, scales: Array | None, sizes: Ints | None, policy: str, exact: type[np.floating[Any]]
) -> tuple[Ints, Array]:
    """The new size and the scale of each axis."""
    if sizes:
        factors = np.array([new / old if old else 1 for new, old in zip(sizes, olds, strict=True)], exact)
        if policy != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            sizes = [int(float(old * factors[0]) + 0.5) for old in olds]
    elif scales is not None and scales.size:
        factors = scales.astype(exact)
        sizes = [int(np.float32(old) * scale) for old, scale in zip(olds, scales, strict=True)]
    else:
        raise ValueError("it has neither scales nor sizes")
    if min(sizes) < 0 or any(new and not old for new, old in zip(sizes, olds)):
        raise ValueError(f"sizes {olds} cannot be resized to {sizes}")
    return sizes, factors


@operator("Resize")
def resize(
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Ints | None = None,
    *,
    call: Call,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Tensor:
    """The client works out which elements to take and how to weigh them, one axis at a time."""
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    olds = [shape_of(x)[axis] for axis in axes]
    exact = np.float64 if x.dtype == "float64" and mode != "nearest" else np.float32
    sizes, factors = _targets(olds, scales, sizes, keep_aspect_ratio_policy, exact)
    regions = roi.reshape(2, -1).T if roi is not None and roi.size else np.tile([0, 1], (len(axes), 1))
    is_cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    result, is_inside = x if mode == "nearest" else x.cast(widened(x).dtype if x.dtype.is_float else "float32"), []
    for axis, old, new, scale, region in zip(axes, olds, sizes, factors, regions):
        # As in onnxruntime, which leaves these alone even where the formula would shift them.
        if not is_cropping and (sizes == olds or (new, scale) == (old, 1)):
            continue
        points = _points(coordinate_transformation_mode, old, new, scale, region).astype(np.float64)
        trailing = [1] * (x.ndim - 1 - axis)
        if is_cropping:
            is_inside.append(call.tensor(((points >= 0) & (points <= old - 1)).reshape(new, *trailing)))
        if np.array_equal(points, np.arange(old)):
            continue
        if mode == "nearest":
            result = take(result, axis, call.tensor(_ROUNDINGS[nearest_mode](points).clip(0, old - 1).astype(np.int32)))
            continue
        reach, squeeze = 1 if mode == "linear" else 2, min(float(scale), 1) if antialias and new else 1
        taps = np.floor(points) + np.arange(1 - (span := math.ceil(reach / squeeze)), span + 1)[:, None]
        distances = np.minimum(abs(taps - points) * squeeze, reach)
        weights = 1 - distances if mode == "linear" else _cubic(distances, cubic_coeff_a)
        weights = weights * ((taps >= 0) & (taps < old)) if exclude_outside else weights
        weights = (weights / weights.sum(0)).astype(result.dtype.dtype).reshape(*taps.shape, *trailing)
        near = take(result, axis, call.tensor(taps.clip(0, old - 1).astype(np.int32)))
        result = (near * call.tensor(weights)).sum(axis)
    if result.dtype.is_float and not x.dtype.is_float:
        result = result.round().clip(x.dtype.min, x.dtype.max)
    for mask in is_inside:
        result = mask.where(result, extrapolation_value)
    return result.cast(x.dtype)


def _reflected(point: Tensor, low: float, high: float) -> Tensor:
    span = high - low
    return span - ((point - low) % (2 * span) - span).abs() + low if span else point * 0


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    batch, channels, *sizes = shape_of(x)
    count, margin = math.prod(shape_of(grid)[1:-1]), 0 if align_corners else 0.5

    def kept_inside(point: Tensor, size: int) -> Tensor:
        point = _reflected(point, -margin, size - 1 + margin) if padding_mode == "reflection" else point
        return point if padding_mode == "zeros" else point.clip(0, size - 1)

    def taps(axis: int, size: int) -> list[tuple[Tensor, Tensor]]:
        """The positions along one axis that a point takes from, and their weights."""
        unit = widened(grid)[..., len(sizes) - 1 - axis].reshape(batch, 1, count)
        point = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        if mode.endswith("cubic"):
            near = [point.floor() + step for step in (-1, 0, 1, 2)]
            pairs = [(kept_inside(at, size), _cubic((at - point).abs(), -0.75)) for at in near]
        else:
            point = kept_inside(point, size)
            near = [point.round()] if mode == "nearest" else [point.floor(), point.floor() + 1]
            pairs = [(at, at.ones_like() if mode == "nearest" else 1 - (at - point).abs()) for at in near]
        return [(at.clip(0, size - 1).int(), ((at >= 0) & (at < size)).where(weight, 0)) for at, weight in pairs]

    terms = []
    for corner in itertools.product(*itertools.starmap(taps, enumerate(sizes))):
        flat = sum(at * math.prod(sizes[axis + 1 :]) for axis, (at, _) in enumerate(corner))
        assert isinstance(flat, Tensor)
        values = x.flatten(2).gather(2, flat.expand(batch, channels, count))
        terms.append(functools.reduce(Tensor.mul, (weight for _, weight in corner), widened(values)))
    return functools.reduce(Tensor.add, terms).reshape(batch, channels, *grid.shape[1:-1]).cast(x.dtype)


@operator("RoiAlign", Limit("an adaptive sampling_ratio", lambda given, _: given.get("sampling_ratio", 0) < 1))
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    call: Call,
    sampling_ratio: int,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    spatial_scale: float = 1.0,
) -> Tensor:
    is_centred = call.opset >= 16 and coordinate_transformation_mode != "output_half_pixel"
    corners = widened(boxes) * spatial_scale - (0.5 if is_centred else 0)

    def taps(axis: int, count: int) -> tuple[Tensor, Tensor]:
        """Positions along an axis of the images and their weights, as (boxes, count, samples, 2)."""
        start, size = corners[:, 3 - axis, None, None, None], shape_of(x)[axis]
        length = corners[:, 5 - axis, None, None, None] - start
        steps = Tensor.arange(count * sampling_ratio, device=x.device).reshape(count, sampling_ratio, 1) + 0.5
        point = start + steps * (length if is_centred else length.maximum(1)) / (count * sampling_ratio)
        inside = point.clip(0, size - 1)
        near = inside.floor() + Tensor.arange(2, device=x.device)
        weights = ((point >= -1) & (point <= size)).where(1 - (near - inside).abs(), 0) / sampling_ratio
        return near.minimum(size - 1).int(), weights

    rows, row_weights = (part[..., None, None, None] for part in taps(2, output_height))
    columns, column_weights = (part[:, None, None, None] for part in taps(3, output_width))
    values = widened(x).movedim(1, 0)[:, images.reshape(len(images), *[1] * 6), rows, columns]
    return (values * row_weights * column_weights).sum((3, 4, 6, 7)).movedim(0, 1).cast(x.dtype)
