"""The transfers of a guarded replay, which gives up at a host's loss and leaves the guarded slots as they were."""

from __future__ import annotations

from collections.abc import Callable

from tgd.daemon.tasks.graphs import Run
from tgd.daemon.tasks.memory import Allocation, Region
from tgd.daemon.tasks.scheduler import Resource, Task, Work


def awaited(run: Run, receive: Task, target: Region) -> Task:
    """The task, such that gates can wait for it, and then know how it went."""

    def work() -> Work:
        yield from receive.work
        run.note(target.allocation.failure)

    run.arrivals.append(arrival := Resource())
    return Task(work(), receive.reads, [*receive.writes, arrival])


def passing_on(run: Run, source: Region, copy: Callable[[Region], Work]) -> Work:
    """A copy of the source, or of the loss if there has been one: what is left as it was must not pass for new."""

    def work() -> Work:
        buffer = source.allocation
        spoiled = Allocation(buffer.device, buffer.size, buffer.block, run.loss)
        yield from copy(source._replace(allocation=spoiled) if run.loss else source)

    return work() if run.guarded else copy(source)
