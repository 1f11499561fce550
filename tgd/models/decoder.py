"""What decoder-only transformers share: a pipeline of blocks over devices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import Size
from tgd.models.attention import Cache, attend
from tgd.models.layers.linear import Layer, Projection
from tgd.models.matrices import Matrix, Rows, prompt_type
from tgd.models.weights import HEAD, Home, Weights, place

__all__ = ["Block", "Cache", "Decoder", "attend"]


class Block(Protocol):
    @property
    def device(self) -> Home: ...

    def __call__(self, x: Tensor, start: Size, cache: Cache | None) -> Tensor: ...


class Origin(NamedTuple):
    """Where a model was loaded from."""

    name: str  # on the Hub, or an absolute path
    config: Mapping[str, Any]  # what its config.json held then


class AdapterNotes(NamedTuple):
    """What it takes to save a model's adapter, besides the terms that its linear layers hold."""

    config: dict[str, Any]  # for adapter_config.json
    weights: list[str]  # the whole ones that came with it, by their names in PEFT


class Decoder(Layer, ABC):
    """A language model. Each part runs where its weights are, so moving or sharding those is all that it takes.

    The embedding and the output layer are in one place. Tied weights are then stored once, and a sampled token is
    already where the next step needs it.
    """

    embedding: Matrix
    head: Matrix
    blocks: Sequence[Block]
    vocabulary: int
    context: int  # the most positions that it was trained for
    heads: int
    cache_shape: tuple[int, int]  # the heads of keys and values, and their size
    windows: Sequence[int | None] = ()  # how many positions each block looks at, if any does not look at all
    short_context: int | None = None  # a longer sequence has other rotary frequencies throughout
    recomputes_at: int | None = None  # the position at which a growing sequence's cache is computed anew for them
    generation_config: Mapping[str, Any] = MappingProxyType({})  # what its generation_config.json holds
    origin: Origin
    adapter_notes: AdapterNotes | None = None

    @property
    def device(self) -> Home:
        """The device of the embedding and the output layer, or their devices if they are sharded."""
        home: Home = self.embedding.device
        return home

    @property
    def first_device(self) -> Device:
        """That device, or the first of them."""
        return self.device[0] if isinstance(self.device, tuple) else self.device

    def take_tables(self, weights: Weights, name: str, width: int, home: Home, is_tied: bool) -> None:
        """The embedding, which has this name, and the output layer."""
        shape = self.vocabulary, width
        self.embedding, self.head = weights.tables(name, shape, home, is_tied)
        self._embedding_name = weights.prefix + name
        self.lm_head = Projection("lm_head", shape, home, axis=0)

    def linears(self) -> dict[str, Projection]:
        """Its linear layers, by their modules' names in transformers."""
        return {part.name: part for part in self.parts() if isinstance(part, Projection)}

    def stored_weights(self) -> Iterator[tuple[str, Matrix]]:
        """Each weight once, as a checkpoint of transformers has it. A packed one is (outputs, inputs)."""
        for part in self.parts():
            yield from part.stored()

    def stored(self) -> Iterator[tuple[str, Matrix]]:
        yield self._embedding_name, self.embedding
        if self.head is not self.embedding:
            yield HEAD, self.head

    def project(self, x: Rows) -> Tensor:
        """Through the output layer."""
        return self.lm_head.adapted(x.times(self.head), x)

    @abstractmethod
    def embed(self, tokens: Tensor, start: Size | Tensor) -> Tensor:
        """The first block's input for tokens from position `start` on. A tensor gives that of each row's one token."""

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor:
        """From the last block's output."""

    def hidden(self, tokens: Tensor, start: Size = 0, caches: Sequence[Cache] | None = None) -> Tensor:
        """The last block's output for tokens of (batch, length), the first of which is at position `start`."""
        if tokens.ndim != 2:
            raise ValueError(f"tokens have the shape (batch, length), not {tokens.shape}")
        starts = caches[0].starts(start) if caches else start
        x = self.embed(tokens.to(self.device), starts.to(self.device) if isinstance(starts, Tensor) else starts)
        for number, block in enumerate(self.blocks):
            x = block(x.to(block.device), start, caches[number] if caches else None)
        return x

    def __call__(self, tokens: Tensor, start: Size = 0, caches: Sequence[Cache] | None = None) -> Tensor:
        """The logits of the next token at each position, as (batch, length, vocabulary)."""
        return self.logits(self.hidden(tokens, start, caches).to(self.device))

    def new_caches(self, capacity: int, batch: int = 1) -> list[Cache]:
        """An empty KV cache for each block, on its device, with room for `capacity` positions."""
        return [self._new_cache(block.device, capacity, batch) for block in self.blocks]

    def _new_cache(self, home: Home, capacity: int, batch: int) -> Cache:
        shape = batch, self.cache_shape[0], capacity, self.cache_shape[1]
        keys, values = (place(Tensor.empty(shape, device=home), home, 1) for _ in "kv")
        return Cache(keys, values, prompt_type(self.embedding, home))
