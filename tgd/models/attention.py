"""Causal attention with a cache, in Tensor code, or by kernels of its own for a CPU or a CUDA card."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tgd.client.tensor import Tensor
from tgd.compiler import UOp, Variable
from tgd.compiler.ir.uop import Size, as_index
from tgd.compiler.kernel.matmuls import FEW_ROWS
from tgd.compiler.shard.pieces import even_sizes
from tgd.compiler.sizes import tidy, upper
from tgd.models.kernels.paging import PAGE, Pages, enter
from tgd.models.kernels.parts import joined, parts_of
from tgd.models.kernels.prompt_attention import attend_many
from tgd.models.kernels.softmax import Sight
from tgd.models.kernels.token_attention import attend_one
from tgd.models.kernels.warp_attention import attend_by_warps
from tgd.models.kernels.writing import kernel_target, suits_kernels
from tgd.runtime.devices import NATIVE_C, Target
from tgd.runtime.dtypes import DType


@dataclass
class Cache:
    """One block's keys and values so far, each (batch, heads, capacity, head size).

    With `pages`, the first axis counts pages that sequences share out among them, and a call's `start` is that of the
    sequence which is furthest on.
    """

    keys: Tensor
    values: Tensor
    prompt_type: DType | None = None  # the 16-bit float that a long prompt's products are made in, if not float32
    pages: Pages | None = None
    prompt_length: Size | None = None  # LongRoPE's angles depend on it, and a call may have only a part of the prompt

    def starts(self, start: Size) -> Size | Tensor:
        """The position of the call's first token: a tensor, if its sequences may differ in that."""
        return self.pages.starts(start) if self.pages and self.pages.lags.shape[0] != 1 else start


class Rotation(NamedTuple):
    """Turns the first features of each head in pairs, by an angle for their position. Pairs span half of those."""

    cos: Tensor  # (1 or batch, length, 1, 1, pairs)
    sin: Tensor  # (1 or batch, length, 1, 2, pairs), negated for the first half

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
    sight = Sight(window, cap)
    if cache and cache.pages and isinstance(k.device, tuple) and suits_kernels(q, k, v, cache.keys, cache.values):
        heads = even_sizes(int(k.shape[2]), len(k.device))
        if all(heads):
            return _by_device(q, k, v, start, cache, sight, rotation, heads)
    if cache and (target := kernel_target(q, k, v, cache.keys, cache.values)):
        position = _position(k, start, cache)
        if target.format == NATIVE_C and k.shape[1] == 1:
            return _by_runs(q, k, v, position, cache, sight, rotation, target)
        if target.format == NATIVE_C or k.shape[1] == 1:
            return _by_kernel(_enter(q, k, v, position, cache, rotation), position, cache, sight, target)
    return _by_operations(q, k, v, start, cache, sight, rotation)


def _by_device(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    start: Size,
    cache: Cache,
    sight: Sight,
    rotation: Rotation | None,
    heads: Sequence[int],
) -> Tensor:
    """Under a tensor split. Each device has so many key heads, and attends with them as if it were alone."""
    assert cache.pages
    group, mixed, caches = int(q.shape[2]) // sum(heads), [], []
    new = zip(parts_of(q, 2, [group * count for count in heads]), parts_of(k, 2, heads), parts_of(v, 2, heads))
    for device, own, keys, values in zip(k.device, new, *(parts_of(x, 1, heads) for x in (cache.keys, cache.values))):
        caches.append(replace(cache, keys=keys, values=values, pages=Pages(*(x.to(device) for x in cache.pages))))
        turn = Rotation(*(x.to(device) for x in rotation)) if rotation else None
        mixed.append(attend(own[0], own[1], own[2], start, caches[-1], sight.window, turn, sight.cap))
    cache.keys.replace(joined([each.keys for each in caches], 1))
    cache.values.replace(joined([each.values for each in caches], 1))
    return joined(mixed, 2)


def _position(k: Tensor, start: Size, cache: Cache) -> UOp:
    """Checked, since the kernels trust it, and as a variable, so that one of them serves all positions."""
    batch, length, heads, size = k.shape
    shape = cache.keys.shape
    rows = cache.pages.table.shape[0] if cache.pages else shape[0]
    if cache.values.shape != shape or (rows, shape[1], *shape[3:]) != (batch, heads, size):
        raise ValueError(f"a cache of shape {shape} does not fit a batch of {batch}, with {heads} heads of size {size}")
    if not cache.pages:
        cache.keys.narrow(2, start, length)
    return start if isinstance(start, UOp) else Variable("start", 0, _capacity(cache)).bind(start)


def _capacity(cache: Cache) -> int:
    """The most positions of one sequence."""
    return int(cache.pages.table.shape[1]) * PAGE if cache.pages else upper(cache.keys.shape[2])


def _by_runs(
    q: Tensor, k: Tensor, v: Tensor, start: UOp, cache: Cache, sight: Sight, rotation: Rotation | None, target: Target
) -> Tensor:
    """One token of each sequence on a CPU, whose kernels also rotate it and add it to the cache."""

    def plainly(part: int, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, *tables: Tensor) -> Tensor:
        own = Cache(keys, values)
        mixed = _by_operations(q, k, v, start, own, sight, Rotation(*tables) if tables else None)
        return (mixed, own.keys, own.values)[part]

    batch, _, heads, size = k.shape
    new, old, tables = (q, k, v), (cache.keys, cache.values), rotation or ()
    grouped = [x.reshape(batch, heads, -1, size) for x in new]
    mixed, keys, values = attend_one(grouped, old, tables, cache.pages or (), start, sight, target)
    mixed = mixed.reshape(batch, 1, -1)
    if not cache.pages:
        results = enumerate([mixed, keys, values])
        mixed, keys, values = (x._standing_for(partial(plainly, part), *new, *old, *tables) for part, x in results)
    cache.keys.replace(keys)
    cache.values.replace(values)
    return mixed


def _by_kernel(q: Tensor, start: UOp, cache: Cache, sight: Sight, target: Target) -> Tensor:
    """Many tokens on a CPU, or one on a CUDA card. Their keys are in the cache."""

    def by_scores(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return _by_scores(q, Cache(keys, values), start, sight)

    stored, pages, grouped = (cache.keys, cache.values), cache.pages or (), q.unflatten(2, (cache.keys.shape[1], -1))
    if target.format == NATIVE_C:
        mixed = attend_many(grouped, stored, pages, start, sight, target).flatten(2)
    else:
        mixed = attend_by_warps(grouped.squeeze(1), stored, pages, start, sight).reshape(q.shape[0], 1, -1)
    return mixed if pages else mixed._standing_for(by_scores, q, *stored)


def _by_operations(
    q: Tensor, k: Tensor, v: Tensor, start: Size, cache: Cache | None, sight: Sight, rotation: Rotation | None
) -> Tensor:
    if cache:
        return _by_scores(_enter(q, k, v, start, cache, rotation), cache, start, sight)
    q, k = (rotation(q), rotation(k)) if rotation else (q, k)
    return _by_scores(q, Cache(k.transpose(1, 2), v.transpose(1, 2)), 0, sight)


def _enter(q: Tensor, k: Tensor, v: Tensor, start: Size, cache: Cache, rotation: Rotation | None) -> Tensor:
    """Puts the keys and the values in the cache, and returns the queries, rotated as the keys are."""
    stored, new = (cache.keys, cache.values), (rotation(k) if rotation else k, v)
    if cache.pages:
        for old, entered in zip(stored, enter(stored, new, _position(k, start, cache), cache.pages)):
            old.replace(entered)
    else:
        for old, part in zip(stored, new):
            old[:, :, start : start + k.shape[1]] = part.transpose(1, 2)
    return rotation(q) if rotation else q


def _by_scores(q: Tensor, cache: Cache, start: Size, sight: Sight) -> Tensor:
    batch, length, heads, size = q.shape
    half = cache.prompt_type if upper(length) > FEW_ROWS and not q.requires_grad else None

    def narrowed(x: Tensor) -> Tensor:
        return x.cast(half or x.dtype)

    k, v, age = _paged(cache, cache.pages, start, length, sight) if cache.pages else _filled(cache, start, length)
    q = q.transpose(1, 2).reshape(batch, k.shape[1], -1, length, size)
    scores = narrowed(q).dot(narrowed(k).unsqueeze(2).transpose(-1, -2), half and q.dtype) / math.sqrt(int(size))
    if sight.cap:
        scores = (scores / sight.cap).tanh() * sight.cap
    if length != 1 or sight.window or cache.pages:
        scores = ((age >= 0) & (age < sight.window) if sight.window else age >= 0).where(scores, -math.inf)
    mixed = narrowed(scores.softmax(-1)).dot(narrowed(v).unsqueeze(2), half and q.dtype)
    return mixed.reshape(batch, heads, length, size).transpose(1, 2).flatten(2)


def _filled(cache: Cache, start: Size, length: Size) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and the values so far, and how many positions each is before each query."""
    end, device = start + length, cache.keys.device
    if cache.prompt_type:  # a row of scores then has the cache's length in memory, a round number
        end = tidy(as_index(end).minimum(_capacity(cache)))
    k, v = (x if x.shape[2] == end else x[:, :, :end] for x in (cache.keys, cache.values))
    return k, v, Tensor.arange(start, start + length, device=device).unsqueeze(1) - Tensor.arange(end, device=device)


def _paged(cache: Cache, pages: Pages, start: Size, length: Size, sight: Sight) -> tuple[Tensor, Tensor, Tensor]:
    """As `_filled`, from the first position that is seen. A shorter sequence repeats its last, and never reads on."""
    device, starts = cache.keys.device, pages.starts(start).unsqueeze(1)
    most = min(_capacity(cache), -(-(sight.window - 1 + upper(length)) // PAGE) * PAGE) if sight.window else None
    positions = Tensor.arange(tidy(as_index(start + length).minimum(most or _capacity(cache))), device=device)
    if sight.window:
        positions = positions + (starts - (sight.window - 1)).maximum(0)
    read = positions.minimum(starts + Tensor.arange(length - 1, length, device=device))
    numbers, offsets = pages.table.gather(1, read // PAGE).contiguous(), (read % PAGE).contiguous()
    k, v = (x[numbers, :, offsets].transpose(1, 2) for x in (cache.keys, cache.values))
    age = (starts + Tensor.arange(length, device=device)).unsqueeze(-1) - positions.unsqueeze(-2)
    return k, v, age.unsqueeze(1).unsqueeze(1)
