"""A model that is built like Llama, from its family's description."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import Size
from tgd.models.attention import Cache, Rotation, attend
from tgd.models.decoder import Decoder
from tgd.models.layers.linear import Layer, Linear, Norm
from tgd.models.matrices import BLOCK
from tgd.models.weights import Home, Weights

if TYPE_CHECKING:
    from tgd.models.layers.description import Description


class Rotary:
    """Gives each pair of features an angle that grows with the position."""

    def __init__(self, config: Description, home: Home) -> None:
        self.frequencies = Tensor(config.rope.frequencies(config.head_size), home, requires_grad=False)
        self.gain = config.rope.gain

    def __call__(self, start: Size, length: Size) -> Rotation:
        device = self.frequencies.device
        angles = Tensor.arange(start, start + length, device=device).reshape(length, 1, 1, 1) * self.frequencies
        signs = Tensor.arange(-1, 2, 2, device=device).unsqueeze(1)
        cos, sin = angles.cos(), angles.sin() * signs
        return Rotation(*((part if self.gain == 1 else part * self.gain).contiguous() for part in (cos, sin)))


class Block(Layer):
    def __init__(self, config: Description, weights: Weights, layer: int, rotary: Rotary, home: Home) -> None:
        name = f"layers.{layer}"
        width, inner, head = config.hidden_size, config.intermediate_size, config.head_size
        queries, keys = config.num_attention_heads * head, config.shared_heads * head
        group = queries // config.shared_heads  # query heads stay with the key head that they share

        def linear(part: str, shape: tuple[int, int], axis: int, unit: int) -> Linear:
            return Linear(weights, f"{name}.{part}", shape, home, axis, unit, config.has_bias(part))

        def norm(part: str, size: int) -> Norm:
            return Norm(weights, f"{name}.{part}", size, config.rms_norm_eps, home)

        self.head_size = head
        self.window = config.window(layer)
        self.rotary = rotary
        self.attention_norm = norm("input_layernorm", width)
        self.query = linear("self_attn.q_proj", (queries, width), 0, group)
        self.key = linear("self_attn.k_proj", (keys, width), 0, head)
        self.value = linear("self_attn.v_proj", (keys, width), 0, head)
        self.head_norms = [norm(f"self_attn.{x}_norm", head) for x in "qk"] if config.has_head_norms else None
        self.output = linear("self_attn.o_proj", (width, queries), 1, group)
        self.mlp_norm = norm("post_attention_layernorm", width)
        self.gate = linear("mlp.gate_proj", (inner, width), 0, math.gcd(inner, BLOCK))
        self.up = linear("mlp.up_proj", (inner, width), 0, math.gcd(inner, BLOCK))
        self.down = linear("mlp.down_proj", (width, inner), 1, math.gcd(inner, BLOCK))

    @property
    def device(self) -> Home:
        home: Home = self.query.weight.device
        return home

    def __call__(self, x: Tensor, start: Size, cache: Cache | None) -> Tensor:
        h = self.attention_norm.rows(x)
        q, k, v = (project(h).unflatten(-1, (-1, self.head_size)) for project in (self.query, self.key, self.value))
        if self.head_norms:
            q, k = self.head_norms[0](q), self.head_norms[1](k)
        x = x + self.output(attend(q, k, v, start, cache, self.window, self.rotary(start, x.shape[1])))
        h = self.mlp_norm.rows(x)
        return x + self.down(self.gate(h).silu() * self.up(h))


class Transformer(Decoder):
    def __init__(self, config: Description, weights: Weights, front: Home, homes: Sequence[Home]) -> None:
        self.vocabulary, self.context, self.heads = config.vocab_size, config.context, config.num_attention_heads
        self.cache_shape = config.shared_heads, config.head_size
        self.take_tables(weights, config.embedding, config.hidden_size, front, config.tie_word_embeddings)
        rotaries = {home: Rotary(config, home) for home in dict.fromkeys(homes)}
        self.blocks = [Block(config, weights, n, rotaries[home], home) for n, home in enumerate(homes)]
        self.norm = Norm(weights, "norm", config.hidden_size, config.rms_norm_eps, front)

    def embed(self, tokens: Tensor, start: Size) -> Tensor:
        return self.embedding[tokens].float()

    def logits(self, x: Tensor) -> Tensor:
        return self.project(self.norm.rows(x))
