"""This engine's part of a collective: one task, which combines data in the host's memory as it arrives.

The data goes in slices, a few of which are on their way at a time. Every host takes its slices and rounds in one order,
so the messages between two hosts need no labels. No host can finish before all have begun, and an engine runs one
collective at a time. So little data can come early, and none has to wait for a grant. After a failure the rounds go on,
with the failure in the place of the data.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tgd.daemon.tasks.compute import load, store
from tgd.daemon.tasks.ledger import Ledger
from tgd.daemon.tasks.memory import Region
from tgd.daemon.tasks.profile import Tally
from tgd.daemon.tasks.scheduler import Work
from tgd.daemon.transfers.tasks import PeerTransfers
from tgd.runtime import dtypes
from tgd.runtime.collectives import distances, rounds
from tgd.runtime.errors import Error
from tgd.runtime.events import Kind
from tgd.runtime.expr import Expr
from tgd.runtime.wire.base import CHUNK, MAX_EXCHANGED, Failure
from tgd.runtime.wire.commands import Exchange
from tgd.runtime.wire.peers import TransferId

Array: TypeAlias = npt.NDArray[Any]

_SLICES = 4  # on their way at a time
_MAX_SLICE = 12 << 20  # bytes, over all blocks
_SENT = object()  # what a slice yields between sending and receiving, to let the others send


def sizes_of(step: Exchange) -> tuple[Expr, Expr]:
    """The bytes that this host reads, and those that it writes."""
    if not (blocks := step.collective.blocks):
        return step.size, step.size
    own = blocks[step.rank] * dtypes.BY_NAME[step.collective.dtype].itemsize
    return (own, step.size) if step.collective.name == "all_gather" else (step.size, own)


def partners_of(step: Exchange) -> set[int]:
    count = len(step.peers)
    return {(step.rank + sign * distance) % count for distance in distances(step.algorithm, count) for sign in (1, -1)}


class Part:
    """`peers` has, by rank, the hosts that this one talks to."""

    def __init__(
        self,
        ledger: Ledger,
        step: Exchange,
        transfer: TransferId,
        peers: dict[int, PeerTransfers],
        target: Region,
        covered: Region,
        tally: Tally | None,
    ) -> None:
        self._ledger, self._step, self._transfer, self._peers = ledger, step, transfer, peers
        self._target, self._covered, self._tally = target, covered, tally
        self._dtype = dtypes.BY_NAME[step.collective.dtype].dtype
        self._combine = getattr(np, step.collective.combiner)
        self._failure: Failure | None = None
        self._unstored: Failure | None = None  # which spoils only this host's result

    def run(self, source: Region) -> Work:
        self._source, self._failure = source, source.allocation.failure
        waiting, running = self._slices(), deque[Work]()
        while (work := (next(waiting, None) if len(running) < _SLICES else None)) or running:
            if (yield from _until_sent(work := work or running.popleft())):
                running.append(work)
        self._covered.overwrite(self._failure or self._unstored)
        if self._tally:
            self._tally.close()

    def _slices(self) -> Iterator[Work]:
        step, count, itemsize = self._step, len(self._step.peers), self._dtype.itemsize
        elements = self._source.size // itemsize
        is_swap = step.collective.name == "all_to_all"
        if step.algorithm == "direct" and not is_swap:
            most = CHUNK // itemsize
            return (self._direct(at, min(most, elements - at)) for at in range(0, max(elements, 1), most))
        sizes = step.collective.blocks or [elements // count + (at < elements % count) for at in range(count)]
        starts = list(itertools.accumulate(sizes, initial=0))
        widest = count // 2 if step.algorithm == "tree" else 1  # blocks in a message
        most = max(min(MAX_EXCHANGED // widest, _MAX_SLICE // count) // itemsize, 1)
        mine = [(step.rank + at) % count for at in range(count)]

        def of_blocks(at: int) -> Work:
            spans = [(starts[block] + at, min(max(sizes[block] - at, 0), most)) for block in mine]
            return self._swap(spans) if is_swap else self._by_blocks(spans, at)

        return map(of_blocks, range(0, max(*sizes, 1), most))

    def _direct(self, start: int, size: int) -> Work:
        own = yield from self._load(start, size)
        # The task may end before its data has left, and the source is then free to change.
        copy = own.copy()
        for rank in self._peers:
            self._send(rank, copy)
        yield _SENT
        parts = []
        for rank in range(len(self._step.peers)):
            parts.append(own if rank == self._step.rank else (yield from self._receive(rank, size)))
        with np.errstate(all="ignore"):
            total = functools.reduce(self._combine, parts)
            if self._dtype.kind not in "biu":  # CPUs of two makes give a NaN different bits
                total[np.isnan(total)] = np.nan
        yield from self._store(start, total)

    def _swap(self, spans: Sequence[tuple[int, int]]) -> Work:
        """Each other host gets its block, and sends one to take that block's place."""
        rank, count = self._step.rank, len(spans)
        for distance in range(1, count):
            self._send((rank + distance) % count, (yield from self._load(*spans[distance])).copy())
        yield _SENT
        yield from self._store(spans[0][0], (yield from self._load(*spans[0])))
        for distance in range(1, count):
            start, size = spans[-distance]
            yield from self._store(start, (yield from self._receive((rank - distance) % count, size)))

    def _by_blocks(self, spans: Sequence[tuple[int, int]], within: int) -> Work:
        """`spans` has the start and the size of this slice of each block, which begins `within` the block."""
        step, count, name = self._step, len(spans), self._step.collective.name
        held: dict[int, Array] = {}
        if name == "all_gather":
            held[0] = (yield from self._load(within, spans[0][1])).copy()
            yield from self._store(spans[0][0], held[0])
        for block, span in enumerate(spans if name != "all_gather" else ()):
            held[block] = yield from self._load(*span)
        for number, (distance, sent, received, combines) in enumerate(rounds(name, step.algorithm, count)):
            blocks = [held[block] for block in sent]
            # An all-reduce ends only after all that it has sent from its source was taken, so that needs no copy.
            is_lent = len(blocks) == 1 and name != "reduce_scatter"
            self._send((step.rank + distance) % count, blocks[0] if is_lent else np.concatenate(blocks))
            yield _SENT
            sizes = [spans[block][1] for block in received]
            arrived = yield from self._receive((step.rank - distance) % count, sum(sizes))
            for block, size, end in zip(received, sizes, itertools.accumulate(sizes)):
                new = arrived[end - size : end]
                held[block] = self._combined(new, held[block]) if combines else new
                if not combines:
                    yield from self._store(spans[block][0], new)
            if combines and number + 1 == len(rounds("reduce_scatter", step.algorithm, count)):
                yield from self._store(within if name == "reduce_scatter" else spans[0][0], held[0])

    def _combined(self, new: Array, old: Array) -> Array:
        with np.errstate(all="ignore"):
            total: Array = self._combine(new, old, out=new if new.flags.writeable else None)
        return total

    def _load(self, start: int, size: int) -> Generator[Any, Any, Array]:
        itemsize = self._dtype.itemsize
        if self._failure or not size:
            return np.zeros(size, self._dtype)
        return self._array((yield from load(self._ledger, self._source.part(start * itemsize, size * itemsize))), size)

    def _store(self, start: int, data: Array) -> Work:
        if data.size and not self._failure:
            region = self._target.part(start * data.itemsize, data.nbytes)
            self._unstored = self._unstored or (yield from store(self._ledger, region, data.view(np.uint8).data))

    def _send(self, rank: int, data: Array) -> None:
        self._peers[rank].push(self._transfer, self._failure or data.view(np.uint8).data)
        if self._tally:
            self._tally.add(Kind.SEND, rank, data.nbytes)

    def _receive(self, rank: int, size: int) -> Generator[Any, Any, Array]:
        data = yield from self._peers[rank].take(self._transfer, size * self._dtype.itemsize)
        if self._tally:
            self._tally.add(Kind.RECEIVE, rank, size * self._dtype.itemsize)
        return self._array(self._ledger.record(data) if isinstance(data, Failure) else data, size)

    def _array(self, data: memoryview | Failure, size: int) -> Array:
        if isinstance(data, Failure):
            self._failure = self._failure or data
            return np.zeros(size, self._dtype)
        return np.frombuffer(data, self._dtype)


def _until_sent(work: Work) -> Generator[Any, Any, bool]:
    """Runs a slice until it has sent its next message. Returns whether it has more to do."""
    result: object = None
    while True:
        try:
            action = work.throw(result) if isinstance(result, Error) else work.send(result)
        except StopIteration:
            return False
        if action is _SENT:
            return True
        try:
            result = yield action
        except Error as error:
            result = error
