"""Resizing images with `antialias=True`. Each axis is a product with a matrix of weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tgd.torch.lazy.types import Unsupported
from tgd.torch.operators.table import composes

Filter = Callable[[Tensor], Tensor]  # a weight, for a distance in pixels


def _triangle(gap: Tensor) -> Tensor:
    return (1 - gap).clamp(min=0)


def _cubic(gap: Tensor) -> Tensor:
    near, far = (1.5 * gap - 2.5) * gap * gap + 1, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2
    return torch.where(gap < 1, near, torch.where(gap < 2, far, 0))


def _matrices(
    weigh: Filter, x: Tensor, old: Sequence[int], new: Sequence[int], aligns_corners: bool, *factors: float | None
) -> list[Tensor]:
    """For the height and the width, the share of each old pixel in each new one."""
    if not x.is_floating_point():
        raise Unsupported("it for integers")
    arange, found = partial(torch.arange, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device), []
    for before, after, factor in zip(old, new, (*factors, None, None)):
        if before == after:
            step = 1.0
        elif aligns_corners:
            step = (before - 1) / (after - 1) if after > 1 else 0
        else:
            step = 1 / factor if factor else before / after
        weights = weigh((arange(before) + 0.5 - (arange(after)[:, None] + 0.5) * step).abs() / max(step, 1))
        found.append(weights / weights.sum(1, keepdim=True))
    return found


def _resized(weigh: Filter, x: Tensor, size: Sequence[int], *settings: Any) -> Tensor:
    rows, columns = _matrices(weigh, x, x.shape[2:], size, *settings)
    return (rows @ (x.to(rows.dtype) @ columns.T)).to(x.dtype)


def _backward(
    weigh: Filter, gradient: Tensor, size: Sequence[int], input_shape: Sequence[int], *settings: Any
) -> Tensor:
    rows, columns = _matrices(weigh, gradient, input_shape[2:], size, *settings)
    return (rows.T @ gradient.to(rows.dtype) @ columns).to(gradient.dtype)


for _name, _filter in (("bilinear", _triangle), ("bicubic", _cubic)):
    composes(f"_upsample_{_name}2d_aa.default")(partial(_resized, _filter))
    composes(f"_upsample_{_name}2d_aa_backward.default")(partial(_backward, _filter))
