"""Mistral, and its mixture of experts, Mixtral."""

from __future__ import annotations

from tgd.models.layers.description import Description
from tgd.models.layers.mixture import Routing
from tgd.models.weights import Count

_STORED_PARTS = {".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3.", ".mlp.": ".block_sparse_moe."}


class Mistral(Description, kw_only=True):
    usual_key_heads = 8

    intermediate_size: Count = 14336
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096


class Mixtral(Mistral, kw_only=True):
    usual_theta = 1e6
    has_layer_types = False

    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    num_local_experts: Count = 8
    num_experts: Count | None = None  # its other name, which wins
    num_experts_per_tok: Count = 2

    @property
    def routing(self) -> Routing:
        experts = self.num_experts or self.num_local_experts
        return Routing(experts, self.num_experts_per_tok, self.intermediate_size, is_normalized=True)

    def has_experts(self, layer: int) -> bool:
        return True

    def own_name(self, name: str) -> str:
        for own, stored in _STORED_PARTS.items():
            name = name.replace(stored, own)
        return name

    def stored_name(self, name: str) -> str:
        for own, stored in _STORED_PARTS.items():
            name = name.replace(own, stored)
        return name


FAMILIES = {"mistral": Mistral, "ministral": Mistral, "mixtral": Mixtral}
