"""GPT-2."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import Size
from tgd.models.attention import Cache, attend
from tgd.models.decoder import Decoder
from tgd.models.matrices import BLOCK, Matrix, Packed, Rows
from tgd.models.weights import Count, Home, Weights, place, read_config, unusable

# The names that other models have for these settings. In a config that has both, they win.
_ALIASES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}


class Config(Struct):
    vocab_size: Count = 50257
    n_embd: Count = 768
    n_head: Count = 12
    n_layer: Count = 12
    n_positions: Count = 1024
    n_inner: Count | None = None
    layer_norm_epsilon: float = 1e-5
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu"] = "gelu_new"
    tie_word_embeddings: bool = True
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    @staticmethod
    def read(settings: dict[str, Any]) -> Config:
        config = read_config(
            settings | {own: settings[key] for key, own in _ALIASES.items() if key in settings}, Config
        )
        if config.n_embd % config.n_head:
            raise unusable("its heads do not divide evenly")
        return config

    @property
    def layers(self) -> int:
        return self.n_layer

    @property
    def context(self) -> int:
        return self.n_positions

    def inputs_axis(self, name: str) -> int | None:
        """Of the matrix of this name, if it is one to quantise."""
        return None if name.endswith("wpe.weight") else 1 if name.endswith(("wte.weight", "lm_head.weight")) else 0


@dataclass
class Affine:
    """GPT-2 stores a matrix as (inputs, outputs), and has a bias everywhere. Packed, it is the other way round."""

    weight: Matrix
    bias: Tensor

    @staticmethod
    def take(
        weights: Weights, name: str, shape: tuple[int, ...], home: Home, axis: int | None = None, unit: int = 1
    ) -> Affine:
        packed = None if axis is None else weights.packed(f"{name}.weight", shape, home, 1 - axis, unit)
        weight = packed or weights.take(f"{name}.weight", shape, home, axis, unit)
        return Affine(weight, weights.take(f"{name}.bias", shape[-1:], home, 0 if axis == 1 else None, unit))

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, Packed):
            return Rows(x).times(self.weight, self.bias)
        return x.linear(self.weight, self.bias)

    def each(self, x: Tensor) -> list[Tensor]:
        """The results of several that are side by side."""
        weight, parts = self.weight, range(len(self.bias))
        if isinstance(weight, Packed) and (product := Rows(x).times_packed(weight)) is not None:
            return [product.unflatten(-1, (len(parts), -1))[..., part, :] + self.bias[part] for part in parts]
        return [x.linear(weight[n].T if isinstance(weight, Packed) else weight[:, n], self.bias[n]) for n in parts]


class GPT2Block:
    def __init__(self, config: Config, weights: Weights, layer: int, home: Home) -> None:
        name, width, inner = f"h.{layer}", config.n_embd, config.n_inner or 4 * config.n_embd
        head, lanes = width // config.n_head, math.gcd(inner, BLOCK)
        self.config = config
        # Attention itself divides by the root of the head's size.
        self.query_gain = 1.0 if config.scale_attn_weights else math.sqrt(head)
        self.query_gain /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.attention_norm = Affine.take(weights, f"{name}.ln_1", (width,), home)
        # Queries, keys and values are stored side by side. With an axis for that, each can be split by heads.
        merged = f"{name}.attn.c_attn.weight", (width, 3 * width)
        packed = weights.packed(*merged, home, 1, head, stacked=(3, width))
        weight = packed or place(weights.find(*merged).reshape(width, 3, width), home, 2, head)
        biases = weights.find(f"{name}.attn.c_attn.bias", (3 * width,)).reshape(3, width)
        self.attention = Affine(weight, place(biases, home, 1, head))
        self.output = Affine.take(weights, f"{name}.attn.c_proj", (width, width), home, 0, head)
        self.mlp_norm = Affine.take(weights, f"{name}.ln_2", (width,), home)
        self.up = Affine.take(weights, f"{name}.mlp.c_fc", (width, inner), home, 1, lanes)
        self.down = Affine.take(weights, f"{name}.mlp.c_proj", (inner, width), home, 0, lanes)

    @property
    def device(self) -> Home:
        home: Home = self.output.weight.device
        return home

    def __call__(self, x: Tensor, start: Size, cache: Cache | None) -> Tensor:
        config = self.config
        h = self.attention_norm(x.layernorm(eps=config.layer_norm_epsilon))
        q, k, v = (part.unflatten(-1, (config.n_head, -1)) for part in self.attention.each(h))
        x = x + self.output(attend(q if self.query_gain == 1 else q * self.query_gain, k, v, start, cache))
        h = self.up(self.mlp_norm(x.layernorm(eps=config.layer_norm_epsilon)))
        return x + self.down(h.gelu("none" if config.activation_function == "gelu" else "tanh"))


class GPT2(Decoder):
    def __init__(self, config: Config, tensors: dict[str, Tensor], front: Home, homes: Sequence[Home]) -> None:
        weights, table = Weights(tensors, "transformer."), (config.vocab_size, config.n_embd)
        self.vocabulary, self.context, self.heads = config.vocab_size, config.context, config.n_head
        self.cache_shape = config.n_head, config.n_embd // config.n_head
        self.eps = config.layer_norm_epsilon
        self.embedding, self.head = weights.tables("wte.weight", table, front, config.tie_word_embeddings)
        self.positions = weights.take("wpe.weight", (config.n_positions, config.n_embd), front)
        self.blocks = [GPT2Block(config, weights, number, home) for number, home in enumerate(homes)]
        self.norm = Affine.take(weights, "ln_f", (config.n_embd,), front)

    def embed(self, tokens: Tensor, start: Size) -> Tensor:
        return self.embedding[tokens].float() + self.positions.narrow(0, start, tokens.shape[1])

    def logits(self, x: Tensor) -> Tensor:
        return Rows(self.norm(x.layernorm(eps=self.eps))).times(self.head)
