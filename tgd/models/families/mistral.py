"""Mistral."""

from __future__ import annotations

from tgd.models.layers.description import Description
from tgd.models.weights import Count


class Mistral(Description, kw_only=True):
    usual_key_heads = 8

    intermediate_size: Count = 14336
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096


FAMILIES = {"mistral": Mistral, "ministral": Mistral}
