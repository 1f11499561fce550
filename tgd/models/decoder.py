"""What decoder-only transformers share: a pipeline of blocks over devices, and attention with a cache."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Size
from tgd.models.weights import Home, Matrix, place


@dataclass
class Cache:
    """One block's keys and values so far, each (batch, heads, capacity, head size)."""

    keys: Tensor
    values: Tensor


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

    @property
    def device(self) -> Home:
        home: Home = self.embedding.device
        return home

    @property
    def first_device(self) -> Device:
        return self.device[0] if isinstance(self.device, tuple) else self.device

    @abstractmethod
    def embed(self, tokens: Tensor, start: Size) -> Tensor: ...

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
        shape = (batch, self.cache_shape[0], capacity, self.cache_shape[1])
        return [Cache(*(place(Tensor.empty(shape, device=b.device), b.device, 1) for _ in "kv")) for b in self.blocks]


def attend(q: Tensor, k: Tensor, v: Tensor, start: Size, cache: Cache | None, window: int | None = None) -> Tensor:
    """Causal attention over (batch, length, heads, head size). Query heads may share key heads."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    batch, heads, length, size = q.shape
    end = start + length
    if cache:
        cache.keys[:, :, start:end] = k
        cache.values[:, :, start:end] = v
        k, v = cache.keys[:, :, :end], cache.values[:, :, :end]
    scores = q.reshape(batch, k.shape[1], -1, length, size) @ k.unsqueeze(2).transpose(-1, -2) / math.sqrt(int(size))
    if length != 1 or window:
        age = Tensor.arange(start, end, device=q.device).unsqueeze(1) - Tensor.arange(
            end - k.shape[2], end, device=q.device
        )
        scores = ((age >= 0) & (age < window) if window else age >= 0).where(scores, -math.inf)
    mixed = scores.softmax(-1) @ v.unsqueeze(2)
    return mixed.reshape(batch, heads, length, size).transpose(1, 2).flatten(2)
