"""What the attention kernels agree on: which positions a token sees, and the weight of a score."""

from __future__ import annotations

from tgd.compiler.ir.uop import UOp, as_index

_NEGLIGIBLE = -60.0


def first_in_window(position: UOp, window: int | None) -> UOp:
    return (position - (window - 1)).maximum(0) if window else as_index(0)


def weight_of(gap: UOp) -> UOp:
    """That of a score so far below the greatest. The least are zero, since CPUs are slow on subnormal numbers."""
    is_negligible = gap < _NEGLIGIBLE
    return is_negligible.where(0.0, is_negligible.where(0.0, gap).exp())
