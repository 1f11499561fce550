"""A KV cache in pages: where the kernels find a position, and the kernels that fill and copy pages.

Keys and values are each (pages, heads, PAGE, head size). A table lists each sequence's pages in order.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import KernelInfo
from tgd.compiler.ir.uop import Size, UOp
from tgd.models.kernels.writing import Ranges, at, within

PAGE = 64  # positions


class Pages(NamedTuple):
    """The sequences of one call. Their lags stay the same while they advance together, so no step has to send them."""

    table: Tensor  # (sequences, pages), of int32
    lags: Tensor  # (sequences,): how many positions each is behind the call's `start`

    def starts(self, start: Size) -> Tensor:
        """The position of each sequence's first new token. A row that only fills the batch stays at 0."""
        return (Tensor.arange(start, start + 1, device=self.lags.device) - self.lags).maximum(0)


class Lookup(NamedTuple):
    """One sequence, as a kernel sees it: in its own row of a plain cache, or in the pages of a table."""

    row: UOp
    start: UOp
    table: UOp | None = None
    pages: int = 0  # in the cache

    @staticmethod
    def of(row: UOp, start: UOp, pages: Sequence[UOp], cache: UOp | None = None) -> Lookup:
        """`pages` is a kernel's view of Pages, or nothing."""
        if not pages:
            return Lookup(row, start)
        own = (start - within(at(pages[1], row), start.hi)).maximum(0)
        return Lookup(row, own, pages[0], 0 if cache is None else int(cache.shape[0]))

    def in_page(self, head: UOp, page: UOp, offset: UOp) -> tuple[UOp, UOp, UOp]:
        """The first three indices of a position that is given by the sequence's page, and its place in that."""
        if self.table is None:
            return self.row, head, page * PAGE + offset
        number = at(self.table, self.row, page.minimum(int(self.table.shape[1]) - 1))
        return within(number, self.pages - 1), head, offset

    def place(self, head: UOp, position: UOp) -> tuple[UOp, UOp, UOp]:
        if self.table is None:
            return self.row, head, position
        return self.in_page(head, position // PAGE, position % PAGE)


def enter(cache: Sequence[Tensor], new: Sequence[Tensor], start: UOp, pages: Pages) -> list[Tensor]:
    """The keys and the values with new ones, which are (sequences, length, heads, head size)."""
    return Tensor.custom_kernel(*cache, *new, *pages, fxn=functools.partial(_enter, start=start))[:2]


def copy_page(cache: Sequence[Tensor], source: UOp, target: UOp) -> list[Tensor]:
    return Tensor.custom_kernel(*cache, fxn=functools.partial(_copy, source=source, target=target))


@functools.lru_cache(16)
def _enter(keys: UOp, values: UOp, k: UOp, v: UOp, *pages: UOp, start: UOp) -> UOp:
    row, token, head, feature = grid = Ranges().grid(*k.shape)
    lookup = Lookup.of(row, start, pages, keys)
    place = *lookup.place(head, lookup.start + token), feature
    stores = (at(stored, *place).store(at(new, *grid)) for stored, new in ((keys, k), (values, v)))
    return UOp.group(*stores).end(*grid).sink(KernelInfo("enter_cache"))


@functools.lru_cache(16)
def _copy(keys: UOp, values: UOp, *, source: UOp, target: UOp) -> UOp:
    grid = Ranges().grid(*keys.shape[1:])
    stores = (at(stored, target, *grid).store(at(stored, source, *grid)) for stored in (keys, values))
    return UOp.group(*stores).end(*grid).sink(KernelInfo("copy_page"))
