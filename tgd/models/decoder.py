"""What decoder-only transformers share: a pipeline of blocks over devices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import Size
from tgd.models.attention import Cache, attend
from tgd.models.matrices import Matrix, prompt_type
from tgd.models.weights import Home, place

__all__ = ["Block", "Cache", "Decoder", "attend"]


class Block(Protocol):
    @property
    def device(self) -> Home: ...

    def __call__(self, x: Tensor, start: Size, cache: Cache | None) -> Tensor: ...


class Decoder(ABC):
    """A language model. Each part runs where its weights are, so moving or sharding those is all that it takes.

    The embedding and the output layer are in one place. Tied weights are then stored once, and a sampled token is
    already where the next step needs it.
    """

    embedding: Matrix
    blocks: Sequence[Block]
    vocabulary: int
    context: int  # the most positions that it was trained for
    heads: int
    cache_shape: tuple[int, int]  # the heads of keys and values, and their size
    generation_config: Mapping[str, Any] = MappingProxyType({})  # what its generation_config.json holds

    @property
    def device(self) -> Home:
        """The device of the embedding and the output layer, or their devices if they are sharded."""
        home: Home = self.embedding.device
        return home

    @property
    def first_device(self) -> Device:
        """That device, or the first of them."""
        return self.device[0] if isinstance(self.device, tuple) else self.device

    @abstractmethod
    def embed(self, tokens: Tensor, start: Size) -> Tensor:
        """The first block's input for tokens, the first of which is at position `start`."""

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor:
        """From the last block's output."""

    def hidden(self, tokens: Tensor, start: Size = 0, caches: Sequence[Cache] | None = None) -> Tensor:
        """The last block's output for tokens of (batch, length), the first of which is at position `start`."""
        if tokens.ndim != 2:
            raise ValueError(f"tokens have the shape (batch, length), not {tokens.shape}")
        x = self.embed(tokens.to(self.device), start)
        for number, block in enumerate(self.blocks):
            x = block(x.to(block.device), start, caches[number] if caches else None)
        return x

    def __call__(self, tokens: Tensor, start: Size = 0, caches: Sequence[Cache] | None = None) -> Tensor:
        """The logits of the next token at each position, as (batch, length, vocabulary)."""
        return self.logits(self.hidden(tokens, start, caches).to(self.device))

    def new_caches(self, capacity: int, batch: int = 1) -> list[Cache]:
        """An empty KV cache for each block, on its device, with room for `capacity` positions."""
        shape = (batch, self.cache_shape[0], capacity, self.cache_shape[1])

        def new_cache(home: Home) -> Cache:
            keys, values = (place(Tensor.empty(shape, device=home), home, 1) for _ in "kv")
            return Cache(keys, values, prompt_type(self.embedding, home))

        return [new_cache(block.device) for block in self.blocks]
