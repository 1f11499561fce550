"""The config.json of a model that is built like Llama, with the meaning that transformers gives it.

A family overrides the defaults, traits and methods in which it differs.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias

from tgd.models.decoder import Decoder
from tgd.models.layers.family import Family
from tgd.models.layers.rope import Rope
from tgd.models.layers.transformer import Transformer
from tgd.models.matrices import Matrix
from tgd.models.weights import Count, Home, Weights, read_config, unusable

Activation: TypeAlias = Literal["silu", "swish"]
LayerType: TypeAlias = Literal["full_attention", "attention", "sliding_attention"]


class Description(Family, kw_only=True):
    prefix = "model."
    embedding = "embed_tokens.weight"
    usual_key_heads: ClassVar[int | None] = None  # in a config without num_key_value_heads
    has_head_norms: ClassVar[bool] = False  # on each head of queries and keys

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Activation = "silu"
    sliding_window: int | None = None
    layer_types: list[LayerType] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # its older name, which wins
    # These are also found among the RoPE parameters.
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Count | None = None

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Self:
        config = read_config(settings, cls)
        if "num_key_value_heads" not in settings and cls.usual_key_heads:
            config.num_key_value_heads = min(config.num_attention_heads, cls.usual_key_heads)
        if config.num_attention_heads % config.shared_heads or config.head_size % 2:
            raise unusable("its heads do not divide evenly")
        if config.layer_types is not None and len(config.layer_types) != config.layers:
            raise unusable(f"it has {len(config.layer_types)} layer_types for {config.layers} layers")
        theta = config.rope.rope_theta
        if (lost := (config.rope_parameters or {}).get("rope_theta", theta)) != theta:
            warnings.warn(
                f"the model's rope_scaling replaces its rope_parameters, as in transformers, so rope_theta is "
                f"{theta:g} and not {lost}. If that is not meant, put rope_theta in rope_scaling",
                stacklevel=1,
            )
        return config

    def build(self, tensors: Mapping[str, Matrix], front: Home, homes: Sequence[Home]) -> Decoder:
        return Transformer(self, Weights(tensors, self.prefix), front, homes)

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def context(self) -> int:
        rope = self.rope
        stretched = int(rope.factor * rope.original_max_position_embeddings) if rope.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, stretched)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def shared_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def has_bias(self, part: str) -> bool:
        """For a part such as `self_attn.q_proj`. A bias that is stored for any other is not used."""
        return False

    def slides(self, layer: int) -> bool:
        """Whether this layer has a window, in a config without layer_types."""
        return self.sliding_window is not None

    def window(self, layer: int) -> int | None:
        """How many positions this layer looks at, if not all."""
        if not (self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides(layer)):
            return None
        if self.sliding_window is None or self.sliding_window < 1:
            raise unusable(f"it has sliding_attention, and the sliding_window in use is {self.sliding_window}")
        return self.sliding_window

    @property
    def rope(self) -> Rope:
        name = "rope_scaling" if self.rope_scaling else "rope_parameters"
        given = self.rope_scaling or self.rope_parameters or {}
        if any(isinstance(value, dict) for value in given.values()):
            raise unusable(f"its {name} differ from layer to layer")
        settings = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta or 10000.0,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
            **{key: value for key, value in given.items() if value is not None},
        }
        if self.original_max_position_embeddings:
            settings["original_max_position_embeddings"] = self.original_max_position_embeddings
        rope = read_config(settings, Rope)
        if rope.rope_type == "default" or "factor" in settings:
            return rope
        if rope.rope_type != "yarn" or "factor" not in given:
            raise unusable(f"its {name} of the type {rope.rope_type} have no factor")
        implied = self.max_position_embeddings / rope.original_max_position_embeddings
        return read_config(settings | {"factor": implied}, Rope)
