"""Generates tokens. Two graphs serve every prompt: one takes in a chunk of it, and one makes a token."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tgd.client.cluster.events.spans import spanned
from tgd.client.jit import Sealed, jit
from tgd.client.tensor import Tensor
from tgd.compiler import UOp, Variable
from tgd.compiler.kernel.matmuls import library_types
from tgd.models.decoder import Decoder
from tgd.models.layers.low_rank import inference
from tgd.models.penalties import GenerationConfig, Penalties
from tgd.models.progress import Report, silent
from tgd.models.sampling import Sampling

__all__ = ["CHUNK", "Generator", "Sampling", "cache_capacity", "check_prompt"]

CHUNK = 128  # the most tokens of a prompt in one replay. A library for products wants more
_LARGEST_CHUNK, _BYTES_PER_TOKEN = 1024, 1 << 25
_LEAST_CHUNK = 64  # below this, reading and packing the weights costs more than using them
_USUAL_CONTEXT = 2048


def check_prompt(length: int, context: int) -> None:
    if not length:
        raise ValueError("the prompt is empty")
    if length > context:
        raise ValueError(f"the prompt has {length} tokens, and the model's context holds {context}")


def chunk_size(model: Decoder) -> int:
    homes = {block.device for block in model.blocks}
    infos = [device.info for home in homes for device in (home if isinstance(home, tuple) else (home,))]
    room = min(info.memory_total // _BYTES_PER_TOKEN if library_types(info.target) else 0 for info in infos)
    return min(max(room - room % CHUNK, CHUNK), _LARGEST_CHUNK)


def cache_capacity(positions: int, context: int) -> int:
    """Kernels are compiled for the cache's size, so that grows in few and large steps."""
    return min(context, max(_USUAL_CONTEXT, 1 << (positions - 1).bit_length()))


@dataclass
class _Run:
    """One call's sequence, and how it is to go on."""

    tokens: list[int]  # the prompt's, and those that have been read since
    given: int  # how many are the prompt's
    limit: int  # the most that there may be
    sampling: Sampling
    config: GenerationConfig
    has_changes: bool  # that the client works out for each token
    seen: Tensor | None = None


def _captured(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Jits a method of Generator. jit does not look into a sealed object, so an argument tells it of a new adapter."""

    @jit
    @functools.wraps(method)
    def graph(generator: Generator, has_adapter: bool, *args: object) -> Tensor:
        with inference():
            return method(generator, *args)

    @functools.wraps(method)
    def call(generator: Generator, *args: object) -> Tensor:
        return graph(generator, generator.model.adapter_notes is not None, *args)

    return call


class Generator(Sealed):
    """Holds a model's cache and its captured graphs, for one sequence at a time.

    A sequence that another has interrupted, from any thread, raises RuntimeError. Generators can share a model.
    `generation_config` takes the place of the model's generation_config.json.
    """

    def __init__(self, model: Decoder, generation_config: Mapping[str, Any] | None = None) -> None:
        self.model = model
        self._settings = model.generation_config if generation_config is None else generation_config
        self._capacity = 0
        self._caches = model.new_caches(0)
        self._owner: _Run | None = None  # of the cache
        self._lock = threading.RLock()
        self._is_sending = False

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        stop: Collection[int] = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        report: Report | None = None,
    ) -> Iterator[int]:
        """The tokens that follow the prompt, up to and including one in `stop`, or until the context is full.

        It applies the model's penalties, and is greedy without a temperature. `report` follows a long prompt.
        """
        return self._tokens(self._new_run(prompt, max_tokens, Sampling(temperature, top_k, top_p)), stop, report)

    def warm_up(
        self,
        positions: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        tokens: int = 2,
        report: Report = silent,
    ) -> None:
        """Captures and builds all that a sequence of this length will need, so that its timing shows none of that.

        With one of `tokens`, it leaves out what only later tokens need.
        """
        run = self._new_run([0], tokens, Sampling(temperature, top_k, top_p))
        steps = 4 if (goes_on := min(tokens, self.model.context) > 1) else 3
        with self._turn():
            report("compiling kernels for the prompt", 0, steps)
            [(_, hidden)] = self._start(run, positions - 1)
            report("compiling kernels for the first token", 1, steps)
            token = self._pick(hidden, run.sampling, self._penalties(run))
            if goes_on:
                report("compiling kernels for later tokens", 2, steps)
                token = self._step(token, self._position.bind(1), run.sampling, self._penalties(run))
        report("building kernels on the hosts", steps - 1, steps)
        int(token)

    def _new_run(self, prompt: Sequence[int], max_tokens: int, sampling: Sampling) -> _Run:
        model = self.model
        sampling.check()
        config = GenerationConfig.read(self._settings, model.vocabulary, bool(sampling.temperature))
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise TypeError(
                f"the prompt is a list of tokens, not {prompt!r:.60}: tokenizer.encode makes one from text or messages"
            ) from None
        check_prompt(len(tokens), model.context)
        if strange := [token for token in tokens if not 0 <= token < model.vocabulary]:
            raise ValueError(f"the prompt has token {strange[0]}, and the model's go up to {model.vocabulary - 1}")
        limit = min(len(tokens) + max_tokens, model.context + 1)
        return _Run(tokens, len(tokens), limit, config.sampling(sampling), config, config.has_changes)

    def _tokens(self, run: _Run, stop: Collection[int], report: Report | None) -> Iterator[int]:
        if run.limit <= run.given:
            return
        with self._turn():
            chunks = self._start(run, run.limit - 1)
            token = self._pick(chunks[-1][1], run.sampling, self._penalties(run))
        if report and len(chunks) > 1:
            for done, (_, hidden) in zip([0, *(end for end, _ in chunks)], chunks):
                report("reading the prompt", done, run.given)
                hidden.numpy()
        del chunks
        for position in range(run.given, run.limit):
            goes_on = position + 1 < run.limit
            # If it can be, the next step is sent before this token is read, so the devices never wait for the client.
            is_ahead = goes_on and not run.has_changes and position != self.model.recomputes_at
            following = self._advance(run, token, position) if is_ahead else None
            run.tokens.append(value := int(token))
            yield value
            if value in stop or not goes_on:
                return
            token = self._advance(run, token, position) if following is None else following

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Work on the cache is sent by one caller at a time. Its results can be waited for without a turn."""
        with self._lock:
            if self._is_sending:
                raise RuntimeError("this Generator is in the middle of a step, so a signal handler needs its own")
            try:
                self._is_sending = True
                yield
            finally:
                self._is_sending = False

    def _start(self, run: _Run, positions: int) -> list[tuple[int, Tensor]]:
        """Sends the tokens so far. For each chunk, it gives where that ends and the model's output there."""
        self._owner, model = run, self.model
        if (capacity := cache_capacity(positions, model.context)) > self._capacity:
            self._caches = model.new_caches(capacity, chunk=chunk_size(model))
            self._position, self._capacity = Variable("position", 0, capacity - 1), capacity
        if run.config.repetition_penalty != 1:
            run.seen = Tensor(np.bincount(run.tokens, minlength=model.vocabulary)[None] > 0, model.first_device)
        chunk, count = min(chunk_size(model), self._capacity), len(run.tokens)
        # With a few chunks on their way, each host of a pipeline works on one while the next has the one before.
        stages = len({block.device for block in model.blocks})
        step = chunk if stages == 1 else min(chunk, max(_LEAST_CHUNK, -(-count // (2 * stages))))
        length, outputs = Variable("length", 1, chunk), []
        total = Variable("total", 1, self._capacity).bind(count) if model.short_context else None
        for start in range(0, count, step):
            part = run.tokens[start : start + step]
            padded = Tensor(np.pad(np.array([part], np.int32), ((0, 0), (0, chunk - len(part)))), model.first_device)
            hidden = self._prefill(padded, self._position.bind(start), length.bind(len(part)), total)
            outputs.append((start + len(part), hidden))
        return outputs

    def _advance(self, run: _Run, token: Tensor, position: int) -> Tensor:
        with self._turn():
            if self._owner is not run:
                raise RuntimeError(
                    "this Generator has started on another prompt, which overwrote its cache: "
                    "give each thread a Generator of its own"
                )
            if position == self.model.recomputes_at:
                return self._pick(self._start(run, run.limit - 1)[-1][1], run.sampling, self._penalties(run))
            return self._step(token, self._position.bind(position), run.sampling, self._penalties(run))

    def _penalties(self, run: _Run) -> Penalties | None:
        config, model = run.config, self.model
        if not run.has_changes:
            return None if run.seen is None else Penalties(config.repetition_penalty, run.seen)
        changes = Tensor(config.changes(run.tokens, run.given, run.limit, model.vocabulary), model.first_device)
        return Penalties(config.repetition_penalty, run.seen, changes)

    @spanned(mark="prompt")
    @_captured
    def _prefill(self, padded: Tensor, start: UOp, length: UOp, total: UOp | None) -> Tensor:
        caches = [replace(cache, prompt_length=total) for cache in self._caches]
        return self.model.hidden(padded[:, :length], start, caches)[:, length - 1].to(self.model.device)

    @spanned(mark="token")
    @_captured
    def _pick(self, hidden: Tensor, sampling: Sampling, penalties: Penalties | None) -> Tensor:
        logits = self.model.logits(hidden).to(self.model.first_device)
        if penalties is None:
            return sampling.pick(logits)
        token = sampling.pick(penalties.apply(logits))
        penalties.note(token)
        return token

    @spanned(mark="token")
    @_captured
    def _step(self, token: Tensor, position: UOp, sampling: Sampling, penalties: Penalties | None) -> Tensor:
        hidden = self.model.hidden(token, position, self._caches)[:, 0].to(self.model.device)
        return self._pick(hidden, sampling, penalties)
