"""Gemma 2, and Gemma 3 for text."""

from __future__ import annotations

import math
import re
from typing import Any, Self

from tgd.models.layers.description import Activation, Description, Layers
from tgd.models.layers.rope import Positive, Rope
from tgd.models.weights import Count, unusable


class Gemma2(Description, kw_only=True):
    usual_key_heads = 4
    has_output_norms = True
    norm_offset = 1

    vocab_size: Count = 256000
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Count = 8
    head_dim: Count | None = 256
    max_position_embeddings: Count = 8192
    tie_word_embeddings: bool = True
    sliding_window: int | None = 4096
    hidden_activation: Activation = "gelu_pytorch_tanh"
    attention_bias: bool | None = False
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50
    final_logit_softcapping: Positive | None = 30
    use_bidirectional_attention: bool | None = False

    def __post_init__(self) -> None:
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is set, and tgd's attention is causal")

    @property
    def activation(self) -> str:
        return self.hidden_activation

    @property
    def embedding_gain(self) -> float:
        return math.sqrt(self.hidden_size)

    @property
    def query_gain(self) -> float:
        return math.sqrt(self.head_size / self.query_pre_attn_scalar)

    @property
    def score_cap(self) -> float | None:
        return self.attn_logit_softcapping

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping

    def has_bias(self, part: str) -> bool:
        return part.startswith("self_attn.") and bool(self.attention_bias)

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


class Gemma3(Gemma2, kw_only=True):
    """Its layers with a window have rotary settings of their own."""

    has_head_norms = True

    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6  # the last of so many layers has no window
    rope_local_base_freq: float | None = None

    @property
    def score_cap(self) -> float | None:
        return None  # transformers does not apply attn_logit_softcapping to this family

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope(self, layer: int) -> Rope:
        by_type = self.rope_parameters or {}
        for key, value in by_type.items():
            if key not in ("full_attention", "sliding_attention") or not isinstance(value, dict | None):
                raise unusable(f"its rope_parameters have {key}, and not a group of settings for a type of layer")
        slides = self.slides(layer)
        given = by_type.get("sliding_attention" if slides else "full_attention") or {"rope_type": "default"}
        theta = (self.rope_local_base_freq or 1e4) if slides else (self.rope_theta or 1e6)
        return self.read_rope(given if slides else given | (self.rope_scaling or {}), {"rope_theta": theta})


class Gemma3WithVision(Gemma3, kw_only=True):
    """The text part of a checkpoint that also sees. The weights of the other part are left in their files."""

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Self:
        if not isinstance(text := settings.get("text_config") or {}, dict):
            raise unusable("its text_config is not a group of settings")
        return super().read(text | {"tie_word_embeddings": bool(settings.get("tie_word_embeddings", True))})

    @property
    def logit_cap(self) -> float | None:
        return None  # transformers applies final_logit_softcapping only in a checkpoint for text alone

    def own_name(self, name: str) -> str:
        return re.sub(r"^(model\.)?language_model\.", "", name)

    def inputs_axis(self, name: str) -> int | None:
        return super().inputs_axis(name) if "language_model." in name or self.role(name) else None


FAMILIES = {"gemma2": Gemma2, "gemma3_text": Gemma3, "gemma3": Gemma3WithVision}
