"""Attention for one new token on a GPU, in two kernels that read the cache once, as far as it is filled.

The first gives each run of the cache to a work-group, which serves all the queries that share its keys. A warp reads
a key in one piece, and then a work-item takes each feature of the values. The second weighs the runs together.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import KernelInfo, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.groups import WARP, across_warp
from tgd.models.kernels.paging import Lookup
from tgd.models.kernels.softmax import Sight
from tgd.models.kernels.writing import Ranges, as_written, at
from tgd.runtime import dtypes

_RUN = WARP  # positions, so that each has a lane
_WARPS = 4


def attend_by_warps(q: Tensor, cache: Sequence[Tensor], pages: Sequence[Tensor], position: UOp, sight: Sight) -> Tensor:
    """For queries of (batch, key heads, queries for each, head size), whose own key is in the cache."""
    batch, heads, group, size = q.shape
    runs = _count_runs(position, sight).hi
    parts = [Tensor.empty(batch, heads, runs, *shape, device=q.device) for shape in ((group, size), (2, group))]
    past, join = (functools.partial(kernel, position=position, sight=sight) for kernel in (_attend_to_runs, _join))
    parts = Tensor.custom_kernel(*parts, *cache, q, *pages, fxn=past)[:2]
    return Tensor.empty(q.shape, device=q.device).custom_kernel(*parts, *pages, fxn=join)[0]


def _count_runs(position: UOp, sight: Sight) -> UOp:
    return (position.minimum(sight.window - 1) if sight.window else position) // _RUN + 1


@functools.lru_cache(16)
def _attend_to_runs(
    sums: UOp, weights: UOp, keys: UOp, values: UOp, q: UOp, *pages: UOp, position: UOp, sight: Sight
) -> UOp:
    """For each query, `weights` gets the run's greatest score, and the sum of the weights that are relative to it."""
    new, (group, size) = Ranges(), map(int, q.shape[2:])
    *head, run = new.grid(*q.shape[:2], _count_runs(position, sight))
    lane, warp = new.items(WARP, _WARPS)
    lookup = Lookup.of(head[0], position, pages, keys)
    position = lookup.start
    start = sight.first(position) + run * _RUN

    def cached(table: UOp, key: UOp, feature: UOp) -> UOp:
        """Past the last token it is that token again, since the cache may hold anything there."""
        return at(table, *lookup.place(head[1], (start + key).minimum(position)), feature.minimum(size - 1))

    width = math.gcd(size // WARP, 4) if size % WARP == 0 else 1
    turn, query = new.loop(_RUN // _WARPS), new.loop(group)
    part, each = new.unrolled(-(-size // (WARP * width))), new.unrolled(width)
    key, feature = turn * _WARPS + warp, (part * WARP + lane) * width + each
    terms = cached(keys, key, feature) * at(q, *head, query, feature.minimum(size - 1))
    score = across_warp((feature < size).where(terms, 0).reduce(part, each)) * size**-0.5
    seen = (start + key <= position).where(sight.capped(score), -math.inf)
    scores = at(UOp.placeholder((group, _RUN), dtypes.float32), query, key).set(seen, (turn, query), where=lane < 1)

    turn = new.loop(-(-group // _WARPS))
    is_own, query = turn * _WARPS + warp < group, (turn * _WARPS + warp).minimum(group - 1)
    peak = across_warp(score := at(scores, query, lane), Op.MAX)
    total = across_warp(share := (score - peak).exp())
    shares = UOp.placeholder((group, _RUN), dtypes.float32)
    noted = (at(weights, *head, run, row, query).store(x, is_own & (lane < 1)) for row, x in enumerate((peak, total)))
    shares = shares.after(at(shares, query, lane).store(share, is_own).group(*noted).end(turn))

    part, query, key = new.loop(-(-size // (WARP * _WARPS))), new.unrolled(group), new.loop(_RUN)
    feature = (part * _WARPS + warp) * WARP + lane
    mixed = (cached(values, key, feature) * at(shares, query, key)).reduce(key)
    stored = at(sums, *head, run, query, feature.minimum(size - 1)).store(mixed, feature < size)
    return as_written(stored.end(part, query).end(*head, run, lane, warp), "attend_to_runs")


@functools.lru_cache(16)
def _join(out: UOp, sums: UOp, weights: UOp, *pages: UOp, position: UOp, sight: Sight) -> UOp:
    new = Ranges()
    *head, query, feature = grid = new.grid(*out.shape)
    run = new.loop(_count_runs(Lookup.of(head[0], position, pages).start, sight))
    peaks = at(weights, *head, run, 0, query)
    share = (peaks - peaks.reduce(run, op=Op.MAX)).exp()
    total, mixed = (
        (share * x).reduce(run) for x in (at(weights, *head, run, 1, query), at(sums, *head, run, query, feature))
    )
    return at(out, *grid).store(mixed / total).end(*grid).sink(KernelInfo("join_runs"))
