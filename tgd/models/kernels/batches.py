"""The product of a few rows with a large matrix of floats on a CPU, as for a batch of tokens.

It has to keep both memory and arithmetic busy. So a work-item goes over a few of the matrix's rows in several passes,
while it asks for those of the next work-item, in order and evenly over all its passes.
"""

from __future__ import annotations

import functools
import math

from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import UOp, as_index
from tgd.models.kernels.writing import Ranges, as_written, at, prefetching
from tgd.runtime import dtypes
from tgd.runtime.devices import Target

MOST_ROWS = 32  # for more, it pays to pack the weights in panels first, as the compiler does
_PASS = 4  # rows
_LINE = 64  # bytes of a cache line


def times_batch(matrix: Tensor, x: Tensor) -> Tensor:
    """As (rows, outputs), for `x` of (rows, inputs) and a matrix of (outputs, inputs)."""
    out = Tensor.empty(x.shape[0], matrix.shape[0], device=matrix.device)
    return out.custom_kernel(matrix, x, fxn=functools.partial(_times_batch, target=matrix.device.info.target))[0]


@functools.lru_cache(64)
def _times_batch(out: UOp, matrix: UOp, x: UOp, *, target: Target) -> UOp:
    new, (outputs, inputs), rows = Ranges(), map(int, matrix.shape), as_index(x.shape[0])
    depth, width = min(rows.hi, _PASS), math.gcd(inputs, target.lanes)
    height = max(count for count in range(1, target.registers * 3 // 4 // _PASS + 1) if not outputs % count)
    [tile], number, step = new.grid(outputs // height), new.loop((rows + depth - 1) // depth), new.loop(inputs // width)
    own_row, own_output, lane = new.unrolled(depth), new.unrolled(height), new.unrolled(width)
    row, output = (number * depth + own_row).minimum(rows - 1), tile * height + own_output

    share, flat, memory = -(-height * width // (number.hi + 1)), matrix.reshape(outputs * inputs), matrix
    first = (tile + 1) * height * inputs + (number * (inputs // width) + step) * share
    for place in range(0, share, _LINE // matrix.dtype.itemsize):
        memory = prefetching(memory, at(flat, first + place))

    column = step * width + lane
    total = (at(memory, output, column).cast(dtypes.float32) * at(x, row, column)).reduce(step, lane)
    return as_written(at(out, row, output).store(total).end(own_row, own_output).end(number).end(tile), "times_batch")
