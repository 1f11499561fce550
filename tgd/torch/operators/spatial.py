"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Op
from tgd.torch.lazy.templates import Context
from tgd.torch.operators.gradients import gradients
from tgd.torch.operators.table import lowers

Ints = Sequence[int]


def _each(sizes: Ints, rank: int) -> list[int]:
    """One number may stand for all axes."""
    return list(sizes) * rank if len(sizes) == 1 else list(sizes)


@lowers("convolution")
def _convolution(
    context: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    if any(other.dtype is not x.dtype for other in (weight, bias) if other is not None):
        raise RuntimeError(f"Input type ({x.dtype}) and weight type ({weight.dtype}) should be the same")
    x, weight, rank = x.cast(context.exact), weight.cast(context.exact), weight.ndim - 2
    stride, dilation, padding = (_each(sizes, rank) for sizes in (stride, dilation, padding))
    if is_transposed:
        return x.conv_transpose2d(weight, bias, groups, stride, dilation, padding, _each(output_padding, rank))
    return x.conv2d(weight, bias, groups, stride, dilation, padding)


@lowers("convolution_backward")
def _convolution_backward(context: Context, gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> Any:
    exact = context.expecting([spec for spec in context.results if spec], context.device)
    gradient = gradient.cast(exact.exact)
    of_both = gradients(lambda x, weight: _convolution(exact, x, weight, None, *rest[:-1]), gradient, x, weight)
    return *of_both, gradient.sum([0, *range(2, gradient.ndim)])


def _average(
    rank: int,
    context: Context,
    x: Tensor,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    x, settings = x.cast(context.exact), (_each(kernel, rank), _each(stride, rank), 1, _each(padding, rank), ceil_mode)
    if not divisor:
        return x.avg_pool2d(*settings, counts_padding)
    window, pairs, extras = x._pooling(*settings)
    return x._pad_spatial(pairs)._pad_spatial(extras)._windows(*window).sum(range(-rank, 0)) / divisor


def _maximum(
    rank: int, context: Context, x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Any:
    kernel, stride, dilation, padding = (_each(sizes, rank) for sizes in (kernel, stride, dilation, padding))
    return x.max_pool2d(kernel, stride, dilation, padding, ceil_mode, return_indices=True)


def _maximum_backward(rank: int, context: Context, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """Each maximum's gradient goes to its position."""
    zeros = context.tensor(0, context.exact).expand(x.shape).flatten(-rank)
    return zeros._scatter(zeros.ndim - 1, rest[-1].flatten(-rank), gradient.cast(zeros.dtype).flatten(-rank), Op.ADD)


def _cells(x: Tensor, axis: int, count: int, fill: Any) -> tuple[Tensor, Any]:
    """The axis as `count` stretches that cover it, each filled up to one length in a new last axis, and their sizes."""
    size = x._static_size(axis, "adaptive pooling")
    if size % count == 0:
        return x.unflatten(axis, (count, size // count)).movedim(axis + 1, -1), size // count
    longest = max(-(-(cell + 1) * size // count) - cell * size // count for cell in range(count))
    cells = x._iota(count, x.device).unsqueeze(1)
    starts, ends = cells * size // count, ((cells + 1) * size + count - 1) // count
    places = starts + x._iota(longest, x.device)
    spread = count, *[1] * (x.ndim - 1 - axis)
    taken = x._take(axis, places.flatten()).unflatten(axis, (count, longest)).movedim(axis + 1, -1)
    return (places < ends).reshape(*spread, longest).where(taken, fill), (ends - starts).reshape(spread)


def _adaptive_average(context: Context, x: Tensor, counts: Ints) -> Tensor:
    x = x.cast(context.exact)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        cells, sizes = _cells(x, axis, count, 0)
        x = cells.sum(-1) / sizes
    return x


def _adaptive_maximum(context: Context, x: Tensor, counts: Ints) -> tuple[Tensor, Tensor]:
    space = x.shape[-len(counts) :]
    places = x._iota(math.prod(map(int, space)), x.device).reshape(space).expand(x.shape)
    # The last axis goes first, so that the first of equal elements wins.
    for axis, count in reversed(list(enumerate(counts, x.ndim - len(counts)))):
        cells, _ = _cells(x, axis, count, x.dtype.min)
        best = cells.argmax(-1, keepdim=True)
        x, places = cells.max(-1), _cells(places, axis, count, 0)[0].gather(-1, best).squeeze(-1)
    return x, places


def _average_backward(rank: int, context: Context, gradient: Tensor, x: Tensor, *settings: Any) -> Any:
    return gradients(lambda x: _average(rank, context, x, *settings), gradient, x)


def _adaptive_average_backward(rank: int, context: Context, gradient: Tensor, x: Tensor) -> Any:
    return gradients(lambda x: _adaptive_average(context, x, list(map(int, gradient.shape[-rank:]))), gradient, x)


for _rank in (2, 3):
    lowers(f"avg_pool{_rank}d")(partial(_average, _rank))
    lowers(f"avg_pool{_rank}d_backward")(partial(_average_backward, _rank))
    lowers(f"max_pool{_rank}d_with_indices")(partial(_maximum, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(partial(_maximum_backward, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d")(_adaptive_average)
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_average_backward, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(_adaptive_maximum)
    lowers(f"adaptive_max_pool{_rank}d_backward")(partial(_maximum_backward, _rank))
