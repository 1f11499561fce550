"""Operators that combine, scan or order elements along axes, and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tgd.client.tensor import Tensor
from tgd.torch.lazy.templates import Context
from tgd.torch.operators.table import lowers

Axes = Sequence[int] | None  # an empty list means all of them


def _exact(context: Context, x: Tensor) -> Tensor:
    return x.cast(context.exact)


@lowers("sum.default sum.dim_IntList")
def _sum(context: Context, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return x.cast(context.dtype).sum(axes or None)


@lowers("mean.default mean.dim")
def _mean(context: Context, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return _exact(context, x).mean(axes or None)


@lowers("var.correction var_mean.correction")
def _variance(context: Context, x: Tensor, axes: Axes, *, correction: Any, keepdim: bool) -> Any:
    x, axes = _exact(context, x), axes or None
    freedom = context.tensor(x._count(axes), x.dtype) - (1 if correction is None else correction)
    mean = x.mean(axes, keepdim=True)
    return ((x - mean).square().sum(axes) / freedom.relu(), mean)[: len(context.results)]


lowers("prod.default prod.dim_int")(lambda context, x, axis=None, keepdim=False: x.cast(context.dtype).prod(axis))
lowers("amax max.default")(lambda _, x, axes=None, keepdim=False: x.max(axes or None))
lowers("amin min.default")(lambda _, x, axes=None, keepdim=False: x.min(axes or None))
lowers("argmax")(lambda _, x, axis, keepdim: x.argmax(axis))
lowers("argmin")(lambda _, x, axis, keepdim: x.argmin(axis))
lowers("max.dim")(lambda _, x, axis, keepdim: (x.max(axis), x.argmax(axis)))
lowers("min.dim")(lambda _, x, axis, keepdim: (x.min(axis), x.argmin(axis)))
lowers("any")(lambda _, x, axes=None, keepdim=False: x.any(axes))
lowers("all")(lambda _, x, axes=None, keepdim=False: x.all(axes))
lowers("cumsum")(lambda context, x, axis: x.cumsum(axis, context.dtype))
lowers("cumprod")(lambda context, x, axis: x.cumprod(axis, context.dtype))
lowers("logcumsumexp")(lambda _, x, axis: x.logcumsumexp(axis) if x.ndim else x)
lowers("cummax")(lambda _, x, axis: x.cummax(axis))
lowers("cummin")(lambda _, x, axis: x.cummin(axis))
lowers("sort")(lambda _, x, dim, descending, stable=False: x.sort(dim, descending))
lowers("_softmax")(lambda context, x, axis, widens: _exact(context, x).softmax(axis))
lowers("_log_softmax")(lambda context, x, axis, widens: _exact(context, x).log_softmax(axis))


@lowers("_safe_softmax")
def _softmax_or_zeros(context: Context, x: Tensor, axis: int, dtype: Any) -> Tensor:
    """A row of attention in which everything is masked gives zeros."""
    x = _exact(context, x.cast(context.dtype))
    powers = (x - x.max(axis, keepdim=True).maximum(-3e38 if x.dtype.itemsize == 4 else -1e308)).exp()
    total = powers.sum(axis, keepdim=True)
    return powers * total.eq(0).where(0, 1 / total)


@lowers("native_group_norm")
def _group_norm(context: Context, x: Tensor, weight: Any, bias: Any, *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
    count, channels, places, groups, epsilon = settings
    x = _exact(context, x)._reshaped(count, groups, channels // groups, places)
    mean = x.mean((2, 3), keepdim=True)
    scale = ((x - mean).square().mean((2, 3), keepdim=True) + epsilon).rsqrt()
    result = (x - mean) * scale
    result = result if weight is None else result * weight.reshape(groups, -1, 1)
    return result if bias is None else result + bias.reshape(groups, -1, 1), mean, scale


@lowers("topk")
def _top(context: Context, x: Tensor, count: int, axis: int, largest: bool, is_sorted: bool) -> tuple[Any, Any]:
    if not x.ndim:
        return x, 0
    if count == 1:
        return (x.max(axis), x.argmax(axis)) if largest else _ranked(x, axis, lambda _: 0)
    return x.topk(count, axis, largest)


def _ranked(x: Tensor, axis: int, rank: Callable[[Tensor], Any]) -> tuple[Tensor, Tensor]:
    """The element at some rank of each row, and its position. `rank` is given the sorted rows, in the last axis."""
    values, order = (x.movedim(axis, -1) if x.ndim else x.reshape(1)).sort()
    at = order._as_tensor(rank(values), order.dtype).expand(*values.shape[:-1], 1)
    return values.gather(-1, at), order.gather(-1, at)


def _numbers(rows: Tensor) -> Tensor:
    return (~rows.isnan()).sum(-1, keepdim=True)


def _median(rows: Tensor) -> Tensor:
    return (_numbers(rows) < rows.shape[-1]).where(_numbers(rows), (rows.shape[-1] - 1) // 2)


def _median_of_numbers(rows: Tensor) -> Tensor:
    return (_numbers(rows) - 1).relu() // 2


def _most_frequent(rows: Tensor) -> Tensor:
    """The end of the first longest run."""
    places = rows._positions(-1)
    run_starts = (rows.ne(rows.roll(1, -1)) | places.eq(0)).where(places, 0).cummax(-1)[0]
    return (places - run_starts).argmax(-1, keepdim=True)


lowers("kthvalue")(lambda _, x, rank, axis, keepdim: _ranked(x, axis, lambda _: rank - 1))
lowers("median.dim")(lambda _, x, axis, keepdim: _ranked(x, axis, _median))
lowers("nanmedian.dim")(lambda _, x, axis, keepdim: _ranked(x, axis, _median_of_numbers))
lowers("mode")(lambda _, x, axis, keepdim: _ranked(x, axis, _most_frequent))
lowers("median.default")(lambda _, x: _ranked(x.flatten(), 0, _median)[0] if x.numel() else math.nan)
lowers("nanmedian.default")(lambda _, x: _ranked(x.flatten(), 0, _median_of_numbers)[0] if x.numel() else math.nan)


def _product(context: Context, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is not b.dtype:
        raise RuntimeError(f"expected both matrices to have the same dtype, but got {a.dtype} and {b.dtype}")
    return a.dot(b, context.exact)


lowers("mm.default bmm.default mv dot")(_product)


@lowers("addmm.default baddbmm.default addmv addbmm")
def _product_added(context: Context, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    product, exact = _product(context, a, b), context.exact
    product = product.sum(0) if product.ndim > len(context.shape) else product
    product = product * context.tensor(alpha, exact)
    return product + bias.cast(exact) * context.tensor(beta, exact) if beta else product
