"""The choice of a token from its logits, on the device."""

from __future__ import annotations

import math
from typing import NamedTuple

from tgd.client.tensor import Tensor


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

    def pick(self, logits: Tensor) -> Tensor:
        """A token for each row of logits, as (rows, 1)."""
        if not self.temperature:
            return logits.argmax(-1, keepdim=True)
        scaled = (logits - logits.max(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if self.top_k is None and self.top_p is None:
            return self._chances(scaled).multinomial()
        count = int(logits.shape[-1])
        best, tokens = scaled.topk(min(self.top_k or count, count))
        return tokens.gather(-1, self._chances(best).multinomial())

    def _chances(self, scaled: Tensor) -> Tensor:
        """The likeliest token's logit is 0, and for top-p they are in order."""
        chances = scaled.softmax(-1)
        if self.top_p is not None:
            chances = (chances.cumsum(-1) - chances < self.top_p).where(chances, 0)
        return (scaled >= math.log(self.min_p)).where(chances, 0) if self.min_p else chances
