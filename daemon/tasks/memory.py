"""What a session's handles name: buffers, programs, and the parts of them that a task works on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from tgd.daemon.tasks.scheduler import Resource
from tgd.runtime.wire.base import Failure
from tgd.runtime.wire.locations import Location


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
    failure: Failure | None = None  # why the contents are invalid, if they are
    rewritten: int = 0  # how much of it, from the start, has been written again since
    location: Location | None = None  # of its contents in files


class Region(NamedTuple):
    allocation: Allocation
    offset: int
    size: int

    def part(self, offset: int, size: int) -> Region:
        return Region(self.allocation, self.offset + offset, min(size, self.size - offset))

    def overwrite(self, failure: Failure | None) -> None:
        """Notes a write of this region. A failed one invalidates the buffer until all of it is written again."""
        buffer = self.allocation
        if buffer.block.memory is None:
            return
        if failure:
            buffer.failure, buffer.rewritten = failure, 0
        elif buffer.failure and self.offset <= buffer.rewritten:
            buffer.rewritten = max(buffer.rewritten, self.offset + self.size)
            buffer.failure = None if buffer.rewritten == buffer.size else buffer.failure


class LoadedProgram(Resource):
    """A program. Its build is the task that writes it."""

    __slots__ = ("device", "failure", "module")

    def __init__(self, device: int) -> None:
        super().__init__()
        self.device = device
        self.module: Any = None
        self.failure: Failure | None = None
