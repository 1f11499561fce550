"""Qwen2 and Qwen3."""

from __future__ import annotations

from tgd.models.layers.description import Description
from tgd.models.weights import Count


class Qwen2(Description, kw_only=True):
    usual_key_heads = 32

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    max_position_embeddings: Count = 32768
    sliding_window: int | None = 4096
    use_sliding_window: bool | None = False
    max_window_layers: int = 28

    def __post_init__(self) -> None:
        if not self.use_sliding_window:
            self.sliding_window = None

    def has_bias(self, part: str) -> bool:
        return part in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")

    def slides(self, layer: int) -> bool:
        return super().slides(layer) and layer >= self.max_window_layers


class Qwen3(Qwen2, kw_only=True):
    has_head_norms = True

    head_dim: Count | None = 128
    attention_bias: bool | None = False

    def has_bias(self, part: str) -> bool:
        return part.startswith("self_attn.") and bool(self.attention_bias)


FAMILIES = {"qwen2": Qwen2, "qwen3": Qwen3}
