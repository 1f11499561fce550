"""Causal attention for many tokens, in one kernel that never stores their scores.

A work-item takes a tile of the queries that share a key head, one in each lane, and goes through the cache a page at a
time. It keeps each query's greatest score so far, and fades what it has summed when a greater one comes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp, as_index
from tgd.models.kernels.paging import PAGE, Lookup
from tgd.models.kernels.softmax import LOWEST, Sight, weight_of
from tgd.models.kernels.writing import Ranges, as_written, at, private
from tgd.runtime import dtypes
from tgd.runtime.devices import Target

_HEIGHT = 4  # of a tile in registers: keys, or features


def attend_many(
    q: Tensor, cache: Sequence[Tensor], pages: Sequence[Tensor], start: UOp, sight: Sight, target: Target
) -> Tensor:
    """For queries of (batch, length, key heads, queries for each, head size), whose own keys are in the cache."""
    kernel = functools.partial(_attend, start=start, sight=sight, target=target)
    return Tensor.empty(q.shape, device=q.device).custom_kernel(q, *cache, *pages, fxn=kernel)[0]


@functools.lru_cache(16)
def _attend(out: UOp, q: UOp, keys: UOp, values: UOp, *pages: UOp, start: UOp, sight: Sight, target: Target) -> UOp:
    new, length, (group, size) = Ranges(), as_index(q.shape[1]), map(int, q.shape[3:])
    lanes = target.lanes
    width = lanes * (4 if target.registers > 16 else 3)
    batch, head, tile = new.grid(q.shape[0], q.shape[2], (length * group + width - 1) // width)
    lookup = Lookup.of(batch, start, pages, keys)
    start = lookup.start

    def place(column: UOp | int) -> tuple[UOp, ...]:
        """Of a query in the tile. The last is repeated to fill it."""
        number = (tile * width + column).minimum(length * group - 1)
        return batch, number // group, head, number % group

    column, feature = new.loop(width), new.loop(size)
    queries = at(private(size, width), feature, column).set(
        at(q, *place(column), feature) * size**-0.5, (column, feature)
    )
    column = new.loop(width)
    positions = at(private(width, dtype=dtypes.int32), column).set(start + place(column)[1], column)

    def filled(value: float, *shape: int) -> UOp:
        memory, each = private(*shape), new.loop(math.prod(shape))
        return memory.after(at(memory.flatten().after(batch, head, tile), each).store(value).end(each))

    peaks, totals, sums = filled(LOWEST, width), filled(0, width), filled(0, size, width)

    first, end = sight.first(start + place(0)[1]) // PAGE, start + place(width - 1)[1] + 1
    run = new.loop((end + PAGE - 1) // PAGE - first)
    page = first + run
    count = (end - page * PAGE).minimum(PAGE)

    step, row, feature = new.loop((count + _HEIGHT - 1) // _HEIGHT), new.unrolled(_HEIGHT), new.loop(size)
    column, columns = new.vectors(width, lanes)
    key = step * _HEIGHT + row
    terms = at(keys, *lookup.in_page(head, page, key.minimum(count - 1)), feature) * at(queries, feature, column)
    age = at(positions, column) - (page * PAGE + key).cast(dtypes.int32)
    is_seen = (age >= 0) & (age < sight.window) if sight.window else age >= 0
    score = is_seen.where(sight.capped(terms.reduce(feature)), -math.inf)
    scores = at(private(PAGE, width), key, column).set(score, (step, row, *columns))

    key, (column, columns) = new.loop(count), new.vectors(width, lanes)
    old = at(peaks.after(run), column)
    peak, fades = at(scores, key, column).reduce(key, op=Op.MAX).maximum(old), private(width)
    raised = at(fades, column).store(weight_of(old - peak)).group(at(peaks, column).store(peak)).end(*columns)
    fades, peaks = fades.after(raised), peaks.after(raised)

    key, (column, columns) = new.loop(count), new.vectors(width, lanes)
    shares = at(scores, key, column).set(weight_of(at(scores, key, column) - at(peaks, column)), (key, *columns))
    key, (column, columns) = new.loop(count), new.vectors(width, lanes)
    total = at(totals.after(run), column) * at(fades, column) + at(shares, key, column).reduce(key)
    counted = at(totals, column).store(total).end(*columns)

    height = math.gcd(size, _HEIGHT)
    step, row, key = new.loop(size // height), new.unrolled(height), new.loop(count)
    (column, columns), feature = new.vectors(width, lanes), step * height + row
    mixed = (at(values, *lookup.in_page(head, page, key), feature) * at(shares, key, column)).reduce(key)
    summed = at(sums, feature, column).store(at(sums.after(run), feature, column) * at(fades, column) + mixed)
    done = counted.group(summed.end(step, row, *columns)).end(run)

    column, feature = new.loop((length * group - tile * width).minimum(width)), new.loop(size)
    result = at(sums.after(done), feature, column) * (1 / at(totals.after(done), column))
    return as_written(
        at(out, *place(column), feature).store(result).end(column, feature).end(batch, head, tile), "attend"
    )
