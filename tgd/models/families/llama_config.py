"""The config.json of the Llama family, in its old and new spellings, with the meaning that transformers gives it."""

from __future__ import annotations

import warnings
from typing import Any, Literal

from msgspec import Struct

from tgd.models.families.rope import Rope
from tgd.models.weights import Count, read_config, unusable

_QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "sliding_window": 4096}
_MISTRAL = {"intermediate_size": 14336, "max_position_embeddings": 131072, "sliding_window": 4096}
# What an absent key means for each model_type, where that is not what it means for Llama.
FAMILIES: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


class Config(Struct):
    model_type: str
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool | None = False
    mlp_bias: bool | None = False
    sliding_window: int | None = None
    use_sliding_window: bool | None = False  # Qwen's
    max_window_layers: int = 28  # Qwen's: so many come first, and have no window
    layer_types: list[Literal["full_attention", "attention", "sliding_attention"]] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # its older name, which wins
    # These are also found among the RoPE parameters.
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Count | None = None

    @staticmethod
    def read(settings: dict[str, Any]) -> Config:
        config = read_config(FAMILIES[settings["model_type"]] | settings, Config)
        if "num_key_value_heads" not in settings and config.model_type != "llama":
            config.num_key_value_heads = min(config.num_attention_heads, 32 if config.is_qwen else 8)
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

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def context(self) -> int:
        rope = self.rope
        stretched = int(rope.factor * rope.original_max_position_embeddings) if rope.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, stretched)

    def inputs_axis(self, name: str) -> int | None:
        """Of the matrix of this name, if it is one to quantise."""
        return 1

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def shared_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def is_qwen(self) -> bool:
        return self.model_type.startswith("qwen")

    def has_bias(self, part: str) -> bool:
        """For a part such as `self_attn.q_proj`. A bias that is stored for any other is not used."""
        if part.startswith("mlp."):
            return self.model_type == "llama" and bool(self.mlp_bias)
        if self.model_type == "qwen2":
            return part != "self_attn.o_proj"
        return self.model_type in ("llama", "qwen3") and bool(self.attention_bias)

    def window(self, layer: int) -> int | None:
        """How many positions this layer looks at, if not all."""
        size = None if self.is_qwen and not self.use_sliding_window else self.sliding_window
        if self.layer_types is not None:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = size is not None and (layer >= self.max_window_layers or not self.is_qwen)
        if self.model_type == "llama" or not slides:
            return None
        if size is None or size < 1:
            raise unusable(f"layer_types has sliding_attention, and the sliding_window in use is {size}")
        return size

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
