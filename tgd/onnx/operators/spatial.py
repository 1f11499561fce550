"""Convolution and pooling, over any number of axes. ONNX lists all the pads before, and then all the pads after."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from tgd.client.tensor import Tensor
from tgd.onnx.operators.elementwise import widened
from tgd.onnx.operators.registry import ONE_OUTPUT, Ints, Limit, operator
from tgd.onnx.values import shape_of

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _halves(totals: Sequence[int], is_more_after: bool) -> Ints:
    before = [total // 2 if is_more_after else total - total // 2 for total in totals]
    return before + [total - first for total, first in zip(totals, before)]


def _last_axis_first(pads: Ints | None, rank: int) -> Ints:
    pads = pads or [0] * 2 * rank
    return [side for pair in reversed(list(zip(pads[:rank], pads[rank:], strict=True))) for side in pair]


def _window(
    x: Tensor, kernel: Sequence[int], strides: Ints | None, dilations: Ints | None, pads: Ints | None, auto_pad: str
) -> tuple[Ints, Ints, Ints]:
    """The strides, dilations and padding, as Tensor's methods take them."""
    rank = len(kernel)
    if x.ndim != rank + 2:
        raise ValueError(f"a kernel of {list(kernel)} does not fit shape {x.shape}")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if auto_pad.startswith("SAME"):
        spans = zip(shape_of(x)[2:], kernel, strides, dilations)
        totals = [max((-(-size // s) - 1) * s + d * (k - 1) + 1 - size, 0) for size, k, s, d in spans]
        pads = _halves(totals, auto_pad == "SAME_UPPER")
    return strides, dilations, _last_axis_first(None if auto_pad == "VALID" else pads, rank)


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    return x.conv2d(weight, bias, group, *_window(x, shape_of(weight)[2:], strides, dilations, pads, auto_pad))


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    sizes, kernel = shape_of(x)[2:], shape_of(weight)[2:]
    strides, dilations, padding = _window(x, kernel, strides, dilations, pads, "NOTSET")
    extras = output_padding or [0] * len(kernel)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(kernel) :] if output_shape else [size * s for size, s in zip(sizes, strides)]
        spans = zip(sizes, kernel, strides, dilations, extras, wanted)
        totals = [s * (size - 1) + extra + d * (k - 1) + 1 - out for size, k, s, d, extra, out in spans]
        padding = _last_axis_first(_halves([max(total, 0) for total in totals], auto_pad == "SAME_UPPER"), len(kernel))
        extras = [extra - min(total, 0) for extra, total in zip(extras, totals)]
    return x.conv_transpose2d(weight, bias, group, strides, dilations, padding, extras)


@operator("MaxPool", ONE_OUTPUT)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    pooled: Tensor = x.max_pool2d(kernel_shape, *window, bool(ceil_mode))
    return pooled


# Does the part of a window that hangs over the padding count? The standard does not say, and runtimes differ. PyTorch,
# which such models come from, leaves it out. It has no dilated pool, so nothing settles that case.
_DISPUTED = Limit(
    "ceil_mode, count_include_pad and dilations together",
    lambda given, _: given.get("ceil_mode") and given.get("count_include_pad") and {*given.get("dilations", ())} - {1},
)


@operator("AveragePool", _DISPUTED)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return x.avg_pool2d(kernel_shape, *window, bool(ceil_mode), bool(count_include_pad) or not any(window[2]))


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0] = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    totals = (widened(x).abs() ** p).avg_pool2d(kernel_shape, *window) * math.prod(kernel_shape)
    return (totals ** (1 / p)).cast(x.dtype)


operator("GlobalAveragePool")(lambda x: x.mean(range(2, x.ndim), keepdim=True))
operator("GlobalMaxPool")(lambda x: x.max(range(2, x.ndim), keepdim=True))
operator("GlobalLpPool")(lambda x, *, p=2: x.norm(p, range(2, x.ndim), keepdim=True))
