"""Operators whose results' sizes depend on values. They wait for a count, and do the rest on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tgd.torch.lazy.types import Unsupported
from tgd.torch.operators.table import aten, composes

Indices = Sequence[Any]


@composes("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    return torch.nonzero_static(x, size=int((x != 0).sum()))


def _has_masks(indices: Indices) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _without_masks(x: Tensor, indices: Indices) -> list[Any]:
    found: list[Any] = []
    for index in indices:
        if not _has_masks([index]):
            found.append(index)
        elif index.shape != x.shape[len(found) : len(found) + index.ndim]:
            raise IndexError(f"a mask of shape {list(index.shape)} does not fit axis {len(found)} of {list(x.shape)}")
        else:
            found += index.nonzero().unbind(1)
    return found


@composes("index.Tensor")
def _index(x: Tensor, indices: Indices) -> Any:
    return aten.index(x, _without_masks(x, indices)) if _has_masks(indices) else NotImplemented


@composes("index_put _index_put_impl")
def _put(x: Tensor, indices: Indices, values: Tensor, adds: bool = False, is_unsafe: bool = False) -> Any:
    if not _has_masks(indices):
        return NotImplemented
    *skipped, mask = indices
    is_one_mask = all(index is None for index in skipped) and mask.shape == x.shape[len(skipped) :][: mask.ndim]
    if is_one_mask and values.numel() == 1 and not adds:  # which needs no count
        trailing = [1] * (x.ndim - len(skipped) - mask.ndim)
        return torch.where(mask.bool().reshape((*mask.shape, *trailing)), values.reshape(()).to(x.dtype), x)
    return aten.index_put(x, _without_masks(x, indices), values, adds)


@composes("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@composes("equal")
def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@composes("_assert_async")
def _assert(condition: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    if not condition:
        raise RuntimeError(message)


@composes("repeat_interleave.Tensor")
def _repeated_positions(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    if bool((counts < 0).any()) if output_size is None else False:
        raise RuntimeError("repeats can not be negative")
    places = torch.arange(int(counts.sum()) if output_size is None else output_size, device=counts.device)
    return torch.searchsorted(counts.cumsum(0), places, right=True).to(counts.dtype)


@composes("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if x.ndim != 1 or x.is_floating_point() or (x.numel() and int(x.min()) < 0):
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(int(x.max()) + 1 if x.numel() else 0, minlength)).index_add(0, x.long(), weights)


@composes("histc")
def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if low == high and x.numel():
        low, high = float(x.min()), float(x.max())
    if low == high:
        low, high = low - 1, high + 1
    if not (bins > 0 and 0 < high - low < float("inf")):
        raise RuntimeError(f"histc cannot make {bins} bins from {low} to {high}")
    x = x.reshape(-1)
    is_inside = (x >= low) & (x <= high)
    places = torch.where(is_inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).index_add(0, places, is_inside.to(x.dtype))


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal rows, the run that each row is in, and the length of each run."""
    is_first = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    is_first[1:] = (rows[1:] != rows[:-1]).unsqueeze(-1).flatten(1).any(1)
    starts = is_first.nonzero()[:, 0]
    return rows[starts], is_first.cumsum(0) - 1, starts.diff(append=starts.new_full((1,), len(rows)))


def _unique(x: Tensor, axis: int | None, sorts: bool, has_inverse: bool, has_counts: bool) -> tuple[Tensor, ...]:
    rows = x.reshape(-1) if axis is None else x.movedim(axis, 0)
    if len(rows) and not rows.numel():
        raise Unsupported("it for rows that are empty")
    order = torch.arange(len(rows), device=x.device)
    for column in reversed(rows.unsqueeze(-1).flatten(1).unbind(1)) if sorts else ():
        order = order[column[order].argsort(stable=True)]
    values, runs, counts = _runs(rows[order])
    inverse, nothing = torch.empty_like(runs).scatter(0, order, runs), runs.new_empty(0)
    if axis is not None:
        return values.movedim(0, axis), inverse, counts
    return values, inverse.view(x.shape) if has_inverse or has_counts else nothing, counts if has_counts else nothing


@composes("_unique")
def _unique_values(x: Tensor, is_sorted: bool = True, has_inverse: bool = False) -> Any:
    return _unique(x, None, True, has_inverse, False)[:2]


@composes("_unique2")
def _unique_counted(x: Tensor, is_sorted: bool = True, has_inverse: bool = False, has_counts: bool = False) -> Any:
    return _unique(x, None, True, has_inverse, has_counts)


composes("unique_dim")(lambda x, axis, *options: _unique(x, axis, True, True, True))
composes("unique_dim_consecutive")(lambda x, axis, *options: _unique(x, axis, False, True, True))


@composes("unique_consecutive")
def _unique_runs(x: Tensor, has_inverse: bool = False, has_counts: bool = False, axis: int | None = None) -> Any:
    return _unique(x, None if x.ndim == 1 else axis, False, has_inverse, has_counts)
