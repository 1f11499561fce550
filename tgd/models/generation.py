"""Generates tokens for one sequence at a time, in the caller's thread."""

from __future__ import annotations

import threading
from collections import abc
from contextlib import contextmanager
from typing import Any

from tgd.client.lazy.seeds import random_state
from tgd.models.cache_size import CHUNK, cache_capacity, fit_cache, free_bytes
from tgd.models.decoder import Decoder
from tgd.models.progress import Report, silent
from tgd.models.sampling import Sampling
from tgd.models.serving.batcher import Batcher
from tgd.models.serving.graphs import Graphs
from tgd.models.serving.requests import Request, Sequence, check_prompt

__all__ = ["CHUNK", "Generator", "Sampling", "cache_capacity", "check_prompt"]

_SHARE = 1 / 8  # of the free memory, that a cache may take so that longer sequences need no new one


class Generator:
    """Holds a model's cache and its captured graphs, for one sequence at a time.

    A sequence that another has interrupted, from any thread, raises RuntimeError. Generators can share a model.
    `generation_config` takes the place of the model's generation_config.json.
    """

    def __init__(self, model: Decoder, generation_config: abc.Mapping[str, Any] | None = None) -> None:
        self.model = model
        self._settings = model.generation_config if generation_config is None else generation_config
        self._graphs: Graphs | None = None
        self._owner: Sequence | None = None  # of the cache
        self._lock = threading.RLock()
        self._is_sending = False

    def generate(
        self,
        prompt: abc.Sequence[int],
        max_tokens: int,
        stop: abc.Collection[int] = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        report: Report | None = None,
    ) -> abc.Iterator[int]:
        """The tokens that follow the prompt, up to and including one in `stop`, or until the context is full.

        It applies the model's penalties, and is greedy without a temperature. `report` follows a long prompt.
        """
        seed = random_state().next_key() if temperature else 0
        request = Request(prompt, max_tokens, stop, Sampling(temperature, top_k, top_p), seed)
        return self._tokens(self._sequence(request), report or silent)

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
        sequence = self._sequence(Request([0], tokens, (), Sampling(temperature, top_k, top_p)))
        with self._turn():
            rehearsals = list(self._start(sequence, positions - 1).rehearsals([sequence]))[: max(tokens, 1)]
            for done, (name, rehearse) in enumerate(rehearsals):
                report(f"compiling kernels for {name}", done, len(rehearsals) + 1)
                result = rehearse()
        report("building kernels on the hosts", len(rehearsals), len(rehearsals) + 1)
        result.numpy()

    def _sequence(self, request: Request) -> Sequence:
        return Sequence(request, self._settings, self.model.vocabulary, self.model.context)

    def _tokens(self, sequence: Sequence, report: Report) -> abc.Iterator[int]:
        if sequence.ending:
            return
        with self._turn():
            batcher = self._start(sequence, sequence.limit - 1)
            batcher.scheduler.add(sequence)
        while not sequence.ending:
            with self._turn():
                if self._owner is not sequence:
                    raise RuntimeError(
                        "this Generator has started on another prompt, which overwrote its cache: "
                        "give each thread a Generator of its own"
                    )
                batcher.send()
            if (step := batcher.next_step) and len(sequence.tokens) == sequence.given > step.length:
                report("reading the prompt", step.starts[0], sequence.given)
            for _, token in batcher.receive():
                yield token.id

    @contextmanager
    def _turn(self) -> abc.Iterator[None]:
        """Work on the cache is sent by one caller at a time. Its results can be waited for without a turn."""
        with self._lock:
            if self._is_sending:
                raise RuntimeError("this Generator is in the middle of a step, so a signal handler needs its own")
            try:
                self._is_sending = True
                yield
            finally:
                self._is_sending = False

    def _start(self, sequence: Sequence, positions: int) -> Batcher:
        """Nothing is kept from earlier sequences, since the weights may have been trained in between."""
        self._owner, model = sequence, self.model
        needed = cache_capacity(positions, model.context)
        if self._graphs is None or self._graphs.paged.size.context < needed:
            self._graphs = None
            rooms = {device: _SHARE * free for device, free in free_bytes(model).items()}
            self._graphs = Graphs(model, fit_cache(model, needed, model.context, 1, rooms))
        return Batcher(self._graphs)
