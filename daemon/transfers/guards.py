"""The transfers of a guarded replay, which gives up at a host's loss and leaves the guarded slots as they were."""

from __future__ import annotations

from collections.abc import Callable

from tgd.daemon.tasks.graphs import BoundReplay
from tgd.daemon.tasks.memory import Allocation, Region
from tgd.daemon.tasks.scheduler import Resource, Task, Work


def guarded_receive(replay: BoundReplay, receive: Task, target: Region) -> Task:
    """The receive, as a task that a ReceiveBarrier can wait for, and that notes a host's loss in its replay."""

    def work() -> Work:
        yield from receive.work
        replay.note_loss(target.allocation.failure)

    replay.arrivals.append(arrival := Resource())
    return Task(work(), receive.reads, [*receive.writes, arrival])


def guarded_copy(replay: BoundReplay, source: Region, copy: Callable[[Region], Work]) -> Work:
    """Copies the source, or after a host's loss the failure: a buffer that was not updated must not pass for new."""

    def work() -> Work:
        buffer = source.allocation
        invalid = Allocation(buffer.device, buffer.size, buffer.block, replay.loss)
        yield from copy(source._replace(allocation=invalid) if replay.loss else source)

    return work() if replay.guarded else copy(source)
