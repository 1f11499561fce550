"""GPT-2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Size
from tgd.models.decoder import Cache, Decoder, attend, share_out
from tgd.models.weights import Weights
from tgd.runtime.errors import FormatError

Count = Annotated[int, Meta(gt=0)]


class Config(Struct):
    vocab_size: Count
    n_embd: Count
    n_head: Count
    n_layer: Count
    n_positions: Count = 1024
    n_inner: Count | None = None
    layer_norm_epsilon: float = 1e-5
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu"] = "gelu_new"
    tie_word_embeddings: bool = True
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False

    @property
    def context(self) -> int:
        return self.n_positions


class Affine:
    """GPT-2 stores a matrix as (inputs, outputs), and has a bias everywhere."""

    def __init__(self, weights: Weights, name: str, shape: tuple[int, ...], device: Device) -> None:
        self.weight = weights.take(f"{name}.weight", shape, device)
        self.bias = weights.take(f"{name}.bias", shape[-1:], device)

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight, self.bias)


class GPT2Block:
    def __init__(self, config: Config, weights: Weights, name: str, device: Device) -> None:
        width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        self.device = device
        self.config = config
        self.attention_norm = Affine(weights, f"{name}.ln_1", (width,), device)
        self.attention = Affine(weights, f"{name}.attn.c_attn", (width, 3 * width), device)
        self.output = Affine(weights, f"{name}.attn.c_proj", (width, width), device)
        self.mlp_norm = Affine(weights, f"{name}.ln_2", (width,), device)
        self.up = Affine(weights, f"{name}.mlp.c_fc", (width, inner), device)
        self.down = Affine(weights, f"{name}.mlp.c_proj", (inner, width), device)

    def __call__(self, x: Tensor, start: Size, cache: Cache | None) -> Tensor:
        config = self.config
        h = self.attention(self.attention_norm(x.layernorm(eps=config.layer_norm_epsilon)))
        q, k, v = (part.unflatten(-1, (config.n_head, -1)) for part in h.chunk(3, -1))
        x = x + self.output(attend(q, k, v, start, cache))
        h = self.up(self.mlp_norm(x.layernorm(eps=config.layer_norm_epsilon)))
        return x + self.down(h.gelu("none" if config.activation_function == "gelu" else "tanh"))


class GPT2(Decoder):
    def __init__(self, config: Config, weights: Weights, devices: Sequence[Device]) -> None:
        if config.n_embd % config.n_head:
            raise FormatError("the model's config.json is not usable: its heads do not divide evenly")
        self.device = first = devices[0]
        self.vocabulary, self.context = config.vocab_size, config.n_positions
        self.cache_shape = config.n_head, config.n_embd // config.n_head
        self.eps = config.layer_norm_epsilon
        table = (config.vocab_size, config.n_embd)
        self.embedding = weights.take("wte.weight", table, first)
        self.positions = weights.take("wpe.weight", (config.n_positions, config.n_embd), first)
        homes = share_out(config.n_layer, devices)
        self.blocks = [GPT2Block(config, weights, f"h.{number}", home) for number, home in enumerate(homes)]
        self.norm = Affine(weights, "ln_f", (config.n_embd,), first)
        self.head = self.embedding if config.tie_word_embeddings else weights.take("lm_head.weight", table, first)

    def embed(self, tokens: Tensor, start: Size) -> Tensor:
        return self.embedding[tokens].float() + self.positions.narrow(0, start, tokens.shape[1])

    def logits(self, x: Tensor) -> Tensor:
        return self.norm(x.layernorm(eps=self.eps)) @ self.head.T
