"""What the attention kernels agree on: which positions a token sees, and the weight of a score."""

from __future__ import annotations

from typing import NamedTuple

from tgd.compiler.ir.uop import UOp, as_index

LOWEST = -3e38  # a score that has no weight. It is finite, since a query may see nothing of a whole run
_NEGLIGIBLE = -60.0


class Sight(NamedTuple):
    """How a query sees the cache."""

    window: int | None = None  # the most positions, its own among them
    cap: float | None = None  # scores are squashed to lie within this of zero

    def first(self, position: UOp) -> UOp:
        return (position - (self.window - 1)).maximum(0) if self.window else as_index(0)

    def capped(self, score: UOp) -> UOp:
        return (score * (1 / self.cap)).tanh() * self.cap if self.cap else score


def weight_of(gap: UOp) -> UOp:
    """That of a score so far below the greatest. The least are zero, since CPUs are slow on subnormal numbers."""
    is_negligible = gap < _NEGLIGIBLE
    return is_negligible.where(0.0, is_negligible.where(0.0, gap).exp())
