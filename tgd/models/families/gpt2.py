"""GPT-2."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import Size
from tgd.models.attention import Cache, attend
from tgd.models.decoder import Decoder
from tgd.models.layers.family import Family
from tgd.models.layers.linear import Layer, Projection, gathered
from tgd.models.matrices import BLOCK, Matrix, Packed, Rows
from tgd.models.weights import Count, Home, Weights, place, read_config, unusable

# The names that other models have for these settings. In a config that has both, they win.
_ALIASES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}


class Config(Family, kw_only=True):
    prefix = "transformer."
    embedding = "wte.weight"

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

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Self:
        config = read_config(settings | {own: settings[key] for key, own in _ALIASES.items() if key in settings}, cls)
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
        return None if name.endswith("wpe.weight") else 1 if self.role(name) else 0

    def build(self, tensors: Mapping[str, Matrix], front: Home, homes: Sequence[Home]) -> Decoder:
        return GPT2(self, Weights(tensors, self.prefix), front, homes)


class Gains(Layer):
    """What follows a layer norm."""

    def __init__(self, weights: Weights, name: str, size: int, home: Home) -> None:
        self.name = weights.prefix + name
        self.weight, self.bias = (weights.take(f"{name}.{part}", (size,), home) for part in ("weight", "bias"))

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight, self.bias)

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        yield f"{self.name}.weight", self.weight
        yield f"{self.name}.bias", self.bias


class Affine(Projection):
    """GPT-2 stores a matrix as (inputs, outputs), and has a bias everywhere. Packed, it is the other way round."""

    is_transposed = True

    def __init__(self, weights: Weights, name: str, shape: tuple[int, int], home: Home, axis: int, unit: int) -> None:
        super().__init__(weights.prefix + name, shape, home, axis, unit)
        packed = weights.packed(f"{name}.weight", shape[::-1], home, axis, unit)
        self.weight = packed or weights.take(f"{name}.weight", shape[::-1], home, 1 - axis, unit)
        self.bias = weights.take(f"{name}.bias", shape[:1], home, None if axis else 0, unit)

    def __call__(self, x: Tensor) -> Tensor:
        rows, weight = Rows(x), self.weight
        product = rows.times(weight, self.bias) if isinstance(weight, Packed) else x.linear(weight, self.bias)
        return self.adapted(product, rows)

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        yield f"{self.name}.weight", self.weight
        yield f"{self.name}.bias", self.bias


class QueryKeyValue(Projection):
    """Three matrices that are stored side by side. With an axis for that, each can be split by heads."""

    is_transposed = True

    def __init__(self, weights: Weights, name: str, width: int, home: Home, head: int) -> None:
        super().__init__(weights.prefix + name, (3 * width, width), home)
        merged = f"{name}.weight", (width, 3 * width)
        packed = weights.packed(*merged, home, 1, head, stacked=(3, width))
        self.weight = packed or place(weights.find(*merged).reshape(width, 3, width), home, 2, head)
        self.bias = place(weights.find(f"{name}.bias", (3 * width,)).reshape(3, width), home, 1, head)

    def __call__(self, x: Tensor) -> list[Tensor]:
        rows, weight, parts = Rows(x), self.weight, range(3)
        if isinstance(weight, Packed) and (product := rows.times_packed(weight)) is not None:
            each = [product.unflatten(-1, (3, -1))[..., n, :] + self.bias[n] for n in parts]
        else:
            each = [x.linear(weight[n].T if isinstance(weight, Packed) else weight[:, n], self.bias[n]) for n in parts]
        return [self.adapted(each[n], rows, n * self.inputs) for n in parts]

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        weight = self.weight.unpack().permute(2, 0, 1) if isinstance(self.weight, Packed) else self.weight
        yield f"{self.name}.weight", gathered(weight).flatten(1)
        yield f"{self.name}.bias", gathered(self.bias).flatten()


class GPT2Block(Layer):
    def __init__(self, config: Config, weights: Weights, layer: int, home: Home) -> None:
        name, width, inner = f"h.{layer}", config.n_embd, config.n_inner or 4 * config.n_embd
        head, lanes = width // config.n_head, math.gcd(inner, BLOCK)
        self.config = config
        # Attention itself divides by the root of the head's size.
        self.query_gain = 1.0 if config.scale_attn_weights else math.sqrt(head)
        self.query_gain /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.attention_norm = Gains(weights, f"{name}.ln_1", width, home)
        self.attention = QueryKeyValue(weights, f"{name}.attn.c_attn", width, home, head)
        self.output = Affine(weights, f"{name}.attn.c_proj", (width, width), home, 1, head)
        self.mlp_norm = Gains(weights, f"{name}.ln_2", width, home)
        self.up = Affine(weights, f"{name}.mlp.c_fc", (inner, width), home, 0, lanes)
        self.down = Affine(weights, f"{name}.mlp.c_proj", (width, inner), home, 1, lanes)

    @property
    def device(self) -> Home:
        home: Home = self.output.weight.device
        return home

    def __call__(self, x: Tensor, start: Size, cache: Cache | None) -> Tensor:
        config = self.config
        h = self.attention_norm(x.layernorm(eps=config.layer_norm_epsilon))
        q, k, v = (part.unflatten(-1, (config.n_head, -1)) for part in self.attention(h))
        x = x + self.output(attend(q if self.query_gain == 1 else q * self.query_gain, k, v, start, cache))
        h = self.up(self.mlp_norm(x.layernorm(eps=config.layer_norm_epsilon)))
        return x + self.down(h.gelu("none" if config.activation_function == "gelu" else "tanh"))


class GPT2(Decoder):
    def __init__(self, config: Config, weights: Weights, front: Home, homes: Sequence[Home]) -> None:
        self.vocabulary, self.context, self.heads = config.vocab_size, config.context, config.n_head
        self.cache_shape = config.n_head, config.n_embd // config.n_head
        self.eps = config.layer_norm_epsilon
        self.take_tables(weights, config.embedding, config.n_embd, front, config.tie_word_embeddings)
        self.positions = weights.take("wpe.weight", (config.n_positions, config.n_embd), front)
        self.blocks = [GPT2Block(config, weights, number, home) for number, home in enumerate(homes)]
        self.norm = Gains(weights, "ln_f", config.n_embd, front)

    def embed(self, tokens: Tensor, start: Size | Tensor) -> Tensor:
        if isinstance(start, Tensor):
            return self.embedding[tokens].float() + self.positions[start].unsqueeze(1)
        return self.embedding[tokens].float() + self.positions.narrow(0, start, tokens.shape[1])

    def logits(self, x: Tensor) -> Tensor:
        return self.project(Rows(self.norm(x.layernorm(eps=self.eps))))

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        yield from super().stored()
        yield f"{Config.prefix}wpe.weight", self.positions


FAMILIES = {"gpt2": Config}
