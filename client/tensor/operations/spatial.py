"""Convolution, pooling and resizing. The names say 2d, and each works over any number of trailing axes.

A convolution takes that number from its weights, and a pool from its kernel: a single size means two axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, TypeAlias

from tgd.client.tensor.arguments import Sizes, per_axis
from tgd.client.tensor.mixin import Self
from tgd.compiler.ir.arguments import StridedSlice
from tgd.compiler.ir.ops import Lineage, Op
from tgd.compiler.ir.uop import Shape
from tgd.compiler.sizes import product
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DTypeLike

Pairs: TypeAlias = list[tuple[int, int]]
Window: TypeAlias = tuple[list[int], list[int], list[int]]  # sizes, strides and dilations


class Spatial:
    __slots__ = ()

    def _pad_spatial(self: Self, pairs: Pairs, value: Any = 0) -> Self:
        return self.pad([None] * (self.ndim - len(pairs)) + pairs, value=value)

    def conv2d(
        self: Self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Convolves (batch, channels, *space) with weights of (outputs, channels / groups, *kernel).

        The weights set the number of spatial axes, so this serves as `conv1d` and `conv3d` too. `padding` is one
        number, one for each axis, or a flat list of two for each, last axis first.
        """
        if not _can_convolve(self.shape, weight.shape, groups):
            raise ValueError(f"cannot convolve shape {self.shape} with weights of {weight.shape} in {groups} groups")
        outputs, channels, *kernel = (weight._static_size(axis, "conv") for axis in range(weight.ndim))
        rank = len(kernel)
        # With n the sample, g the group, o and c an output and a channel in it, p a place and k an offset from there:
        # y[n, g, o, p] is the sum, over c and k, of x[n, g, c, p * stride + k * dilation] * w[g, o, c, k].
        p, k = ascii_uppercase[:rank], ascii_uppercase[-rank:]
        x = self._pad_spatial(_pairs(padding, rank))._windows(kernel, per_axis(stride, rank), per_axis(dilation, rank))
        x = x._reshaped(self.shape[0], groups, channels, *x.shape[2:])
        w = weight._reshaped(groups, outputs // groups, channels, *kernel)
        y = x._sum_of_products(f"ngc{p}{k}", w, f"goc{k}", f"ngoc{p}{k}", f"c{k}", dtype)
        y = y._reshaped(self.shape[0], outputs, *y.shape[3:])
        return y if bias is None else y + bias.reshape(outputs, *[1] * rank)

    def conv_transpose2d(
        self: Self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
    ) -> Self:
        """The transpose of `conv2d`, with weights of (channels, outputs / groups, *kernel)."""
        rank = weight.ndim - 2
        if (
            rank < 1
            or self.ndim != weight.ndim
            or self.shape[1] != weight.shape[0]
            or weight._static_size(0, "conv") % groups
        ):
            raise ValueError(f"cannot convolve shape {self.shape} with transposed weights of {weight.shape}")
        strides, starts, sizes = per_axis(stride, rank), [], []
        for axis, (s, d, (before, after), extra) in enumerate(
            zip(strides, per_axis(dilation, rank), _pairs(padding, rank), per_axis(output_padding, rank)), 2
        ):
            reach = d * (weight._static_size(axis, "conv") - 1)
            starts.append(reach - before)
            sizes.append((self._static_size(axis, "conv") - 1) * s + 1 + 2 * reach - before - after + extra)
        spread = self._apply(Op.PAD, StridedSlice((0, 0, *starts), (1, 1, *strides), (*self.shape[:2], *sizes)))
        filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
        return spread.conv2d(filters, bias, groups, dilation=dilation)

    def _pooling(
        self: Self, kernel_size: Sizes, stride: Sizes | None, dilation: Sizes, padding: Sizes, ceil_mode: bool
    ) -> tuple[Window, Pairs, Pairs]:
        """The arguments of `_windows`, the padding, and what `ceil_mode` adds to it."""
        rank = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if not 0 < rank <= self.ndim:
            raise ValueError(f"cannot pool shape {self.shape} with a kernel of {kernel_size}")
        kernel = per_axis(kernel_size, rank)
        strides, dilations, pairs = per_axis(stride or kernel, rank), per_axis(dilation, rank), _pairs(padding, rank)
        extras = []
        for axis, (k, s, d, (before, after)) in enumerate(zip(kernel, strides, dilations, pairs), self.ndim - rank):
            size = self._static_size(axis, "pooling")
            room = size + before + after - d * (k - 1) - 1
            # The last window may hang over the end, but has to start within the input or the padding before it.
            extras.append((0, -room % s if ceil_mode and room + -room % s < size + before else 0))
        return (kernel, strides, dilations), pairs, extras

    def max_pool2d(
        self: Self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The greatest element of each window over the last axes: two, or as many as `kernel_size` has sizes.

        `stride` defaults to the kernel's size. With `return_indices`, it also gives each maximum's position in those
        axes, flattened.
        """
        window, pairs, extras = self._pooling(kernel_size, stride, dilation, padding, ceil_mode)
        pairs = [(before, after + extra) for (before, after), (_, extra) in zip(pairs, extras)]
        if self._node.lineage is Lineage.LIVE:
            values, indices = self._pooled_with_indices(window, pairs)
            return (values, indices) if return_indices else values
        values = self._pad_spatial(pairs, self.dtype.min)._windows(*window).max(range(-len(pairs), 0))
        if self.dtype.is_float:
            values = values._standing_for(lambda x: x._pooled_with_indices(window, pairs)[0], self)
        return (values, self._pooled_with_indices(window, pairs)[1]) if return_indices else values

    def _pooled_with_indices(self: Self, window: Window, pairs: Pairs) -> tuple[Self, Self]:
        """As in PyTorch, one element has the index and the whole gradient: the first of equals, or the last NaN."""
        axes, space = range(-len(pairs), 0), self.shape[-len(pairs) :]
        windows = self.contiguous()._pad_spatial(pairs, self.dtype.min)._windows(*window)
        nowhere = int(product(space))
        places = self._iota(nowhere, self.device).reshape(space)._pad_spatial(pairs, nowhere)._windows(*window)
        ranks = windows.isnan().where(~places, windows.eq(windows.max(axes, keepdim=True)).where(places, nowhere))
        best = ranks.min(axes, keepdim=True)
        return ranks.eq(best).where(windows, 0).sum(axes), best.maximum(~best).squeeze(axes)

    def max_unpool2d(
        self: Self,
        indices: Self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Self:
        """Zeros, with each of a pool's maxima back at its index. `output_size` is that of the pool's input."""
        window, pairs, _ = self._pooling(kernel_size, stride, dilation, padding, ceil_mode=False)
        if indices.shape != self.shape:
            raise ValueError(f"indices of shape {indices.shape} do not fit values of shape {self.shape}")
        lead, strides = self.ndim - len(pairs), window[1]
        spans = zip(self.shape[lead:], *window, pairs)
        least = [(int(size) - 1) * s + d * (k - 1) + 1 - sum(pair) for size, k, s, d, pair in spans]
        space = least if output_size is None else list(output_size[-len(pairs) :])
        # With any other size, the indices would mean other places.
        if len(space) < len(least) or any(abs(size - low) >= s for size, low, s in zip(space, least, strides)):
            raise ValueError(f"a size of {output_size} does not pool to shape {self.shape}: it has to be near {least}")
        zeros = self._as_tensor(0, self.dtype).expand(*self.shape[:lead], math.prod(space))
        return zeros.scatter(-1, indices.flatten(lead), self.flatten(lead)).unflatten(-1, space)

    def avg_pool2d(
        self: Self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Self:
        """The average of each window over the last axes: two, or as many as `kernel_size` has sizes."""
        window, pairs, extras = self._pooling(kernel_size, stride, dilation, padding, ceil_mode)

        def total(x: Self, fill: int) -> Self:
            return x._pad_spatial(pairs, fill)._pad_spatial(extras)._windows(*window).sum(range(-len(pairs), 0))

        def average(x: Self) -> Self:
            if count_include_pad and not ceil_mode:
                return total(x, 0) / math.prod(window[0])
            ones = x.ones(x.shape[-len(pairs) :], dtype=x.dtype, device=x.device)
            return total(x, 0) / total(ones, int(count_include_pad))

        return self._upcasting(average)

    def interpolate(self: Self, size: Sequence[int], mode: str = "linear", align_corners: bool = False) -> Self:
        """Resizes the last axes. `mode` is "linear" (or "bilinear", "trilinear"), "nearest" or "nearest-exact"."""
        is_linear = mode in ("linear", "bilinear", "trilinear")
        if not is_linear and (mode not in ("nearest", "nearest-exact") or align_corners):
            raise ValueError(f"cannot interpolate with mode {mode!r} and align_corners={align_corners}")
        if not 0 < len(size) <= self.ndim or min(size) < 1:
            raise ValueError(f"cannot resize shape {self.shape} to {size}")

        def resize(x: Self) -> Self:
            for axis, new in enumerate(size, self.ndim - len(size)):
                old, at = self._static_size(axis, "interpolate"), self._iota(new, self.device).cast(dtypes.int64)
                if not is_linear:  # in float32, whose rounding decides which element PyTorch takes
                    centres = at.float() + (0 if mode == "nearest" else 0.5)
                    x = x._take(axis, (centres * (old / new)).int().minimum(old - 1))
                    continue
                # The position in the input, as an exact fraction.
                above, below = (
                    (at * (old - 1), max(new - 1, 1)) if align_corners else (((2 * at + 1) * old - new).relu(), 2 * new)
                )
                weight = ((above % below).cast(x.dtype) / below).reshape(new, *[1] * (x.ndim - 1 - axis))
                x = (
                    x._take(axis, above // below) * (1 - weight)
                    + x._take(axis, (above // below + 1).minimum(old - 1)) * weight
                )
            return x

        return self._upcasting(resize) if is_linear else resize(self)


def _can_convolve(data: Shape, weights: Shape, groups: int) -> bool:
    """Whether both have the same spatial axes, and each group gets an equal share of the channels and the outputs."""
    return 2 < len(data) == len(weights) and groups > 0 and data[1] == weights[1] * groups and weights[0] % groups == 0


def _pairs(padding: Sizes, rank: int) -> Pairs:
    if isinstance(padding, Sequence) and len(padding) == 2 * rank:
        return list(zip(padding[::2], padding[1::2]))[::-1]
    return [(amount, amount) for amount in per_axis(padding, rank)]
