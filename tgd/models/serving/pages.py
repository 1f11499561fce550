"""Which pages of the KV cache hold which tokens, and who uses them. These rules do no I/O.

Layers with the same window share a pool, so a page's number means the same in all of them. A page that nobody holds
keeps its contents until it is needed for others. A later sequence that starts with the same tokens shares the whole
pages, and gets a copy of the one in which it differs. So only one sequence ever writes to a page.

Each device runs steps in the order in which they were sent. A page can therefore be shared, or handed on, as soon as
the step that uses it has been sent.
"""

from __future__ import annotations

import hashlib
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tgd.models.kernels.paging import PAGE

_versions = itertools.count()


@dataclass(eq=False)
class Page:
    number: int  # from 1. Page 0 takes the writes of rows that only fill a batch
    holders: int = 0
    before: bytes = b""  # a digest of all the tokens before its own
    tokens: list[int] = field(default_factory=list)


class Copy(NamedTuple):
    pool: int
    source: int
    target: int


class Pool:
    def __init__(self, size: int, window: int | None) -> None:
        self.size, self.window = size, window
        self._used = 0  # pages are taken in order, so that memory which is never needed is never touched
        self._blank: list[Page] = []
        self._idle: dict[Page, None] = {}  # with contents, the longest idle first
        self._after: dict[bytes, dict[Page, None]] = {}  # those with contents, by `before`

    @property
    def available(self) -> int:
        return self.size - self._used + len(self._blank) + len(self._idle)

    def first_seen(self, position: int) -> int:
        """The first of a sequence's pages that a token at this position looks at."""
        return max(position - self.window + 1, 0) // PAGE if self.window else 0

    def take(self) -> Page:
        if self._blank:
            page = self._blank.pop()
        elif self._used < self.size:
            page = Page(number := self._used + 1)
            self._used = number
        else:
            page = next(iter(self._idle))
            del (siblings := self._after[page.before])[page]
            if not siblings:
                del self._after[page.before]
            page.tokens = []
        self.hold(page)
        return page

    def hold(self, page: Page) -> None:
        self._idle.pop(page, None)
        page.holders += 1

    def release(self, page: Page) -> None:
        page.holders -= 1
        if not page.holders and page.tokens:
            self._idle[page] = None
        elif not page.holders:
            self._blank.append(page)

    def label(self, page: Page, before: bytes, tokens: list[int]) -> None:
        page.before, page.tokens = before, tokens
        self._after.setdefault(before, {})[page] = None

    def closest(self, before: bytes, tokens: list[int]) -> tuple[Page | None, int]:
        """The page that starts with the most of these tokens, and how many those are."""
        matches = ((page, _common(page.tokens, tokens)) for page in self._after.get(before, ()))
        return max(matches, key=lambda match: match[1], default=(None, 0))


class Chain:
    """One sequence's pages. For each pool, `pages` has them by their places in the sequence."""

    def __init__(self, pools: Sequence[Pool], root: bytes) -> None:
        """Only chains of the same `root` share pages."""
        self.pages: list[dict[int, Page]] = [{} for _ in pools]
        self.version = next(_versions)  # changes whenever it gets a page
        self._pools = pools
        self._digests = [root]  # of the tokens before each page
        self._labelled = 0  # positions

    def adopt(self, tokens: list[int], chunk: int, spare: int | None) -> tuple[int, list[Copy]] | None:
        """Takes up the longest cached start of these tokens but the last. Returns its length, and the copies to make.

        Returns None, and holds nothing, if the rest would leave fewer than `spare` pages, where that is given.
        """
        matches = self._matches(tokens[:-1])
        length = self._longest(matches)
        last, pages = length // PAGE, -(-len(tokens) // PAGE)
        found = [
            {at: page for at in range(pool.first_seen(length), -(-length // PAGE)) if (page := own[at][0])}
            for pool, own in zip(self._pools, matches)
        ]
        for pool, shared in zip(self._pools, found):
            needed = min(pages - last, -(-(pool.window + chunk) // PAGE) + 1) if pool.window else pages - last
            left = pool.available - sum(not page.holders for page in shared.values()) - needed
            if spare is not None and left < spare:
                return None
        copies = []
        for number, (pool, shared) in enumerate(zip(self._pools, found)):
            for page in shared.values():
                pool.hold(page)
            if source := shared.get(last):
                shared[last] = pool.take()
                pool.release(source)
                copies.append(Copy(number, source.number, shared[last].number))
        self.pages, self._labelled = found, last * PAGE
        return length, copies

    def cover(self, start: int, end: int) -> bool:
        """Gets the pages for these new positions, and gives up those behind a window. False if some are lacking."""
        for pool, own in zip(self._pools, self.pages):
            while own and (first := next(iter(own))) < pool.first_seen(start):
                pool.release(own.pop(first))
            for at in range(start // PAGE, -(-end // PAGE)):
                if at not in own:
                    if not pool.available:
                        return False
                    own[at], self.version = pool.take(), next(_versions)
        return True

    def label(self, tokens: list[int], count: int) -> None:
        """Offers the first `count` of the tokens to later sequences."""
        for at in range(self._labelled // PAGE, -(-count // PAGE)) if count > self._labelled else ():
            for pool, own in zip(self._pools, self.pages):
                if page := own.get(at):
                    pool.label(page, self._digest(tokens, at), tokens[at * PAGE : min(at * PAGE + PAGE, count)])
        self._labelled = max(self._labelled, count)

    def release(self) -> None:
        """The last pages go first, since they are of no use without those before them."""
        for pool, own in zip(self._pools, self.pages):
            while own:
                pool.release(own.popitem()[1])

    def _digest(self, tokens: list[int], page: int) -> bytes:
        while (known := len(self._digests)) <= page:
            data = self._digests[-1] + array("i", tokens[(known - 1) * PAGE : known * PAGE]).tobytes()
            self._digests.append(hashlib.sha256(data).digest())
        return self._digests[page]

    def _matches(self, tokens: list[int]) -> list[list[tuple[Page | None, int]]]:
        parts = [(self._digest(tokens, at // PAGE), tokens[at : at + PAGE]) for at in range(0, len(tokens), PAGE)]
        return [[pool.closest(*part) for part in parts] for pool in self._pools]

    def _longest(self, matches: list[list[tuple[Page | None, int]]]) -> int:
        """The greatest position from which every pool has all that a token there looks back on."""
        longest, whole_from = 0, [0] * len(matches)
        for at, row in enumerate(zip(*matches)):
            length = at * PAGE + min(count for _, count in row)
            if length > at * PAGE and all(at <= pool.first_seen(length) for at, pool in zip(whole_from, self._pools)):
                longest = length
            whole_from = [first if count == PAGE else at + 1 for first, (_, count) in zip(whole_from, row)]
        return longest


def _common(one: list[int], other: list[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))
