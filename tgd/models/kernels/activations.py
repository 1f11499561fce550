"""Rounds activations to 8 bits, in blocks that match those of quantised weights."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Op, Opt, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.groups import WARP
from tgd.models.formats import BLOCK, NIBBLE_ZERO
from tgd.models.kernels.writing import Ranges, as_written, at, retyped
from tgd.runtime import dtypes
from tgd.runtime.devices import CUDA_C, Target

_GROUP = 256
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_ROUNDER_BITS = 0x4B400000
_LEAST_PEAK = 1e-30  # whose inverse is still finite


class Rounded(NamedTuple):
    codes: Tensor  # (..., blocks, 8) of int32, each of four codes from -127 to 127
    factors: Tensor  # (..., blocks, 2 or 4)


def rounded(x: Tensor, gains: Tensor | None, eps: float, target: Target, has_sums: bool) -> Rounded:
    """Along the last axis. Given `gains`, it is `x.rmsnorm(eps=eps) * gains` that is rounded.

    A block's first factor is its scale. Then comes its product with q4_0's weights of code 0, or with `has_sums`, the
    sums of all of its codes and of each half of them.
    """
    inputs = [tensor.unflatten(-1, (-1, BLOCK)) for tensor in (x.float(), gains) if tensor is not None]
    shape = inputs[0].shape[:-1]
    codes = Tensor.empty(*shape, BLOCK // 4, dtype=dtypes.int32, device=x.device)
    factors = Tensor.empty(*shape, 4 if has_sums else 2, device=x.device)
    kernel = functools.partial(_round, eps=eps, is_shared=target.format == CUDA_C)
    return Rounded(*codes.custom_kernel(factors, *inputs, fxn=kernel)[:2])


@functools.lru_cache(64)
def _round(codes: UOp, factors: UOp, x: UOp, gains: UOp | None = None, *, eps: float, is_shared: bool) -> UOp:
    """A work-item takes each row, or the work-items of a group share it."""
    new, (*rows, blocks, _) = Ranges(), x.shape
    row, block = new.grid(*rows), new.loop(blocks)
    (place, places), loops = new.vectors(BLOCK), [block]
    norm = UOp.const(dtypes.float32, 1)
    if gains is not None:
        term = at(x, *row, each := new.loop(blocks), place)
        loops.append(each)
        norm = 1 / ((term * term).reduce(each, *places) / (int(blocks) * BLOCK) + eps).sqrt()

    def value(place: UOp) -> UOp:
        element = at(x, *row, block, place)
        return element if gains is None else element * at(gains, block, place).cast(dtypes.float32)

    def code(place: UOp) -> UOp:
        return (value(place) * (127 / peak.maximum(_LEAST_PEAK)) + _ROUNDER).bitcast(dtypes.int32) - _ROUNDER_BITS

    # As integers, sizes compare in one instruction, and a NaN is the greatest.
    peak = (value(place).bitcast(dtypes.int32) & 0x7FFFFFFF).reduce(*places, op=Op.MAX).bitcast(dtypes.float32)
    scale = peak * (norm / 127)
    if factors.shape[-1] == 2:
        sums = [scale * (code(place).reduce(*places) * -NIBBLE_ZERO)]
    else:
        lane = new.unrolled(BLOCK // 2)
        low, high = (code(start + lane).reduce(lane) for start in (0, BLOCK // 2))
        sums = [low + high, low, high]
    stores = UOp.group(
        at(retyped(codes, dtypes.int8), *row, block, place).store(code(place)).end(*places),
        *(at(factors, *row, block, number).store(factor) for number, factor in enumerate([scale, *sums])),
    )
    items = min(-(-int(blocks) // WARP) * WARP, _GROUP)
    opts = [Opt(OptOps.GROUP, loop.arg.number, items) for loop in loops if is_shared and blocks != 1]
    return as_written(stores.end(*row, block), "round", *opts)
