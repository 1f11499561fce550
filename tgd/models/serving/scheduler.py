"""Which sequences go into the next step. These rules do no I/O: `plan` gives out steps, and `finish` takes results.

A step either reads a chunk of one prompt, or makes a token for each sequence of a batch. The two kinds take turns, so
a long prompt holds up the others for only a chunk at a time. A pipeline has a *lane* for each of its stages, and each
lane has a batch of its own, so that all stages work at once.

While a lane's batch stays the same, its next step is sent before its last has ended, and takes its tokens from that
one on the device. So the devices never wait for the client.
"""

from __future__ import annotations

from collections import abc, deque
from typing import NamedTuple

from tgd.models.cache_size import CacheSize
from tgd.models.kernels.paging import PAGE
from tgd.models.serving.pages import Chain, Copy, Pool
from tgd.models.serving.requests import Sequence

_LEAST_CHUNK = 64  # below this, reading and packing the weights costs more than using them
_SHARED_CHUNK = 256  # the most that a prompt takes at a time while others wait for their tokens


class Step(NamedTuple):
    lane: int | None  # None for a chunk of a prompt
    sequences: tuple[Sequence, ...]
    starts: tuple[int, ...]  # the position of each one's first new token
    length: int = 1
    picks: bool = True  # whether it ends with a token for each
    copies: abc.Sequence[Copy] = ()  # to be made first


class Shape(NamedTuple):
    """What the scheduler has to know of a model."""

    windows: tuple[int | None, ...]  # one for each pool of pages
    stages: int = 1
    short_context: int | None = None  # see Decoder
    recomputes_at: int | None = None


def lanes_of(shape: Shape, size: CacheSize) -> int:
    return min(shape.stages, size.slots)


class Scheduler:
    def __init__(self, shape: Shape, size: CacheSize) -> None:
        self.pools = [Pool(size.pages(window), window) for window in shape.windows]
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self.preemptions = 0
        self._shape, self._size = shape, size
        self._reading: Sequence | None = None  # the one whose prompt has not all been sent
        self._sent: dict[int | None, deque[Step]] = {lane: deque() for lane in (None, *range(lanes_of(shape, size)))}
        self._turns = deque(self._sent)
        self._served = list(range(len(self._sent) - 1))  # the lanes, by the age of their latest steps

    def add(self, sequence: Sequence) -> None:
        """It may have tokens from another scheduler."""
        sequence.computed, sequence.awaited, sequence.chain = 0, 0, None
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends it. Steps that were sent for it are left to run."""
        sequence.limit = min(sequence.limit, len(sequence.tokens))
        if sequence in self.running:
            self._stop_running(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self) -> Step | None:
        """A step to send now. The sequences' pages are right for it until the next call."""
        for _ in range(len(self._turns)):
            lane = self._turns[0]
            self._turns.rotate(-1)
            if step := self._chunk() if lane is None else self._batch(lane):
                self._sent[lane].append(step)
                self._served.sort(key=lambda each: each == step.lane)
                for sequence in step.sequences:
                    sequence.computed += step.length
                    sequence.awaited += step.picks
                    self._label(sequence)
                return step
        return None

    def finish(self, step: Step, tokens: abc.Sequence[int]) -> list[int]:
        """Steps have to be finished in order. Returns the rows whose tokens were still wanted."""
        self._sent[step.lane].popleft()
        wanted = []
        for row, (sequence, token) in enumerate(zip(step.sequences, tokens) if step.picks else ()):
            sequence.awaited -= 1
            if not sequence.ending:
                wanted.append(row)
                sequence.tokens.append(token)
                self._label(sequence)
                if sequence.ending:
                    self.remove(sequence)
                elif len(sequence.tokens) - 1 == self._shape.recomputes_at:
                    sequence.prompt_length = len(sequence.tokens)
                    self._requeue(sequence)
        return wanted

    def _chunk(self) -> Step | None:
        stages, is_shared = self._shape.stages, len(self.running) > (self._reading is not None)
        if len(self._sent[None]) >= stages + (not is_shared):
            return None
        copies = self._admit() if self._reading is None else []
        if (sequence := self._reading) is None:
            return None
        total, most = len(sequence.tokens), min(self._size.chunk, _SHARED_CHUNK) if is_shared else self._size.chunk
        if stages > 1:  # with a few chunks on their way, each stage works on one while the next has the one before
            most = min(most, max(_LEAST_CHUNK, -(-total // (2 * stages))))
        start, end = sequence.computed, min(sequence.computed + most, total)
        if not self._cover(sequence, end):
            return None
        self._reading = None if end == total else sequence
        return Step(None, (sequence,), (start,), end - start, end == total, copies)

    def _admit(self) -> list[Copy]:
        """Starts the next sequence, if its pages leave one for each of those that may need another."""
        if not self.waiting or len(self.running) >= self._size.slots or (sequence := self.waiting[0]).awaited:
            return []
        is_long = sequence.prompt_length > (self._shape.short_context or self._size.context)
        chain = Chain(self.pools, bytes([is_long]))
        growing = sum((each.limit - 2) // PAGE > (each.computed - 1) // PAGE for each in self.running)
        if (adopted := chain.adopt(sequence.tokens, self._size.chunk, growing if self.running else None)) is None:
            return []
        sequence.chain, (sequence.computed, copies) = chain, adopted
        sequence.cached = sequence.computed if sequence.cached is None else sequence.cached
        self._reading = self.waiting.popleft()
        self.running.append(sequence)
        return copies

    def _batch(self, lane: int) -> Step | None:
        sent, decoding = self._sent[lane], [sequence for sequence in self.running if sequence is not self._reading]
        share, ready = -(-len(decoding) // (len(self._sent) - 1)), [each for each in decoding if not each.awaited]
        batch = sent[-1].sequences if sent else tuple(ready[:share])
        if sent and (len(sent) > 1 or len(batch) > share or (ready and len(batch) < share)):
            return None
        # Stages take steps in order, so one that waits for a later token than the next does would hold that up.
        is_next = sent and lane == next(each for each in self._served if self._sent[each])
        if sent and not (is_next and all(map(self._can_run_ahead, batch))):
            return None
        for sequence in batch:
            if sequence.chain:
                self._cover(sequence, sequence.computed + 1)
        left = tuple(sequence for sequence in batch if sequence.chain)
        if not left or (sent and left != batch):
            return None
        return Step(lane, left, tuple(sequence.computed for sequence in left))

    def _can_run_ahead(self, sequence: Sequence) -> bool:
        goes_on = sequence.chain is not None and sequence.computed + 1 < sequence.limit
        return goes_on and not sequence.needs_each_token and sequence.computed != self._shape.recomputes_at

    def _cover(self, sequence: Sequence, end: int) -> bool:
        """Gets pages up to a position, from the youngest sequences if need be. False if it was itself one of those."""
        while sequence.chain and not sequence.chain.cover(sequence.computed, end):
            self.preemptions += 1
            self._requeue(self.running[-1])
        return sequence.chain is not None

    def _requeue(self, sequence: Sequence) -> None:
        if sequence.chain:
            self._stop_running(sequence)
            self.waiting.appendleft(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.chain
        sequence.chain.release()
        sequence.chain = None
        self.running.remove(sequence)
        self._reading = None if self._reading is sequence else self._reading

    def _label(self, sequence: Sequence) -> None:
        if sequence.chain:
            sequence.chain.label(sequence.tokens, min(sequence.computed, len(sequence.tokens)))
