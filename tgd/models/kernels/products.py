"""Products of rows with a matrix, or with chosen matrices of a stack, which read no other matrix.

A work-item takes a few of one matrix's outputs, for all the rows that use that matrix, so it reads its weights from
memory once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Opt, OptOps
from tgd.compiler.ir.uop import Size, UOp, as_index
from tgd.compiler.kernel.groups import WARP, across_warp
from tgd.compiler.sizes import capacity
from tgd.models.formats import BLOCK, Format
from tgd.models.kernels.activations import Rounded
from tgd.models.kernels.blocks import WORDS, Reader, Run
from tgd.models.kernels.writing import Ranges, as_written, at, prefetching, private, within
from tgd.runtime import dtypes
from tgd.runtime.devices import CUDA_C, Target

_ROWS = 128  # in a work-item, at most, so that they stay in the cache from one panel to the next
_AHEAD = 4 << 10  # bytes of the weights to ask for before they are needed
_WARPS = 4  # in a group of a GPU, each with outputs of its own
_TILE = 4  # rows on a GPU, and both rows and outputs where the weights are floats


class Choice(NamedTuple):
    """Which matrix each row of a product's result uses."""

    tensors: tuple[Tensor, ...]  # the matrices' numbers; or the rows in order of their matrices, and where each starts
    matrices: int

    @staticmethod
    def of(chosen: Tensor, matrices: int) -> Choice:
        """For (..., k) numbers. One token's matrices are all different, so sorting its rows would gain nothing."""
        numbers = chosen.int().flatten()
        if capacity(chosen.shape[:-1]) == 1:
            return Choice((numbers,), matrices)
        sizes = numbers.shape[0], matrices + 2
        order, starts = (Tensor.empty(size, dtype=dtypes.int32, device=chosen.device) for size in sizes)
        return Choice(tuple(order.custom_kernel(starts, numbers, fxn=_sort)[:2]), matrices)


class _Walk(NamedTuple):
    """How a kernel goes through the rows of its result."""

    grid: list[UOp]
    loop: UOp
    row: UOp
    matrix: UOp
    is_stored: UOp  # 1, or 0 if the stack has no such matrix

    @property
    def is_single(self) -> bool:
        """Whether a work-item has one row, and so waits for memory more than it computes."""
        return self.loop.hi == 0

    @property
    def has_rows(self) -> UOp:
        return self.loop.src[0].minimum(1)

    def tile(self, rows: int) -> list[Opt]:
        """So many rows share each load of weights."""
        return [] if self.is_single else [Opt(OptOps.UPCAST, self.loop.arg.number, min(rows, self.loop.hi + 1))]


def times_panels(format: Format, scales: Tensor, words: Tensor, x: Rounded, choice: Choice | None) -> Tensor:
    """As (rows, outputs of a matrix), for `x` of (rows, ...). Several rows of a choice may share one of `x`."""
    tensors, matrices = choice or ((), 1)
    rows, outputs = (tensors[0] if tensors else x.codes).shape[0], int(words.shape[0] * words.shape[-1]) // matrices
    kernel = functools.partial(_times_panels, format=format, target=words.device.info.target)
    out = Tensor.empty(rows, outputs, device=words.device)
    return out.custom_kernel(scales, words, *x, *tensors, fxn=kernel)[0]


def times_floats(stack: Tensor, x: Tensor, choice: Choice) -> Tensor:
    """As `times_panels`."""
    kernel = functools.partial(_times_floats, target=stack.device.info.target)
    out = Tensor.empty(choice.tensors[0].shape[0], stack.shape[1], device=stack.device)
    return out.custom_kernel(stack, x, *choice.tensors, fxn=kernel)[0]


@functools.lru_cache(64)
def _times_panels(
    out: UOp, scales: UOp, words: UOp, codes: UOp, factors: UOp, *choice: UOp, format: Format, target: Target
) -> UOp:
    new, (total, blocks, count, lanes), runs = Ranges(), map(int, words.shape), format.block // BLOCK
    panels = int(out.shape[1]) // lanes
    walk, name = _walk(new, out.shape[0], choice, total // panels), f"times_{format.name.lower()}"
    row, ahead = _source_row(walk, out, codes), -(-_AHEAD // (4 * count * lanes))

    def weights(panel: UOp, lane: Size, block: UOp, number: UOp) -> Run:
        def reader(memory: UOp) -> Reader:
            """Each run asks for its share of a later block. Asked for all at once, memory would idle in between."""
            first, share = (walk.matrix * panels + panel), -(-int(memory.shape[2]) // runs)
            for place in range(share) if target.format != CUDA_C else ():
                memory = prefetching(memory, at(memory, first, block + ahead, number * share + place, lane))
            return lambda place: at(memory, first, block, place, lane)

        return Run.of(format, number, reader(scales), reader(words))

    def term(run: Run, number: UOp) -> UOp:
        return run.times(new, functools.partial(at, codes, row, number), functools.partial(at, factors, row, number))

    if target.format == CUDA_C:
        return _by_warps(new, walk, out, blocks * runs, lambda o, n: term(weights(o, 0, n // runs, n % runs), n), name)
    [panel], lane, each = new.grid(panels), new.unrolled(lanes), new.loop(runs)
    block = new.loop(walk.is_stored * walk.has_rows * blocks)
    run, number, loops = weights(panel, lane, block, each), block * runs + each, [block, each]
    if not walk.is_single:
        first, lane, loops = lane, new.unrolled(lanes), [new.loop(walk.is_stored * (blocks * runs))]
        run, number = _unpacked_once(new, run, number, (block, each, first), loops[0], lane), loops[0]
    stored = at(out, walk.row, panel * lanes + lane).store(term(run, number).reduce(*loops))
    return as_written(stored.end(walk.loop, lane).end(*walk.grid, panel), name, *walk.tile(target.registers // 4))


def _unpacked_once(new: Ranges, run: Run, number: UOp, ranges: tuple[UOp, ...], wanted: UOp, lane: UOp) -> Run:
    """Keeps each run of a panel as bytes and floats, for all the rows to share, and gives the `wanted` one."""
    floats, runs, lanes = [*run.steps, *run.offsets], wanted.hi + 1, lane.hi + 1
    kept_words, kept_floats = private(runs, WORDS, lanes, dtype=dtypes.int32), private(runs, len(floats), lanes)
    stores = [at(kept_words, number, place, ranges[-1]).store(run.word(place)) for place in range(WORDS)]
    stores += [at(kept_floats, number, place, ranges[-1]).store(value) for place, value in enumerate(floats)]
    done, count = UOp.group(*stores).end(*ranges), len(run.steps)
    floats = [at(kept_floats.after(done), wanted, place, lane) for place in range(len(floats))]
    return Run(run.kind, lambda place: at(kept_words.after(done), wanted, place, lane), floats[:count], floats[count:])


@functools.lru_cache(64)
def _times_floats(out: UOp, stack: UOp, x: UOp, *choice: UOp, target: Target) -> UOp:
    new, (matrices, outputs, inputs), name = Ranges(), map(int, stack.shape), "times_floats"
    walk, is_gpu = _walk(new, out.shape[0], choice, matrices), target.format == CUDA_C
    height, width = math.gcd(outputs, _TILE), math.gcd(inputs, _TILE if is_gpu else target.lanes)
    row, lane = _source_row(walk, out, x), new.unrolled(width)

    def term(output: UOp, step: UOp) -> UOp:
        memory, column = stack, step * width + lane
        if walk.is_single and not is_gpu:
            memory = prefetching(stack, at(stack, walk.matrix, output + height, column))
        return at(memory, walk.matrix, output, column).cast(dtypes.float32) * at(x, row, column)

    if is_gpu:
        return _by_warps(new, walk, out, inputs // width, lambda output, n: term(output, n).reduce(lane), name)
    [tile], each, step = new.grid(outputs // height), new.unrolled(height), new.loop(walk.is_stored * (inputs // width))
    stored = at(out, walk.row, tile * height + each).store(term(tile * height + each, step).reduce(step, lane))
    return as_written(stored.end(walk.loop, each).end(*walk.grid, tile), name, *walk.tile(target.registers // 8))


def _by_warps(new: Ranges, walk: _Walk, out: UOp, terms: int, term: Callable[[UOp, UOp], UOp], name: str) -> UOp:
    """A warp takes each output, and its work-items take that one's terms in rotation."""
    outputs, (item, warp) = int(out.shape[1]), new.items(WARP, _WARPS)
    [group], turn = new.grid(-(-outputs // _WARPS)), new.loop(walk.is_stored * -(-terms // WARP))
    output, number = group * _WARPS + warp, turn * WARP + item
    own = (number < terms).where(term(output.minimum(outputs - 1), number.minimum(terms - 1)), 0)
    stored = at(out, walk.row, output).store(across_warp(own.reduce(turn)), (item < 1) & (output < outputs))
    return as_written(stored.end(walk.loop).end(*walk.grid, group, item, warp), name, *walk.tile(_TILE))


def _walk(new: Ranges, size: Size, choice: tuple[UOp, ...], matrices: int) -> _Walk:
    rows = as_index(size)
    if not choice:
        [part] = new.grid((rows + _ROWS - 1) // _ROWS)
        loop = new.loop(rows if rows.hi <= _ROWS else (rows - part * _ROWS).minimum(_ROWS))
        return _Walk([part], loop, part * _ROWS + loop, as_index(0), as_index(1))
    if len(choice) == 1:
        [row] = new.grid(rows)
        loop, matrix = new.loop(1), _matrix_of(at(choice[0], row), matrices)
        return _Walk([row], loop, row, matrix.minimum(matrices - 1), 1 - matrix // matrices)
    (order, starts), [matrix] = choice, new.grid(matrices + 1)
    start = at(starts, matrix)
    loop = new.loop(within(at(starts, matrix + 1) - start, rows.hi))
    row = within(at(order, within(start, rows.hi) + loop), rows.hi - 1)
    return _Walk([matrix], loop, row, matrix.minimum(matrices - 1), 1 - matrix // matrices)


def _source_row(walk: _Walk, out: UOp, x: UOp) -> UOp:
    return walk.row // (capacity(out.shape[:1]) // capacity(x.shape[:1]))


def _matrix_of(number: UOp, matrices: int) -> UOp:
    """All numbers outside the stack count as the one after its last."""
    return within((number < 0).where(matrices, number), matrices)


@functools.lru_cache(16)
def _sort(order: UOp, starts: UOp, numbers: UOp) -> UOp:
    """A work-item finds the rows of each matrix. The last finds none, and so notes where the others end."""
    new, rows, matrices = Ranges(), as_index(numbers.shape[0]), int(starts.shape[0]) - 2
    [matrix], row = new.grid(matrices + 2), new.loop(rows)
    start = (_matrix_of(at(numbers, row), matrices) < matrix).cast(dtypes.int32).reduce(row)
    counter, row = at(private(1, dtype=dtypes.int32).after(matrix), 0).set(start), new.loop(rows)
    place, is_own = at(counter.after(row), 0), _matrix_of(at(numbers, row), matrices).eq(matrix)
    listed = at(order, within(place, rows.hi - 1)).store(row, is_own)
    counted = at(counter, 0).store(place + is_own.cast(dtypes.int32))
    return as_written(listed.group(counted).end(row).group(at(starts, matrix).store(start)).end(matrix), "sort_rows")
