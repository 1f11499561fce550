"""The config.json of a model that is built like Llama, with the meaning that transformers gives it.

A family overrides the defaults, traits and methods in which it differs.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from msgspec import Meta

from tgd.models.decoder import Decoder
from tgd.models.layers.family import Family
from tgd.models.layers.mixture import Routing
from tgd.models.layers.rope import Rope
from tgd.models.layers.transformer import Transformer
from tgd.models.matrices import Matrix
from tgd.models.weights import Count, Home, Weights, read_config, unusable

Activation: TypeAlias = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"]
LayerType: TypeAlias = Literal["full_attention", "attention", "sliding_attention"]
Layers: TypeAlias = Annotated[int, Meta(gt=0, le=4096)]


class Description(Family, kw_only=True):
    prefix = "model."
    embedding = "embed_tokens.weight"
    usual_key_heads: ClassVar[int | None] = None  # in a config without num_key_value_heads
    usual_theta: ClassVar[float] = 1e4
    has_head_norms: ClassVar[bool] = False  # on each head of queries and keys
    has_output_norms: ClassVar[bool] = False  # after each half of a block, as well as before
    norm_offset: ClassVar[float] = 0  # what is added to a norm's stored weights
    is_fused: ClassVar[bool] = False  # queries, keys and values are stored as one matrix, and so are gate and up
    has_layer_types: ClassVar[bool] = True  # or else all layers have the window, or none
    rotates_part: ClassVar[bool] = False  # of a head, by partial_rotary_factor
    recomputes_cache: ClassVar[bool] = False  # when a sequence grows past LongRoPE's original context

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Layers = 32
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
        config.check()
        return config

    def check(self) -> None:
        if self.num_attention_heads % self.shared_heads or self.head_size % 2 or not self.head_size:
            raise unusable("its heads do not divide evenly")
        if self.layer_types is not None and len(self.layer_types) != self.layers:
            raise unusable(f"it has {len(self.layer_types)} layer_types for {self.layers} layers")
        for layer in range(self.layers):
            self.window(layer)
            theta = self.rope(layer).rope_theta
            if not self.has_layer_types and self.slides(layer) != self.slides_by_default(layer):
                raise unusable("its layer_types disagree with its sliding_window, which this family has in all layers")
            if self.has_experts(layer) and (routing := self.routing).active > routing.experts:
                raise unusable(f"num_experts_per_tok is {routing.active}, and it has {routing.experts} experts")
        if (lost := (self.rope_parameters or {}).get("rope_theta", theta)) != theta:
            warnings.warn(
                f"the model's rope_scaling replaces its rope_parameters, as in transformers, so rope_theta is "
                f"{theta:g} and not {lost}. If that is not meant, put rope_theta in rope_scaling",
                stacklevel=1,
            )

    def build(self, tensors: Mapping[str, Matrix], front: Home, homes: Sequence[Home]) -> Decoder:
        renamed = {self.own_name(name): tensor for name, tensor in tensors.items()}
        return Transformer(self, Weights(renamed, self.prefix), front, homes)

    def stored_name(self, name: str) -> str:
        """Undoes `own_name`, as far as transformers needs that."""
        return name

    def inputs_axis(self, name: str) -> int | None:
        """A router is small, and an error in it sends a token to other experts, so it is left as it is."""
        return None if name.endswith((".gate.weight", ".shared_expert_gate.weight")) else 1

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def context(self) -> int:
        return max(self.max_position_embeddings, *(self.rope(layer).stretched_context for layer in range(self.layers)))

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def shared_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def activation(self) -> str:
        return self.hidden_act

    @property
    def embedding_gain(self) -> float:
        return 1

    @property
    def query_gain(self) -> float:
        """Besides it, attention divides by the root of a head's size."""
        return 1

    @property
    def score_cap(self) -> float | None:
        return None

    @property
    def logit_cap(self) -> float | None:
        return None

    @property
    def routing(self) -> Routing:
        """That of each layer that `has_experts`."""
        raise NotImplementedError

    def has_experts(self, layer: int) -> bool:
        return False

    def has_bias(self, part: str) -> bool:
        """For `mlp`, or a part such as `self_attn.q_proj`. A bias that is stored for any other is not used."""
        return False

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_default(layer)

    def slides_by_default(self, layer: int) -> bool:
        """In a config without layer_types."""
        return self.sliding_window is not None

    def window(self, layer: int) -> int | None:
        """How many positions this layer looks at, if not all."""
        if not self.slides(layer):
            return None
        if self.sliding_window is None or self.sliding_window < 1:
            raise unusable(f"it has sliding_attention, and the sliding_window in use is {self.sliding_window}")
        return self.sliding_window

    def rope(self, layer: int) -> Rope:
        given = self.rope_scaling or self.rope_parameters or {}
        if any(isinstance(value, dict) for value in given.values()):
            raise unusable(f"its rope_{'scaling' if self.rope_scaling else 'parameters'} differ from layer to layer")
        if self.original_max_position_embeddings:
            given = given | {"original_max_position_embeddings": self.original_max_position_embeddings}
        return self.read_rope(given, {"rope_theta": self.rope_theta or self.usual_theta})

    def read_rope(self, given: dict[str, Any], defaults: dict[str, Any]) -> Rope:
        settings = {
            "rope_type": given.get("type", "default"),
            "partial_rotary_factor": self.partial_rotary_factor or 1,
            "original_max_position_embeddings": self.max_position_embeddings,
            **defaults,
            **{key: value for key, value in given.items() if value is not None},
            "head_size": self.head_size,
        }
        kind, part = settings["rope_type"], settings["partial_rotary_factor"]
        if part != 1 and not self.rotates_part:
            if kind != "default":
                raise unusable(f"partial_rotary_factor is {part}, and this family rotates whole heads")
            settings["partial_rotary_factor"] = 1
        rope = read_config(settings, Rope)
        if kind == "default" or "factor" in settings:
            return rope
        if kind != "longrope" and (kind != "yarn" or "factor" not in given):
            raise unusable(f"its rotary scaling of the type {kind} has no factor")
        implied = self.max_position_embeddings / rope.original_max_position_embeddings
        return read_config(settings | {"factor": implied}, Rope)
