"""A model that is built like Llama, from its family's description."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import Size
from tgd.models.attention import Cache, attend
from tgd.models.decoder import Decoder
from tgd.models.layers.feed_forward import FeedForward
from tgd.models.layers.linear import Fused, Layer, Linear, Norm
from tgd.models.layers.mixture import Mixture
from tgd.models.layers.rope import Rotary
from tgd.models.matrices import Matrix
from tgd.models.weights import Home, Weights

if TYPE_CHECKING:
    from tgd.models.layers.description import Description


class Block(Layer):
    """Attention, and then what a subclass puts in `second_half`. Each is added to the block's input."""

    def __init__(self, config: Description, weights: Weights, layer: int, rotary: Rotary, home: Home) -> None:
        name, width, head = f"layers.{layer}", config.hidden_size, config.head_size
        queries, keys = config.num_attention_heads * head, config.shared_heads * head
        group = queries // config.shared_heads  # query heads stay with the key head that they share

        def linear(part: str, shape: tuple[int, int], axis: int, unit: int) -> Linear:
            return Linear(weights, f"{name}.{part}", shape, home, axis, unit, config.has_bias(part))

        def norm(part: str, size: int = width) -> Norm:
            return Norm(weights, f"{name}.{part}", size, config.rms_norm_eps, home, config.norm_offset)

        self.config, self.window, self.rotary = config, config.window(layer), rotary
        self.attention_norm = norm("input_layernorm")
        if config.is_fused:
            parts = (queries, group), (keys, head), (keys, head)
            self.query_key_value = Fused(weights, f"{name}.self_attn.qkv_proj", parts, width, home)
        else:
            self.query = linear("self_attn.q_proj", (queries, width), 0, group)
            self.key = linear("self_attn.k_proj", (keys, width), 0, head)
            self.value = linear("self_attn.v_proj", (keys, width), 0, head)
        self.head_norms = [norm(f"self_attn.{x}_norm", head) for x in "qk"] if config.has_head_norms else None
        self.output = linear("self_attn.o_proj", (width, queries), 1, group)
        self.output_norms: list[Norm] | None = None
        if config.has_output_norms:
            self.output_norms = [norm("post_attention_layernorm"), norm("post_feedforward_layernorm")]
        self.mlp_norm = norm("pre_feedforward_layernorm" if self.output_norms else "post_attention_layernorm")

    @property
    def device(self) -> Home:
        home: Home = self.output.weight.device
        return home

    def __call__(self, x: Tensor, start: Size, cache: Cache | None) -> Tensor:
        norms, attended = self.output_norms, self.first_half(x, start, cache)
        x = x + (norms[0](attended) if norms else attended)
        fed = self.second_half(x)
        return x + (norms[1](fed) if norms else fed)

    def first_half(self, x: Tensor, start: Size, cache: Cache | None) -> Tensor:
        config, h = self.config, self.attention_norm.rows(x)
        projected = self.query_key_value(h) if config.is_fused else (self.query(h), self.key(h), self.value(h))
        q, k, v = (part.unflatten(-1, (-1, config.head_size)) for part in projected)
        if self.head_norms:
            q, k = self.head_norms[0](q), self.head_norms[1](k)
        q = q if config.query_gain == 1 else q * config.query_gain
        rotation = self.rotary(start, x.shape[1], cache)
        return self.output(attend(q, k, v, start, cache, self.window, rotation, config.score_cap))

    def second_half(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class DenseBlock(Block, FeedForward):
    def __init__(self, config: Description, weights: Weights, layer: int, rotary: Rotary, home: Home) -> None:
        Block.__init__(self, config, weights, layer, rotary, home)
        name, shape = f"layers.{layer}.mlp", (config.intermediate_size, config.hidden_size)
        traits = {"has_bias": config.has_bias("mlp"), "is_fused": config.is_fused}
        FeedForward.__init__(self, weights, name, shape, home, config.activation, **traits)

    def second_half(self, x: Tensor) -> Tensor:
        return self.feed(self.mlp_norm.rows(x))


class MixtureBlock(Block):
    def __init__(self, config: Description, weights: Weights, layer: int, rotary: Rotary, home: Home) -> None:
        super().__init__(config, weights, layer, rotary, home)
        name = f"layers.{layer}.mlp"
        self.mixture = Mixture(weights, name, config.routing, config.hidden_size, home, config.activation)

    def second_half(self, x: Tensor) -> Tensor:
        return self.mixture(x, self.mlp_norm)


class Transformer(Decoder):
    blocks: list[Block]

    def __init__(self, config: Description, weights: Weights, front: Home, homes: Sequence[Home]) -> None:
        self.config = config
        self.vocabulary, self.context, self.heads = config.vocab_size, config.context, config.num_attention_heads
        self.cache_shape = config.shared_heads, config.head_size
        self.take_tables(weights, config.embedding, config.hidden_size, front, config.tie_word_embeddings)
        ropes, self.blocks = [config.rope(layer) for layer in range(config.layers)], []
        rotaries = {pair: Rotary(*pair) for pair in dict.fromkeys(zip(ropes, homes))}
        for layer, (rope, home) in enumerate(zip(ropes, homes)):
            kind = MixtureBlock if config.has_experts(layer) else DenseBlock
            self.blocks.append(kind(config, weights, layer, rotaries[rope, home], home))
        self.norm = Norm(weights, "norm", config.hidden_size, config.rms_norm_eps, front, config.norm_offset)
        self.windows = [config.window(layer) for layer in range(config.layers)]
        self.short_context = next((rope.short_context for rope in ropes if rope.short_context), None)
        self.recomputes_at = self.short_context if config.recomputes_cache else None

    def embed(self, tokens: Tensor, start: Size | Tensor) -> Tensor:
        x, gain = self.embedding[tokens].float(), self.config.embedding_gain
        return x if gain == 1 else x * gain

    def logits(self, x: Tensor) -> Tensor:
        logits, cap = self.project(self.norm.rows(x)), self.config.logit_cap
        return (logits / cap).tanh() * cap if cap else logits

    def stored_weights(self) -> Iterator[tuple[str, Matrix]]:
        return ((self.config.stored_name(name), weight) for name, weight in super().stored_weights())
