"""Causal attention with a cache, in Tensor code, or on a CPU by kernels of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tgd.client.tensor import Tensor
from tgd.compiler import UOp, Variable
from tgd.compiler.ir.ops import Size
from tgd.models.kernels.prompt_attention import attend_many
from tgd.models.kernels.token_attention import attend_one
from tgd.models.kernels.writing import cpu_target


@dataclass
class Cache:
    """One block's keys and values so far, each (batch, heads, capacity, head size)."""

    keys: Tensor
    values: Tensor


class Rotation(NamedTuple):
    """Turns each pair of features, half a head apart, by an angle for its position."""

    cos: Tensor  # (length, 1, 1, half a head)
    sin: Tensor  # (length, 1, 2, half a head), negated for the first half

    def __call__(self, x: Tensor) -> Tensor:
        halves = x.unflatten(-1, (2, -1))
        return (halves * self.cos + halves.flip(-2) * self.sin).flatten(-2)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    start: Size,
    cache: Cache | None,
    window: int | None = None,
    rotation: Rotation | None = None,
) -> Tensor:
    """Over (batch, length, heads, head size). Query heads may share key heads."""
    batch, length, heads, size = k.shape
    target = cache and cpu_target(q, k, v, cache.keys, cache.values)
    if cache and target and length == 1:
        new = [x.reshape(batch, heads, -1, size) for x in (q, k, v)]
        position = _position(start, length, cache)
        mixed, keys, values = attend_one(new, (cache.keys, cache.values), rotation or (), position, window, target)
        cache.keys.replace(keys)
        cache.values.replace(values)
        return mixed.reshape(batch, 1, -1)
    q, k = (rotation(q), rotation(k)) if rotation else (q, k)
    k, v, end = k.transpose(1, 2), v.transpose(1, 2), start + length
    if cache:
        cache.keys[:, :, start:end] = k
        cache.values[:, :, start:end] = v
        if target:
            position = _position(start, length, cache)
            return attend_many(q.unflatten(2, (heads, -1)), cache.keys, cache.values, position, window, target).flatten(
                2
            )
        k, v = cache.keys[:, :, :end], cache.values[:, :, :end]
    return _by_scores(q.transpose(1, 2), k, v, start, window).transpose(1, 2).flatten(2)


def _position(start: Size, length: Size, cache: Cache) -> UOp:
    """Checked against the cache, and as a variable, so that one kernel serves all positions."""
    cache.keys.narrow(2, start, length)
    return start if isinstance(start, UOp) else Variable("start", 0, int(cache.keys.shape[2])).bind(start)


def _by_scores(q: Tensor, k: Tensor, v: Tensor, start: Size, window: int | None) -> Tensor:
    """Over (batch, heads, length, head size)."""
    batch, heads, length, size = q.shape
    end = start + length
    scores = q.reshape(batch, k.shape[1], -1, length, size) @ k.unsqueeze(2).transpose(-1, -2) / math.sqrt(int(size))
    if length != 1 or window:
        age = Tensor.arange(start, end, device=q.device).unsqueeze(1) - Tensor.arange(
            end - k.shape[2], end, device=q.device
        )
        scores = ((age >= 0) & (age < window) if window else age >= 0).where(scores, -math.inf)
    return (scores.softmax(-1) @ v.unsqueeze(2)).reshape(batch, heads, length, size)
