"""The choice of a token from its logits, on the device. All settings are tensors, so a new one needs no new graph."""

from __future__ import annotations

import math
from typing import NamedTuple

from tgd.client.tensor import Tensor
from tgd.runtime import dtypes

_DIGIT = 4  # bits of a threshold that one pass over the logits settles


class Sampling(NamedTuple):
    """Without a temperature it takes the likeliest token, which none of the filters leaves out."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None  # the least chance of a token, as a share of the likeliest one's

    def check(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"the temperature has to be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top-k has to be 1 or more, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top-p has to be above 0 and at most 1, not {self.top_p}")
        if self.min_p is not None and not 0 <= self.min_p <= 1:
            raise ValueError(f"min-p has to be from 0 to 1, not {self.min_p}")

    def settings(self, chance: float) -> tuple[float, ...]:
        """A row for `draw`, given a random number above 0 and up to 1."""
        if not self.temperature:
            return 1, 1, math.inf, 0, 1e-9
        top_p = self.top_p if self.top_p and self.top_p < 1 else math.inf
        return min(max(self.temperature, 1e-30), 1e30), min(self.top_k or 1e30, 1e30), top_p, self.min_p or 0, chance


def likeliest(logits: Tensor) -> Tensor:
    """A token for each row, as (rows, 1)."""
    return logits.argmax(-1, keepdim=True).int()


def draw(logits: Tensor, settings: Tensor) -> Tensor:
    """A token for each row, as (rows, 1). Each filter is a threshold on the logits, which is found with no sort."""
    temperature, top_k, top_p, min_p, chance = settings.split(1, -1)
    gaps = (logits.max(-1, keepdim=True) - logits).contiguous()
    ranks = gaps.bitcast(dtypes.uint32)  # floats that are not negative are in the order of their bits
    weights = (ranks <= _threshold(ranks, gaps.ones_like(), top_k, 32)).where((-gaps / temperature).exp(), 0)
    weights = weights.contiguous()
    is_kept = ranks <= _threshold(ranks, weights, top_p * weights.sum(-1, keepdim=True), 32)
    weights = (is_kept & (weights >= min_p)).where(weights, 0).contiguous()
    count = int(logits.shape[-1])
    tokens = Tensor.arange(count, device=logits.device).cast(dtypes.uint32)
    drawn = _threshold(tokens, weights, chance * weights.sum(-1, keepdim=True), count.bit_length())
    # Sums in another order round differently, so the draw can land just past the last token that has a weight.
    return ((tokens <= drawn) & (weights > 0)).where(tokens, 0).max(-1, keepdim=True).int()


def _threshold(keys: Tensor, weights: Tensor, wanted: Tensor, bits: int) -> Tensor:
    """For each row, the least number such that the weights of the keys up to it reach what is wanted, if any do."""
    digits, rounds = Tensor.arange(1 << _DIGIT, device=keys.device).cast(dtypes.uint32), -(-bits // _DIGIT)
    edges = (digits << _DIGIT * (rounds - 1)).expand(weights.shape[0], -1).contiguous()
    for _ in range(rounds):
        below = (keys.unsqueeze(-2) < edges.unsqueeze(-1)).where(weights.unsqueeze(-2), 0).sum(-1).contiguous()
        low, step = edges[:, :1], edges[:, 1:2] - edges[:, :1]
        low = low + (below[:, 1:] < wanted).sum(-1, keepdim=True, dtype=dtypes.uint32) * step
        edges = (low + digits * (step >> _DIGIT)).contiguous()
    return edges[:, :1]
