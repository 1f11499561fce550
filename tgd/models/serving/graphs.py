"""A model's paged KV cache on its devices, and the captured graphs that use it.

Positions are variables and pages are tensors, so a graph is captured once for each size of batch, and never again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from tgd.client.cluster.events.spans import spanned
from tgd.client.jit import Sealed, jit
from tgd.client.tensor import Tensor
from tgd.compiler import UOp, Variable
from tgd.models.cache_size import CacheSize, windows_of
from tgd.models.decoder import Cache, Decoder
from tgd.models.kernels.paging import PAGE, Pages, copy_page
from tgd.models.layers.low_rank import inference
from tgd.models.sampling import likeliest
from tgd.models.serving.picking import PickingGraphs
from tgd.models.serving.scheduler import Shape

Tables: TypeAlias = list[Pages]  # for each of a PagedModel's `places`


class PagedModel(Sealed):
    def __init__(self, model: Decoder, size: CacheSize) -> None:
        self.model, self.size = model, size
        windows, homes = windows_of(model), [block.device for block in model.blocks]
        self.shape = Shape(tuple(dict.fromkeys(windows)), len(set(homes)), model.short_context, model.recomputes_at)
        self._places = [(self.shape.windows.index(window), home) for window, home in zip(windows, homes)]
        self.places = list(dict.fromkeys(self._places))  # each pool of pages, with each home that has a part of it
        self._caches = [model._new_cache(home, PAGE, size.pages(window) + 1) for window, home in zip(windows, homes)]

    def caches(self, tables: Tables, prompt_length: UOp | int | None) -> list[Cache]:
        own = [tables[self.places.index(place)] for place in self._places]
        return [replace(cache, pages=pages, prompt_length=prompt_length) for cache, pages in zip(self._caches, own)]

    def pool(self, number: int) -> list[Cache]:
        return [cache for cache, (pool, _) in zip(self._caches, self._places) if pool == number]


class Graphs:
    """They are freed, on the hosts too, together with this object."""

    def __init__(self, model: Decoder, size: CacheSize) -> None:
        self.paged = paged = PagedModel(model, size)
        self.picking = PickingGraphs()
        self._start = Variable("position", 0, size.context - 1)
        self._length, self._total = Variable("length", 1, size.chunk), Variable("total", 1, size.context)
        self._read, self._copy = (_captured(each, paged, "prompt") for each in (_read, _copy))
        self._body, self._step, self.head = (_captured(each, paged, "token") for each in (_body, _step, _head))

    def read(self, padded: Tensor, start: int, length: int, prompt_length: int, tables: Tables) -> Tensor:
        """A chunk of a prompt, as (1, chunk). Returns the last block's output for its last token."""
        total = self._total.bind(prompt_length) if self.paged.model.short_context else None
        hidden: Tensor = self._read(padded, self._start.bind(start), self._length.bind(length), total, tables)
        return hidden

    def step(self, tokens: Tensor, start: int, tables: Tables, is_split: bool) -> tuple[Tensor, Tensor]:
        """A token of each sequence, as (rows, 1). Returns what `head` does: the logits, and the likeliest tokens.

        A graph's replays share its temporaries, so each waits for the one before. With the way back to the first stage
        in a graph of its own, that stage is free for another lane meanwhile.
        """
        inputs = tokens, self._start.bind(start), tables
        logits, best = self.head(self._body(*inputs)) if is_split else self._step(*inputs)
        return logits, best

    def copy(self, pool: int, source: int, target: int) -> None:
        last = self.paged.size.pages(self.paged.shape.windows[pool])
        self._copy(pool, Variable("source", 0, last).bind(source), Variable("target", 0, last).bind(target))


def _captured(function: Callable[..., Any], paged: PagedModel, mark: str) -> Callable[..., Any]:
    """jit does not look into a sealed object, so an argument tells it of a new adapter."""

    @jit
    @functools.wraps(function)
    def graph(paged: PagedModel, has_adapter: bool, *args: object) -> Any:
        with inference():
            return function(paged, *args)

    return spanned(mark=mark)(lambda *args: graph(paged, paged.model.adapter_notes is not None, *args))


def _read(paged: PagedModel, padded: Tensor, start: UOp, length: UOp, total: UOp | None, tables: Tables) -> Tensor:
    model = paged.model
    return model.hidden(padded[:, :length], start, paged.caches(tables, total))[:, length - 1]


def _body(paged: PagedModel, tokens: Tensor, start: UOp, tables: Tables) -> Tensor:
    return paged.model.hidden(tokens, start, paged.caches(tables, 0))[:, 0]


def _head(paged: PagedModel, hidden: Tensor) -> tuple[Tensor, Tensor]:
    logits = paged.model.logits(hidden.to(paged.model.device)).to(paged.model.first_device).float().contiguous()
    return logits, likeliest(logits)


def _step(paged: PagedModel, tokens: Tensor, start: UOp, tables: Tables) -> tuple[Tensor, Tensor]:
    return _head(paged, _body(paged, tokens, start, tables))


def _copy(paged: PagedModel, pool: int, source: UOp, target: UOp) -> None:
    for cache in paged.pool(pool):
        stored = cache.keys, cache.values
        for old, new in zip(stored, copy_page(stored, source, target)):
            old.replace(new)
