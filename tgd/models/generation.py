"""Generates tokens. Two graphs serve every prompt: one takes in a chunk of it, and one makes a token."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tgd.client.jit import jit
from tgd.client.tensor import Tensor
from tgd.compiler import UOp, Variable
from tgd.models.decoder import Decoder

CHUNK = 128  # the most tokens of a prompt in one replay
_LEAST_CHUNK = 64  # below this, reading and packing the weights costs more than using them
_USUAL_CONTEXT = 2048


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def check(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"the temperature has to be 0 or more, not {self.temperature}")
        if not self.temperature and (self.top_k, self.top_p) != (None, None):
            raise ValueError("top-k and top-p apply to sampling, which needs a temperature above 0")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top-k has to be 1 or more, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top-p has to be above 0 and at most 1, not {self.top_p}")

    def pick(self, logits: Tensor) -> Tensor:
        """A token for each row of logits, as (rows, 1), worked out on the device."""
        if not self.temperature:
            return logits.argmax(-1, keepdim=True)
        scaled = (logits - logits.max(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if self.top_k is None and self.top_p is None:
            return scaled.softmax(-1).multinomial()
        count = int(logits.shape[-1])
        best, tokens = scaled.topk(min(self.top_k or count, count))
        chances = best.softmax(-1)
        if self.top_p is not None:
            chances = (chances.cumsum(-1) - chances < self.top_p).where(chances, 0)
        return tokens.gather(-1, chances.multinomial())


def check_prompt(length: int, context: int) -> None:
    if not length:
        raise ValueError("the prompt is empty")
    if length > context:
        raise ValueError(f"the prompt has {length} tokens, and the model's context holds {context}")


def cache_capacity(positions: int, context: int) -> int:
    """Kernels are compiled for the cache's size, so that grows in few and large steps."""
    return min(context, max(_USUAL_CONTEXT, 1 << (positions - 1).bit_length()))


class Generator:
    """Holds a model's cache and its captured graphs, for one sequence at a time."""

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self._capacity = 0
        self._caches = model.new_caches(0)
        self._runs = 0

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        stop: Collection[int] = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Iterator[int]:
        """The tokens that follow the prompt, up to and including one in `stop`, or until the context is full."""
        sampling, model = Sampling(temperature, top_k, top_p), self.model
        sampling.check()
        check_prompt(len(prompt), model.context)
        if strange := [token for token in prompt if not 0 <= token < model.vocabulary]:
            raise ValueError(f"the prompt has token {strange[0]}, and the model's go up to {model.vocabulary - 1}")
        return self._tokens(prompt, min(max_tokens, model.context - len(prompt) + 1), stop, sampling)

    def warm_up(
        self,
        positions: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        tokens: int = 2,
    ) -> None:
        """Captures and builds all that a sequence of this length will need, so that its timing shows none of that.

        With one of `tokens`, it leaves out what only later tokens need.
        """
        self._reserve(positions - 1)
        for _ in self.generate([0], tokens, (), temperature, top_k, top_p):
            pass

    def _tokens(self, prompt: Sequence[int], count: int, stop: Collection[int], sampling: Sampling) -> Iterator[int]:
        if count < 1:
            return
        self._runs = run = self._runs + 1
        self._reserve(len(prompt) + count - 1)
        chunk = min(CHUNK, self._capacity)
        # With a few chunks on their way, each host of a pipeline works on one while the next has the one before.
        stages = len({block.device for block in self.model.blocks})
        step = chunk if stages == 1 else min(chunk, max(_LEAST_CHUNK, -(-len(prompt) // (2 * stages))))
        position, length = Variable("position", 0, self._capacity - 1), Variable("length", 1, chunk)
        for start in range(0, len(prompt), step):
            part = prompt[start : start + step]
            padded = Tensor(
                np.pad(np.array([part], np.int32), ((0, 0), (0, chunk - len(part)))), self.model.first_device
            )
            last = self._prefill(padded, position.bind(start), length.bind(len(part)))
        token = self._pick(last, sampling)
        for made in range(1, count + 1):
            if self._runs != run:
                raise RuntimeError("this Generator has started on another prompt, which overwrote its cache")
            # The next step is sent before this token is read, so the devices never wait for the client.
            following = self._step(token, position.bind(len(prompt) + made - 1), sampling) if made < count else token
            yield (value := int(token))
            if value in stop:
                return
            token = following

    def _reserve(self, positions: int) -> None:
        if (capacity := cache_capacity(positions, self.model.context)) > self._capacity:
            self._capacity, self._caches = capacity, self.model.new_caches(capacity)

    @jit
    def _prefill(self, padded: Tensor, start: UOp, length: UOp) -> Tensor:
        return self.model.hidden(padded[:, :length], start, self._caches)[:, length - 1].to(self.model.device)

    @jit
    def _pick(self, hidden: Tensor, sampling: Sampling) -> Tensor:
        return sampling.pick(self.model.logits(hidden).to(self.model.first_device))

    @jit
    def _step(self, token: Tensor, position: UOp, sampling: Sampling) -> Tensor:
        return self._pick(self.model.hidden(token, position, self._caches)[:, 0].to(self.model.device), sampling)
