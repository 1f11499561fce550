"""Rotary position embeddings: how fast each pair of features turns, under each kind of scaling."""

from __future__ import annotations

import math
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from tgd.models.weights import Count

Positive: TypeAlias = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    rope_theta: Annotated[float, Meta(gt=1)]
    original_max_position_embeddings: Count
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: Positive = 1.0
    partial_rotary_factor: float | None = None
    # Those of llama3:
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # Those of YaRN:
    beta_fast: Annotated[float, Meta(ge=0)] | None = None
    beta_slow: Annotated[float, Meta(ge=0)] | None = None
    truncate: bool = True
    attention_factor: float | None = None
    mscale: Annotated[float, Meta(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0)] | None = None

    def __post_init__(self) -> None:
        if self.rope_type != "default" and self.partial_rotary_factor not in (None, 1):
            raise ValueError(f"partial_rotary_factor is {self.partial_rotary_factor}, and tgd rotates whole heads")
        if self.rope_type == "llama3" and self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor is not above low_freq_factor")

    def frequencies(self, head_size: int) -> list[float]:
        """Slow waves are stretched by the factor, fast ones are left alone, and those between get a blend."""
        plain = [self.rope_theta ** (-pair / head_size) for pair in range(0, head_size, 2)]
        shares = (min(max(self._stretch(pair, f, head_size), 0), 1) for pair, f in enumerate(plain))
        return [f + share * (f / self.factor - f) for f, share in zip(plain, shares)]

    @property
    def gain(self) -> float:
        """What queries and keys are each multiplied by."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = math.log(max(self.factor, 1)) / 10
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _stretch(self, pair: int, frequency: float, head_size: int) -> float:
        """0 or less leaves a wave alone, and 1 or more stretches it fully."""
        turns = self.original_max_position_embeddings / math.tau  # of the first pair, in the original context
        if self.rope_type == "llama3":
            return (self.high_freq_factor - turns * frequency) / (self.high_freq_factor - self.low_freq_factor)
        if self.rope_type == "yarn":
            limits = self.beta_fast or 32, self.beta_slow or 1  # in turns
            first, last = (head_size / 2 * math.log(turns / limit, self.rope_theta) for limit in limits)
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_size - 1)
            return (pair - first) / (last - first or 1e-3)
        return self.rope_type == "linear"
