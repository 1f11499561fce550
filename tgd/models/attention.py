"""Causal attention with a cache, in Tensor code, or by kernels of its own for a CPU or a CUDA card."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tgd.client.tensor import Tensor
from tgd.compiler import UOp, Variable
from tgd.compiler.ir.uop import Size, as_index
from tgd.compiler.kernel.matmuls import FEW_ROWS
from tgd.compiler.sizes import tidy, upper
from tgd.models.kernels.prompt_attention import attend_many
from tgd.models.kernels.token_attention import attend_one
from tgd.models.kernels.warp_attention import attend_by_warps
from tgd.models.kernels.writing import kernel_target
from tgd.runtime.devices import NATIVE_C, Target
from tgd.runtime.dtypes import DType


@dataclass
class Cache:
    """One block's keys and values so far, each (batch, heads, capacity, head size)."""

    keys: Tensor
    values: Tensor
    prompt_type: DType | None = None  # the 16-bit float that a long prompt's products are made in, if not float32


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
    if cache and (target := kernel_target(q, k, v, cache.keys, cache.values)):
        position = _position(k, start, cache)
        if target.format == NATIVE_C:
            return _by_kernels(q, k, v, position, cache, window, rotation, target)
        if k.shape[1] == 1:
            return _by_warps(q, k, v, position, cache, window, rotation)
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
        return _standing_for_scores(mixed, q, cache, start, window)

    def plainly(part: int, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, *tables: Tensor) -> Tensor:
        own = Cache(keys, values)
        mixed = _by_operations(q, k, v, start, own, window, Rotation(*tables) if tables else None)
        return (mixed, own.keys, own.values)[part]

    new, old, tables = (q, k, v), (cache.keys, cache.values), rotation or ()
    mixed, *kv = attend_one([x.reshape(batch, heads, -1, size) for x in new], old, tables, start, window, target)
    results = enumerate([mixed.reshape(batch, 1, -1), *kv])
    mixed, keys, values = (x._standing_for(partial(plainly, part), *new, *old, *tables) for part, x in results)
    cache.keys.replace(keys)
    cache.values.replace(values)
    return mixed


def _by_warps(
    q: Tensor, k: Tensor, v: Tensor, start: UOp, cache: Cache, window: int | None, rotation: Rotation | None
) -> Tensor:
    batch, _, heads, size = k.shape
    q = _enter(q, k, v, start, cache, rotation)
    mixed = attend_by_warps(q.reshape(batch, heads, -1, size), cache.keys, cache.values, start, window).reshape(
        batch, 1, -1
    )
    return _standing_for_scores(mixed, q, cache, start, window)


def _standing_for_scores(mixed: Tensor, q: Tensor, cache: Cache, start: UOp, window: int | None) -> Tensor:
    def by_scores(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return _by_scores(q, Cache(keys, values), start, window)

    return mixed._standing_for(by_scores, q, cache.keys, cache.values)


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
    # With this bound, a row of scores has the cache's length in memory, which is a round number.
    end = tidy(as_index(start + length).minimum(upper(cache.keys.shape[2]))) if cache.prompt_type else start + length
    half = cache.prompt_type if upper(length) > FEW_ROWS and not q.requires_grad else None

    def narrowed(x: Tensor) -> Tensor:
        return x.cast(half or x.dtype)

    k, v = (narrowed(x if x.shape[2] == end else x[:, :, :end]) for x in (cache.keys, cache.values))
    q = q.transpose(1, 2).reshape(batch, k.shape[1], -1, length, size)
    scores = narrowed(q).dot(k.unsqueeze(2).transpose(-1, -2), half and q.dtype) / math.sqrt(int(size))
    if length != 1 or window:
        age = Tensor.arange(start, start + length, device=q.device).unsqueeze(1) - Tensor.arange(end, device=q.device)
        scores = ((age >= 0) & (age < window) if window else age >= 0).where(scores, -math.inf)
    mixed = narrowed(scores.softmax(-1)).dot(v.unsqueeze(2), half and q.dtype)
    return mixed.reshape(batch, heads, length, size).transpose(1, 2).flatten(2)
