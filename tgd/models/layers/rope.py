"""Rotary position embeddings: how fast each pair of features turns, under each kind of scaling."""

from __future__ import annotations

import math
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import Size
from tgd.models.attention import Cache, Rotation
from tgd.models.weights import Count, Home

Positive: TypeAlias = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    head_size: Count
    rope_theta: Annotated[float, Meta(gt=1)]
    original_max_position_embeddings: Count
    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope"] = "default"
    factor: Positive = 1.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    attention_factor: float | None = None
    # Those of llama3:
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # Those of YaRN:
    beta_fast: Annotated[float, Meta(ge=0)] | None = None
    beta_slow: Annotated[float, Meta(ge=0)] | None = None
    truncate: bool = True
    mscale: Annotated[float, Meta(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0)] | None = None
    # Those of LongRoPE, which divide each pair's frequency:
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    def __post_init__(self) -> None:
        if not self.turned:
            raise ValueError(f"a partial_rotary_factor of {self.partial_rotary_factor} leaves nothing to rotate")
        if self.rope_type == "llama3" and self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor is not above low_freq_factor")
        pairs = -(-self.turned // 2)
        if self.rope_type == "longrope" and not len(self.short_factor) == len(self.long_factor) == pairs:
            raise ValueError(f"LongRoPE's short_factor and long_factor have to be {pairs} numbers each")

    @property
    def turned(self) -> int:
        """How many of a head's features."""
        return int(self.head_size * self.partial_rotary_factor)

    @property
    def short_context(self) -> int | None:
        """The length past which a sequence has other frequencies, if there is one."""
        switches = self.rope_type == "longrope" and self.short_factor != self.long_factor
        return self.original_max_position_embeddings if switches else None

    @property
    def stretched_context(self) -> int:
        return int(self.factor * self.original_max_position_embeddings) if self.rope_type == "yarn" else 0

    def frequencies(self, is_long: bool = False) -> list[float]:
        """Slow waves are stretched by the factor, fast ones are left alone, and those between get a blend."""
        plain = [self.rope_theta ** (-pair / self.turned) for pair in range(0, self.turned, 2)]
        if self.rope_type == "longrope":
            return [f / factor for f, factor in zip(plain, self.long_factor if is_long else self.short_factor)]
        shares = (min(max(self._stretch(pair, f), 0), 1) for pair, f in enumerate(plain))
        return [f + share * (f / self.factor - f) for f, share in zip(plain, shares)]

    @property
    def gain(self) -> float:
        """What the rotated features of queries and keys are each multiplied by."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), max(self.original_max_position_embeddings, 2)))
        growth = math.log(max(self.factor, 1)) / 10
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _stretch(self, pair: int, frequency: float) -> float:
        """0 or less leaves a wave alone, and 1 or more stretches it fully."""
        turns = self.original_max_position_embeddings / math.tau  # of the first pair, in the original context
        if self.rope_type == "llama3":
            return (self.high_freq_factor - turns * frequency) / (self.high_freq_factor - self.low_freq_factor)
        if self.rope_type == "yarn":
            limits = self.beta_fast or 32, self.beta_slow or 1  # in turns
            first, last = (self.turned / 2 * math.log(turns / limit, self.rope_theta) for limit in limits)
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.turned - 1)
            return (pair - first) / (last - first or 1e-3)
        return self.rope_type == "linear"


class Rotary:
    """Gives each pair of features an angle that grows with the position."""

    def __init__(self, rope: Rope, home: Home) -> None:
        self.frequencies = Tensor(rope.frequencies(), home, requires_grad=False)
        self.gain, self.short_context = rope.gain, rope.short_context
        if self.short_context:
            self.long_frequencies = Tensor(rope.frequencies(is_long=True), home, requires_grad=False)

    def __call__(self, start: Size, length: Size, cache: Cache | None = None) -> Rotation:
        frequencies, device = self.frequencies, self.frequencies.device
        starts = cache.starts(start) if cache else start
        if isinstance(starts, Tensor):
            positions = starts.unsqueeze(1) + Tensor.arange(length, device=device)
        else:
            positions = Tensor.arange(start, start + length, device=device)
        positions = positions.reshape(starts.shape[0] if isinstance(starts, Tensor) else 1, length, 1, 1, 1)
        if self.short_context:  # a token takes the long angles if the sequence was long when it was first read
            total = start + length if cache is None or cache.prompt_length is None else cache.prompt_length
            is_long = (positions + 1).maximum(Tensor.arange(total, total + 1, device=device)) > self.short_context
            frequencies = is_long.where(self.long_frequencies, frequencies)
        angles = positions * frequencies
        signs = Tensor.arange(-1, 2, 2, device=device).unsqueeze(1)
        cos, sin = angles.cos(), angles.sin() * signs
        return Rotation(*((part if self.gain == 1 else part * self.gain).contiguous() for part in (cos, sin)))
