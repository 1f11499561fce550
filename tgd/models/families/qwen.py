"""Qwen2 and Qwen3, with or without experts."""

from __future__ import annotations

from tgd.models.layers.description import Description, Layers
from tgd.models.layers.mixture import Routing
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

    def slides_by_default(self, layer: int) -> bool:
        return super().slides_by_default(layer) and layer >= self.max_window_layers


class Qwen3(Qwen2, kw_only=True):
    has_head_norms = True

    head_dim: Count | None = 128
    attention_bias: bool | None = False

    def has_bias(self, part: str) -> bool:
        return part.startswith("self_attn.") and bool(self.attention_bias)


class QwenMixture(Qwen2, kw_only=True):
    """What the mixtures of both generations share. Some layers may have one network and no experts."""

    hidden_size: Count = 2048
    num_hidden_layers: Layers = 24
    decoder_sparse_step: Count = 1  # the last of so many layers has experts
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool = False

    def has_experts(self, layer: int) -> bool:
        is_sparse = (layer + 1) % self.decoder_sparse_step == 0 and layer not in (self.mlp_only_layers or ())
        return is_sparse and self.routing.experts > 0


class Qwen2Mixture(QwenMixture, kw_only=True):
    usual_key_heads = 16

    num_attention_heads: Count = 16
    intermediate_size: Count = 5632
    qkv_bias: bool = True
    num_experts: int = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    shared_expert_intermediate_size: int = 5632

    @property
    def routing(self) -> Routing:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return Routing(*sizes, self.norm_topk_prob, self.shared_expert_intermediate_size)

    def has_bias(self, part: str) -> bool:
        return self.qkv_bias and super().has_bias(part)

    def slides_by_default(self, layer: int) -> bool:
        return bool(self.use_sliding_window) and layer % 2 == 0 and layer < self.max_window_layers


class Qwen3Mixture(QwenMixture, kw_only=True):
    usual_key_heads = 4
    has_head_norms = True
    has_layer_types = False

    intermediate_size: Count = 6144
    attention_bias: bool | None = False
    num_experts: int = 128
    num_local_experts: int | None = None  # its other name, which wins
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768

    @property
    def routing(self) -> Routing:
        experts = self.num_experts if self.num_local_experts is None else self.num_local_experts
        return Routing(experts, self.num_experts_per_tok, self.moe_intermediate_size, self.norm_topk_prob)

    def has_bias(self, part: str) -> bool:
        return part.startswith("self_attn.") and bool(self.attention_bias)

    def slides_by_default(self, layer: int) -> bool:
        return self.sliding_window is not None


FAMILIES = {"qwen2": Qwen2, "qwen3": Qwen3, "qwen2_moe": Qwen2Mixture, "qwen3_moe": Qwen3Mixture}
