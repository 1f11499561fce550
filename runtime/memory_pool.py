"""A device's memory as blocks that are kept for reuse, since a driver's allocation is slow and its pages are cold."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from tgd.runtime.devices import DeviceInfo, format_bytes
from tgd.runtime.errors import OutOfMemory

# Work sent ahead may pile up this much freed memory that is still in use, per size, before it queues for reuse.
_BUSY_BYTES = 64 << 20
_SPARE_BYTES = 1 << 30


class Reusable(Protocol):
    @property
    def busy(self) -> bool: ...


B = TypeVar("B", bound=Reusable)


@functools.lru_cache(4096)
def block_size(size: int) -> int:
    """Rounds up to one of 16 sizes per power of two, so that a block serves similar requests and wastes little."""
    step = max(256, 1 << max(0, size.bit_length() - 5))
    return max(step, -(-size // step) * step)


class Allowance(NamedTuple):
    """An engine's part of a device that it shares with other clients' engines."""

    claimed: int
    ceiling: int  # the most that it could have now


class _Spares(Generic[B]):
    """Blocks of one size. Idle ones go out in a fixed order, so a loop gets the same ones, and kernels keep them."""

    def __init__(self) -> None:
        self.returned: deque[B] = deque()  # the oldest first. They may be busy
        self._idle: list[tuple[int, B]] = []

    def take_idle(self) -> B | None:
        while self.returned and not self.returned[0].busy:
            block = self.returned.popleft()
            heapq.heappush(self._idle, (id(block), block))
        return heapq.heappop(self._idle)[1] if self._idle else None


class MemoryPool(Generic[B]):
    """A block can be released while work still uses it. Whoever gets a busy one must wait for that work."""

    def __init__(self, info: DeviceInfo, allocate: Callable[[int], B], claim: Callable[[int], Allowance]) -> None:
        """`claim` asks the host's accounts for so many bytes in all. If that is too much, the claim stays as it was."""
        self.used = 0  # as asked for
        self._info = info
        self._new_block = allocate
        self._claim = claim
        self._allowance = Allowance(0, info.memory_total)
        self._taken = self._kept = 0  # as rounded
        self._spare: defaultdict[int, _Spares[B]] = defaultdict(_Spares)

    def allocate(self, size: int, origin: str = "") -> B:
        if size > self._info.max_allocation:
            limit = format_bytes(self._info.max_allocation)
            raise OutOfMemory(f"cannot hold {_describe(size, origin)} in one buffer; its limit is {limit}")
        capacity = self._capacity(size)
        block, busy = self._spare[capacity].take_idle(), self._spare[capacity].returned
        if block is None and busy and (len(busy) * capacity >= _BUSY_BYTES or not self._has_room(capacity)):
            block = busy.popleft()
        if block is not None:
            self._kept -= capacity
        else:
            # Spare blocks have just failed to serve, so this is when to stop keeping too many.
            if self._kept > max(_SPARE_BYTES, self._taken) or not self._has_room(capacity):
                self.trim()
            if not self._has_room(capacity):
                free, total = map(format_bytes, (self._allowance.ceiling - self._taken, self._info.memory_total))
                raise OutOfMemory(f"cannot hold {_describe(size, origin)}; {free} of {total} is free")
            block = self._allocate_or_trim(capacity)
        self.used += size
        self._taken += capacity
        return block

    def release(self, block: B, size: int) -> None:
        capacity = self._capacity(size)
        self.used -= size
        self._taken -= capacity
        self._kept += capacity
        self._spare[capacity].returned.append(block)

    def trim(self) -> None:
        """Returns all spare blocks to the driver, and to the accounts."""
        self._spare.clear()
        self._kept = 0
        self._allowance = self._claim(self._taken)

    def available(self) -> int:
        self._allowance = self._claim(self._allowance.claimed)
        return self._allowance.ceiling - self.used

    def _has_room(self, capacity: int) -> bool:
        if (total := self._taken + self._kept + capacity) > self._allowance.claimed:
            self._allowance = self._claim(total)
        return total <= self._allowance.claimed

    def _capacity(self, size: int) -> int:
        return min(block_size(size), self._info.max_allocation)

    def _allocate_or_trim(self, capacity: int) -> B:
        try:
            return self._new_block(capacity)
        except OutOfMemory:
            self._spare.clear()
            self._kept = 0
            return self._new_block(capacity)


def _describe(size: int, origin: str) -> str:
    return f"{format_bytes(size)} for {origin}" if origin else format_bytes(size)
