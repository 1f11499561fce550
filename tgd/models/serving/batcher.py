"""Sends the scheduler's steps to the devices, and brings their tokens back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tgd.client.tensor import Tensor
from tgd.models.cache_size import devices_of
from tgd.models.kernels.paging import PAGE, Pages
from tgd.models.serving.graphs import Graphs, Tables
from tgd.models.serving.picking import Picker, rate
from tgd.models.serving.requests import Sequence, Token
from tgd.models.serving.scheduler import Scheduler, Step, lanes_of

_FAR_BEHIND = 1 << 30  # the lag of a row that only fills a batch


class _Sent(NamedTuple):
    step: Step
    result: Tensor  # the tokens. For a chunk that picks none, it is any result to wait for
    picker: Picker | None = None
    logits: Tensor | None = None


class Batcher:
    """Runs sequences on a model's graphs, starting with an empty cache. One thread at a time may use it."""

    def __init__(self, graphs: Graphs) -> None:
        self.scheduler = Scheduler(graphs.paged.shape, graphs.paged.size)
        self._graphs, self._model, self._size = graphs, graphs.paged.model, graphs.paged.size
        self.devices = devices_of(self._model)
        self._lanes = lanes_of(graphs.paged.shape, self._size)
        self._sent: deque[_Sent] = deque()
        self._latest: dict[int | None, _Sent] = {}  # by lane
        self._tables: dict[int | None, tuple[object, Tables]] = {}  # each lane's, and what they were made from

    @property
    def next_step(self) -> Step | None:
        """The one that `receive` will wait for."""
        return self._sent[0].step if self._sent else None

    def send(self) -> None:
        """Sends every step that can be sent, without waiting for any."""
        while step := self.scheduler.plan():
            self._sent.append(self._send_chunk(step) if step.lane is None else self._send_batch(step))

    def receive(self) -> list[tuple[Sequence, Token]]:
        """Waits for the oldest step."""
        step, result, _, logits = self._sent.popleft()
        values = result.numpy()
        tokens = values.ravel().tolist() if step.picks else []
        # All that can fail comes first: once a sequence has a token, its caller has to get it.
        ratings = {
            row: rate(logits, row, tokens[row], count)
            for row, sequence in enumerate(step.sequences)
            if logits is not None and (count := sequence.request.logprobs) is not None
        }
        made = [
            (step.sequences[row], Token(tokens[row], step.sequences[row].ending, *ratings.get(row, (None, ()))))
            for row in self.scheduler.finish(step, tokens)
        ]
        if not self._sent and not self.scheduler.running:
            self._latest.clear()
            self._tables.clear()
        return made

    def rehearsals(
        self, sequences: list[Sequence], is_cached: bool = False
    ) -> Iterator[tuple[str, Callable[[], Tensor]]]:
        """Work that captures all graphs for sequences with such settings, and leaves the cache's contents alone."""
        graphs, size = self._graphs, self._size

        def pick(logits: Tensor, best: Tensor) -> Tensor:
            for sequence in sequences:
                best = self._picker((sequence,), int(logits.shape[0])).pick(logits, best, [0])
            return best

        def first() -> Tensor:
            for pool in range(len(self.scheduler.pools)) if is_cached else ():
                graphs.copy(pool, 0, 0)
            return pick(*graphs.head(graphs.read(self._tokens([[0]], 1, size.chunk), 0, 1, 1, self._upload(1))))

        def later(rows: int) -> Tensor:
            return pick(*graphs.step(self._tokens([], rows, 1), 0, self._upload(rows), self._lanes > 1))

        yield "the prompt and the first token", first
        for rows in sorted({self._rows(count + 1) for count in range(-(-size.slots // self._lanes))}):
            yield "later tokens" if size.slots == 1 else f"batches of {rows}", partial(later, rows)

    def _send_chunk(self, step: Step) -> _Sent:
        [sequence], [start], graphs = step.sequences, step.starts, self._graphs
        for copy in step.copies:
            graphs.copy(*copy)
        padded = self._tokens([sequence.tokens[start : start + step.length]], 1, self._size.chunk)
        hidden = graphs.read(padded, start, step.length, sequence.prompt_length, self._tables_for(step, 1))
        if not step.picks:
            return _Sent(step, hidden)
        return self._pick(step, self._picker(step.sequences, 1), *graphs.head(hidden))

    def _send_batch(self, step: Step) -> _Sent:
        rows, last = self._rows(len(step.sequences)), self._latest.get(step.lane)
        before = step.sequences, tuple(start - 1 for start in step.starts)
        if last and last.picker and (last.step.sequences, last.step.starts) == before:
            tokens, picker = last.result, last.picker
        else:
            tokens = self._tokens([each.tokens[-1:] for each in step.sequences], rows, 1)
            picker = self._picker(step.sequences, rows)
        results = self._graphs.step(tokens, max(step.starts), self._tables_for(step, rows), self._lanes > 1)
        sent = self._latest[step.lane] = self._pick(step, picker, *results)
        return sent

    def _pick(self, step: Step, picker: Picker, logits: Tensor, best: Tensor) -> _Sent:
        tokens = picker.pick(logits, best, [start + step.length for start in step.starts])
        is_rated = any(sequence.request.logprobs is not None for sequence in step.sequences)
        return _Sent(step, tokens, picker, logits if is_rated else None)

    def _rows(self, count: int) -> int:
        """Batches come in few sizes, since each is captured by itself."""
        return min(1 << (count - 1).bit_length(), -(-self._size.slots // self._lanes))

    def _picker(self, sequences: tuple[Sequence, ...], rows: int) -> Picker:
        return Picker(self._graphs.picking, sequences, rows, self._model.vocabulary, self._model.first_device)

    def _tokens(self, parts: list[list[int]], rows: int, length: int) -> Tensor:
        padded = np.zeros((rows, length), np.int32)
        for row, part in zip(padded, parts):
            row[: len(part)] = part
        return Tensor(padded, self._model.first_device)

    def _tables_for(self, step: Step, rows: int) -> Tables:
        """A lane's tables are sent again only when one of its sequences has a new page, or its batch has changed."""
        last = max(step.starts)
        key = [(each.chain and each.chain.version, last - start) for each, start in zip(step.sequences, step.starts)]
        if (known := self._tables.get(step.lane)) is None or known[0] != key:
            known = self._tables[step.lane] = key, self._upload(rows, step)
        return known[1]

    def _upload(self, rows: int, step: Step | None = None) -> Tables:
        tables = np.zeros((len(self.scheduler.pools), rows, -(-self._size.context // PAGE)), np.int32)
        lags = np.full(rows, _FAR_BEHIND, np.int32)
        for row, sequence in enumerate(step.sequences if step else ()):
            assert step and sequence.chain
            lags[row] = max(step.starts) - step.starts[row]
            for table, pages in zip(tables, sequence.chain.pages):
                table[row, list(pages)] = [page.number for page in pages.values()]
        return [Pages(Tensor(tables[pool], home), Tensor(lags, home)) for pool, home in self._graphs.paged.places]
