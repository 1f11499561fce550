"""What a session's handles name: buffers, programs, and the parts of them that a task works on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from tgd.daemon.session.ordering import Resource
from tgd.runtime.wire.base import Failure


class Block(Resource):
    """Device memory. It keeps its place in the order of tasks when the pool hands it to another buffer."""

    __slots__ = ("memory",)

    def __init__(self, memory: Any) -> None:
        super().__init__()
        self.memory = memory  # the driver's object; None if it could not be had


@dataclass(slots=True, eq=False)
class Allocation:
    device: int
    size: int
    block: Block
    failure: Failure | None = None  # why the contents are worthless, if they are

    def overwrite(self, size: int, failure: Failure | None) -> None:
        """Notes a write of `size` bytes. A bad one spoils the buffer, and a good one of all of it mends it."""
        if self.block.memory is not None and (failure or size == self.size):
            self.failure = failure


class Region(NamedTuple):
    allocation: Allocation
    offset: int
    size: int

    def part(self, offset: int, size: int) -> Region:
        return Region(self.allocation, self.offset + offset, min(size, self.size - offset))


class Code(Resource):
    """A program. Its build is the task that writes it."""

    __slots__ = ("binary", "device", "failure")

    def __init__(self, device: int) -> None:
        super().__init__()
        self.device = device
        self.binary: Any = None
        self.failure: Failure | None = None
