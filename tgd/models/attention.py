"""Causal attention with a cache, in Tensor code, or by kernels of its own for a CPU or a CUDA card."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tgd.client.lazy.tracing import require_natural
from tgd.client.tensor import Tensor
from tgd.compiler import UOp, Variable
from tgd.compiler.ir.uop import Size, as_index
from tgd.compiler.kernel.matmuls import FEW_ROWS
from tgd.compiler.sizes import tidy, upper
from tgd.models.kernels.prompt_attention import attend_many
from tgd.models.kernels.softmax import Sight
from tgd.models.kernels.token_attention import attend_one
from tgd.models.kernels.warp_attention import attend_by_warps
from tgd.models.kernels.writing import kernel_target
from tgd.runtime.devices import NATIVE_C, Target
from tgd.runtime.dtypes import DType

_FARTHEST = 1 << 30  # of the positions in a ring


@dataclass
class Cache:
    """One block's keys and values so far, each (batch, heads, capacity, head size).

    A ring has position `p` at `p % capacity`, so it needs room only for a window and for the tokens of one call.
    """

    keys: Tensor
    values: Tensor
    prompt_type: DType | None = None  # the 16-bit float that a long prompt's products are made in, if not float32
    is_ring: bool = False
    prompt_length: Size | None = None  # if the prompt comes in chunks. LongRoPE's angles depend on it


class Rotation(NamedTuple):
    """Turns the first features of each head in pairs, by an angle for their position. Pairs span half of those."""

    cos: Tensor  # (length, 1, 1, pairs)
    sin: Tensor  # (length, 1, 2, pairs), negated for the first half

    def __call__(self, x: Tensor) -> Tensor:
        if (turned := 2 * self.cos.shape[-1]) != x.shape[-1]:
            return self(x[..., :turned]).cat(x[..., turned:], dim=-1)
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
    cap: float | None = None,
) -> Tensor:
    """Over (batch, length, heads, head size). Query heads may share key heads. A score is `cap * tanh(score / cap)`."""
    sight = Sight(window, cap, _ring(cache, window, k.shape[1]) if cache and cache.is_ring else None)
    if cache and (target := kernel_target(q, k, v, cache.keys, cache.values)):
        position = _position(k, start, cache)
        if target.format == NATIVE_C:
            return _by_kernels(q, k, v, position, cache, sight, rotation, target)
        if k.shape[1] == 1:
            return _by_warps(q, k, v, position, cache, sight, rotation)
    return _by_operations(q, k, v, start, cache, sight, rotation)


def _ring(cache: Cache, window: int | None, length: Size) -> int:
    """Its capacity, if new tokens leave in it all that the first of them sees."""
    capacity = int(cache.keys.shape[2])
    if not window or window - 1 + upper(length) > capacity:
        raise ValueError(f"a ring of {capacity} positions cannot hold {upper(length)} tokens and a window of {window}")
    return capacity


def _position(k: Tensor, start: Size, cache: Cache) -> UOp:
    """Checked, since the kernels trust it, and as a variable, so that one of them serves all positions."""
    batch, length, heads, size = k.shape
    shape = cache.keys.shape
    if cache.values.shape != shape or (*shape[:2], *shape[3:]) != (batch, heads, size):
        raise ValueError(f"a cache of shape {shape} does not fit a batch of {batch}, with {heads} heads of size {size}")
    if cache.is_ring:
        require_natural(start, f"the position {start} is out of range")
    else:
        cache.keys.narrow(2, start, length)
    last = _FARTHEST if cache.is_ring else int(shape[2])
    return start if isinstance(start, UOp) else Variable("start", 0, last).bind(start)


def _by_kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    start: UOp,
    cache: Cache,
    sight: Sight,
    rotation: Rotation | None,
    target: Target,
) -> Tensor:
    batch, length, heads, size = k.shape
    if length != 1:
        q = _enter(q, k, v, start, cache, sight, rotation)
        mixed = attend_many(q.unflatten(2, (heads, -1)), cache.keys, cache.values, start, sight, target).flatten(2)
        return _standing_for_scores(mixed, q, cache, start, sight)

    def plainly(part: int, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, *tables: Tensor) -> Tensor:
        own = Cache(keys, values)
        mixed = _by_operations(q, k, v, start, own, sight, Rotation(*tables) if tables else None)
        return (mixed, own.keys, own.values)[part]

    new, old, tables = (q, k, v), (cache.keys, cache.values), rotation or ()
    mixed, *kv = attend_one([x.reshape(batch, heads, -1, size) for x in new], old, tables, start, sight, target)
    results = enumerate([mixed.reshape(batch, 1, -1), *kv])
    mixed, keys, values = (x._standing_for(partial(plainly, part), *new, *old, *tables) for part, x in results)
    cache.keys.replace(keys)
    cache.values.replace(values)
    return mixed


def _by_warps(
    q: Tensor, k: Tensor, v: Tensor, start: UOp, cache: Cache, sight: Sight, rotation: Rotation | None
) -> Tensor:
    batch, _, heads, size = k.shape
    q = _enter(q, k, v, start, cache, sight, rotation)
    mixed = attend_by_warps(q.reshape(batch, heads, -1, size), cache.keys, cache.values, start, sight).reshape(
        batch, 1, -1
    )
    return _standing_for_scores(mixed, q, cache, start, sight)


def _standing_for_scores(mixed: Tensor, q: Tensor, cache: Cache, start: UOp, sight: Sight) -> Tensor:
    def by_scores(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return _by_scores(q, Cache(keys, values), start, sight)

    return mixed._standing_for(by_scores, q, cache.keys, cache.values)


def _by_operations(
    q: Tensor, k: Tensor, v: Tensor, start: Size, cache: Cache | None, sight: Sight, rotation: Rotation | None
) -> Tensor:
    if cache:
        return _by_scores(_enter(q, k, v, start, cache, sight, rotation), cache, start, sight)
    q, k = (rotation(q), rotation(k)) if rotation else (q, k)
    return _by_scores(q, Cache(k.transpose(1, 2), v.transpose(1, 2)), 0, sight)


def _enter(
    q: Tensor, k: Tensor, v: Tensor, start: Size, cache: Cache, sight: Sight, rotation: Rotation | None
) -> Tensor:
    """Puts the keys and the values in the cache, and returns the queries, rotated as the keys are."""
    length = k.shape[1]
    for stored, new in ((cache.keys, rotation(k) if rotation else k), (cache.values, v)):
        new = new.transpose(1, 2)
        if sight.ring and length != 1:
            token = (Tensor.arange(sight.ring, device=q.device) + (sight.ring - start % sight.ring)) % sight.ring
            stored.assign((token < length).unsqueeze(1).where(new[:, :, token.minimum(length - 1)], stored))
        else:
            first = start % sight.ring if sight.ring else start
            stored[:, :, first : first + length] = new
    return rotation(q) if rotation else q


def _by_scores(q: Tensor, cache: Cache, start: Size, sight: Sight) -> Tensor:
    batch, length, heads, size = q.shape
    end = start + length
    if cache.prompt_type or sight.ring:  # a row of scores then has the cache's length in memory, a round number
        end = tidy(as_index(end).minimum(upper(cache.keys.shape[2])))
    half = cache.prompt_type if upper(length) > FEW_ROWS and not q.requires_grad else None

    def narrowed(x: Tensor) -> Tensor:
        return x.cast(half or x.dtype)

    k, v = (narrowed(x if x.shape[2] == end else x[:, :, :end]) for x in (cache.keys, cache.values))
    q = q.transpose(1, 2).reshape(batch, k.shape[1], -1, length, size)
    scores = narrowed(q).dot(k.unsqueeze(2).transpose(-1, -2), half and q.dtype) / math.sqrt(int(size))
    if sight.cap:
        scores = (scores / sight.cap).tanh() * sight.cap
    if length != 1 or sight.window:
        age = Tensor.arange(start, start + length, device=q.device).unsqueeze(1) - Tensor.arange(end, device=q.device)
        if sight.ring:  # a later token of this call then seems older than the window
            age = (age + sight.ring) % sight.ring
        scores = ((age >= 0) & (age < sight.window) if sight.window else age >= 0).where(scores, -math.inf)
    mixed = narrowed(scores.softmax(-1)).dot(v.unsqueeze(2), half and q.dtype)
    return mixed.reshape(batch, heads, length, size).transpose(1, 2).flatten(2)
