"""Attention for one new token, in two kernels that read the cache once, as far as it is filled.

The first gives each run of a page's length to a work-item, which serves all the queries that share its keys. The second
weighs those results against each other and against the new token, and adds that token to the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.models.kernels.paging import PAGE, Lookup
from tgd.models.kernels.softmax import LOWEST, Sight, weight_of
from tgd.models.kernels.writing import Ranges, as_written, at, prefetching, private
from tgd.runtime.devices import Target

_LANES = 16


def attend_one(
    new: Sequence[Tensor],
    cache: Sequence[Tensor],
    tables: Sequence[Tensor],
    pages: Sequence[Tensor],
    position: UOp,
    sight: Sight,
    target: Target,
) -> list[Tensor]:
    """The result, shaped as the queries are, and the cache's keys and values with the new ones.

    `new` is the queries, as (batch, key heads, queries for each, head size), and the key and the value. `tables` is a
    Rotation for the first two, or nothing. `pages` is Pages, or nothing.
    """
    q = new[0]
    batch, heads, group, size = q.shape
    runs = _most_runs(position, sight).hi or 1
    parts = [Tensor.empty(batch, heads, runs, *shape, device=q.device) for shape in ((group, size), (2, group))]
    known = {"position": position, "sight": sight, "rotations": len(tables)}
    past = functools.partial(_attend_to_runs, **known, target=target)
    parts = Tensor.custom_kernel(*parts, *cache, q, *tables, *pages, fxn=past)[:2]
    join, out = functools.partial(_join, **known), Tensor.empty(q.shape, device=q.device)
    return out.custom_kernel(*cache, *parts, *new, *tables, *pages, fxn=join)[:3]


def _turned(new: Ranges, x: UOp, head: Sequence[UOp], tables: Sequence[UOp], factor: float) -> UOp:
    """A private copy of the (rows, size) of one key head, rotated and scaled."""
    rows, size = map(int, x.shape[2:])
    copy, turned = private(rows, size), 2 * int(tables[0].shape[-1]) if tables else size
    row, half = new.loop(rows), turned // 2 if tables else size
    side, (pair, pairs) = new.unrolled(turned // half), new.vectors(half)
    value = at(x, *head, row, side * half + pair)
    if tables:
        own = head[0] if tables[0].shape[0] != 1 else 0  # sequences at one position share their angles
        cos, sin = (table.reshape(table.shape[0], math.prod(table.shape[1:])) for table in tables)
        other = at(x, *head, row, (1 - side) * half + pair)
        value = value * at(cos, own, pair) + other * at(sin, own, side * half + pair)
    copy = at(copy, row, side * half + pair).set(value * factor, (row, side, *pairs))
    if turned == size:
        return copy
    row, (rest, rests) = new.loop(rows), new.vectors(size - turned)
    return at(copy, row, turned + rest).set(at(x, *head, row, turned + rest) * factor, (row, *rests))


def _count_runs(position: UOp, sight: Sight) -> UOp:
    """The pages that hold what a token sees of those before it."""
    return (position + PAGE - 1) // PAGE - sight.first(position) // PAGE


def _most_runs(position: UOp, sight: Sight) -> UOp:
    """Of any token up to that position."""
    pages = (position + PAGE - 1) // PAGE
    return pages.minimum(-(-(sight.window - 1) // PAGE) + 1) if sight.window else pages


@functools.lru_cache(16)
def _attend_to_runs(
    sums: UOp,
    weights: UOp,
    keys: UOp,
    values: UOp,
    q: UOp,
    *others: UOp,
    position: UOp,
    sight: Sight,
    rotations: int,
    target: Target,
) -> UOp:
    """For each query, `weights` gets the run's greatest score, and the sum of the weights that are relative to it."""
    new, (group, size) = Ranges(), map(int, q.shape[2:])
    *head, run = new.grid(*q.shape[:2], _most_runs(position, sight))
    tables, lookup = others[:rotations], Lookup.of(head[0], position, others[rotations:], keys)
    first = sight.first(lookup.start)
    page = first // PAGE + run
    count = (lookup.start - page * PAGE).maximum(0).minimum(PAGE)
    vectors = (count + _LANES - 1) // _LANES
    queries = _turned(new, q, head, tables, 1 / math.sqrt(size))

    # While keys are read their values are asked for, and then the next run's keys, so that memory is never idle.
    key, query, (feature, features) = new.loop(vectors * _LANES), new.unrolled(group), new.vectors(size)
    place = *lookup.in_page(head[1], page, key.minimum(count - 1)), feature
    terms = at(prefetching(keys, at(values, *place)), *place) * at(queries, query, feature)
    is_seen = (key < count) & (page * PAGE + key >= first) if sight.window else key < count
    score = is_seen.where(sight.capped(terms.reduce(*features)), LOWEST)
    scores = at(private(group, PAGE), query, key).set(score, (key, query))

    query, vector, lane = new.loop(group), new.loop(vectors), new.unrolled(_LANES)
    key = vector * _LANES + lane
    peak = at(scores, query, key).reduce(vector, lane, op=Op.MAX)
    shares = at(private(group, PAGE), query, key).set(weight_of(at(scores, query, key) - peak), (vector, lane))
    total = at(shares, query, key).reduce(vector, lane)
    noted = UOp.group(*(at(weights, *head, run, row, query).store(value) for row, value in enumerate((peak, total))))
    shares = shares.src[0].after(noted.end(query))

    # The queries' sums stay in registers, for as much of a head as fits.
    width = math.gcd(size, target.lanes << max(target.registers * 3 // 4 // group, 1).bit_length() - 1)
    part, query, key = new.loop(size // width), new.unrolled(group), new.loop(count)
    feature, features = new.vectors(width, target.lanes)
    feature += part * width
    later = at(keys, *lookup.in_page(head[1], (page + 1).minimum(lookup.start // PAGE), key), feature)
    value = at(prefetching(values, later), *lookup.in_page(head[1], page, key), feature)
    mixed = at(sums, *head, run, query, feature).store((value * at(shares, query, key)).reduce(key))
    return as_written(mixed.end(part, query, *features).end(*head, run), "attend_to_runs")


@functools.lru_cache(16)
def _join(
    out: UOp,
    keys: UOp,
    values: UOp,
    sums: UOp,
    weights: UOp,
    q: UOp,
    k: UOp,
    v: UOp,
    *others: UOp,
    position: UOp,
    sight: Sight,
    rotations: int,
) -> UOp:
    new, (group, size) = Ranges(), map(int, q.shape[2:])
    head, query = new.grid(*q.shape[:2]), new.loop(group)
    tables, lookup = others[:rotations], Lookup.of(head[0], position, others[rotations:], keys)
    run = new.loop(_count_runs(lookup.start, sight).maximum(0))
    queries, key = _turned(new, q, head, tables, 1 / math.sqrt(size)), _turned(new, k, head, tables, 1)
    feature, features = new.vectors(size)
    score = sight.capped((at(queries, query, feature) * at(key, 0, feature)).reduce(*features))
    peak = at(weights, *head, run, 0, query).reduce(run, op=Op.MAX).maximum(score)
    own, share = weight_of(score - peak), weight_of(at(weights, *head, run, 0, query) - peak)
    total = own + (share * at(weights, *head, run, 1, query)).reduce(run)
    mixed = own * at(v, *head, 0, feature) + (share * at(sums, *head, run, query, feature)).reduce(run)
    result = at(out, *head, query, feature).store(mixed * (1 / total)).end(query, *features)
    feature, features = new.vectors(size)
    place = *lookup.place(head[1], lookup.start), feature
    added = at(keys, *place).store(at(key, 0, feature)).group(at(values, *place).store(at(v, *head, 0, feature)))
    return as_written(result.group(added.end(*features)).end(*head), "join_runs")
