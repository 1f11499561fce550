"""Phi-3, and Phi-4, which takes its name."""

from __future__ import annotations

from typing import Any

from tgd.models.layers.description import Description
from tgd.models.layers.rope import Rope
from tgd.models.weights import Count


class Phi3(Description, kw_only=True):
    is_fused = True
    has_layer_types = False
    rotates_part = True
    recomputes_cache = True

    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: float = 1e-5

    def read_rope(self, given: dict[str, Any], defaults: dict[str, Any]) -> Rope:
        if given.get("rope_type", given.get("type")) in ("su", "yarn"):  # LongRoPE's names in the first checkpoints
            given = given | {"rope_type": "longrope"}
        return super().read_rope(given, defaults)


FAMILIES = {"phi3": Phi3}
