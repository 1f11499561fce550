"""Causal attention with a cache, in Tensor code, or on a CPU by kernels of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tgd.client.tensor import Tensor
from tgd.compiler import UOp, Variable
from tgd.compiler.ir.ops import Size
from tgd.models.kernels.prompt_attention import attend_many
from tgd.models.kernels.token_attention import attend_one
from tgd.models.kernels.writing import cpu_target, standing_for
from tgd.runtime.devices import Target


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
    if cache and (target := cpu_target(q, k, v, cache.keys, cache.values)):
        return _by_kernels(q, k, v, _position(k, start, cache), cache, window, rotation, target)
    return _by_operations(q, k, v, start, cache, window, rotation)


def _position(k: Tensor, start: Size, cache: Cache) -> UOp:
    """Checked, since the kernels trust it, and as a variable, so that one of them serves all positions."""
    batch, length, heads, size = k.shape
    shape = cache.keys.shape
    if cache.values.shape != shape or (*shape[:2], *shape[3:]) != (batch, heads, size):
        raise ValueError(f"a cache of shape {shape} does not fit a batch of {batch}, with {heads} heads of size {size}")
    cache.keys.narrow(2, start, length)
    return start if isinstance(start, UOp) else Variable("start", 0, int(shape[2])).bind(start)


def _by_kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    start: UOp,
    cache: Cache,
    window: int | None,
    rotation: Rotation | None,
    target: Target,
) -> Tensor:
    batch, length, heads, size = k.shape
    if length != 1:
        q = _enter(q, k, v, start, cache, rotation)
        mixed = attend_many(q.unflatten(2, (heads, -1)), cache.keys, cache.values, start, window, target).flatten(2)
        return standing_for(mixed, lambda q, *kv: _by_scores(q, Cache(*kv), start, window), q, cache.keys, cache.values)

    def plainly(part: int, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, *tables: Tensor) -> Tensor:
        own = Cache(keys, values)
        mixed = _by_operations(q, k, v, start, own, window, Rotation(*tables) if tables else None)
        return (mixed, own.keys, own.values)[part]

    new, old, tables = (q, k, v), (cache.keys, cache.values), rotation or ()
    mixed, *kv = attend_one([x.reshape(batch, heads, -1, size) for x in new], old, tables, start, window, target)
    results = enumerate([mixed.reshape(batch, 1, -1), *kv])
    mixed, keys, values = (standing_for(x, partial(plainly, part), *new, *old, *tables) for part, x in results)
    cache.keys.replace(keys)
    cache.values.replace(values)
    return mixed


def _by_operations(
    q: Tensor, k: Tensor, v: Tensor, start: Size, cache: Cache | None, window: int | None, rotation: Rotation | None
) -> Tensor:
    if cache:
        return _by_scores(_enter(q, k, v, start, cache, rotation), cache, start, window)
    q, k = (rotation(q), rotation(k)) if rotation else (q, k)
    return _by_scores(q, Cache(k.transpose(1, 2), v.transpose(1, 2)), 0, window)


def _enter(q: Tensor, k: Tensor, v: Tensor, start: Size, cache: Cache, rotation: Rotation | None) -> Tensor:
    """Puts the keys and the values in the cache, and returns the queries, rotated as the keys are."""
    end = start + k.shape[1]
    cache.keys[:, :, start:end] = (rotation(k) if rotation else k).transpose(1, 2)
    cache.values[:, :, start:end] = v.transpose(1, 2)
    return rotation(q) if rotation else q


def _by_scores(q: Tensor, cache: Cache, start: Size, window: int | None) -> Tensor:
    batch, length, heads, size = q.shape
    end = start + length
    k, v = (x if x.shape[2] == end else x[:, :, :end] for x in (cache.keys, cache.values))
    q = q.transpose(1, 2).reshape(batch, k.shape[1], -1, length, size)
    scores = q @ k.unsqueeze(2).transpose(-1, -2) / math.sqrt(int(size))
    if length != 1 or window:
        age = Tensor.arange(start, end, device=q.device).unsqueeze(1) - Tensor.arange(end, device=q.device)
        scores = ((age >= 0) & (age < window) if window else age >= 0).where(scores, -math.inf)
    mixed = scores.softmax(-1) @ v.unsqueeze(2)
    return mixed.reshape(batch, heads, length, size).transpose(1, 2).flatten(2)
