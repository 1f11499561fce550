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


@dataclass
class Cache:
    """One block's keys and values so far, each (batch, heads, capacity, head size)."""

    keys: Tensor
    values: Tensor


class Block(Protocol):
    device: Device

    def __call__(self, x: Tensor, start: Size, cache: Cache | None) -> Tensor: ...


class Decoder(ABC):
    """A language model. Its blocks are shared out over the devices in order.

    The embedding and the output layer are both on the first device. Tied weights are then stored once, and a
    sampled token is already where the next step needs it.
    """

    blocks: Sequence[Block]
    device: Device
    vocabulary: int
    context: int  # the most positions that it was trained for
    cache_shape: tuple[int, int]  # heads, and their size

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
        return [Cache(*(Tensor.empty(shape, device=block.device) for _ in "kv")) for block in self.blocks]


def share_out(count: int, devices: Sequence[Device]) -> list[Device]:
    """A device for each of so many blocks. Any odd ones go last, since the first device has the embedding too."""
    return [devices[((2 * block + 1) * len(devices)) // (2 * count)] for block in range(count)]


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
