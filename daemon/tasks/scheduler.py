"""Starts each task once the earlier ones that touch the same resources allow it.

A task is a generator. It yields an action and is resumed with that action's result, or has its error thrown in.
Tasks only ever wait for earlier ones, and every host gets its part of one order, so no wait can be circular.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeAlias

from tgd.runtime.errors import Error

Work: TypeAlias = Generator[Any, Any, None]


class Resource:
    __slots__ = ("readers", "writer")

    def __init__(self) -> None:
        self.writer: Task | None = None
        self.readers: set[Task] = set()

    @property
    def busy(self) -> bool:
        return self.writer is not None or bool(self.readers)


class Task:
    __slots__ = ("dependencies", "dependents", "is_queued", "on_done", "queue", "reads", "work", "writes")

    def __init__(
        self, work: Work, reads: Sequence[Resource] = (), writes: Sequence[Resource] = (), queue: int | None = None
    ) -> None:
        self.work = work
        self.reads = reads
        self.writes = writes
        self.queue = queue  # the device whose in-order compute queue it uses, if any
        self.is_queued = False
        self.dependencies = 0
        self.dependents: list[Task] = []
        self.on_done: Callable[[], None] | None = None


class Scheduler:
    def __init__(self) -> None:
        self.unfinished: set[Task] = set()
        self.runnable: deque[tuple[Task, object]] = deque()  # with what to resume each
        self._finished: list[Task] = []

    def add(self, task: Task, after: Iterable[Task] = ()) -> None:
        self.clean_up()
        earlier = set(after)
        for resource in task.reads:
            if resource.writer:
                earlier.add(resource.writer)
            resource.readers.add(task)
        for resource in task.writes:
            if resource.writer:
                earlier.add(resource.writer)
            if resource.readers:
                earlier |= resource.readers
                resource.readers.clear()
            resource.writer = task
        earlier.discard(task)
        for other in earlier:
            if not (other.is_queued and other.queue == task.queue):
                other.dependents.append(task)
                task.dependencies += 1
        self.unfinished.add(task)
        if not task.dependencies:
            self.runnable.append((task, None))

    def step(self) -> tuple[Task, Any]:
        """Runs the next runnable task up to its next action, which is None if it has ended."""
        task, result = self.runnable.popleft()
        try:
            return task, task.work.throw(result) if isinstance(result, Error) else task.work.send(result)
        except StopIteration:
            self._finish(task)
            return task, None

    def mark_queued(self, task: Task) -> None:
        """All of the task is on its queue, so those that follow it on the same queue need not wait for its end."""
        task.is_queued = True
        self._release([other for other in task.dependents if other.queue == task.queue])
        task.dependents = [other for other in task.dependents if other.queue != task.queue]

    def clean_up(self) -> None:
        """Takes finished tasks off their resources. That is put off, so that what has waited for them goes first."""
        while self._finished:
            task = self._finished.pop()
            for resource in task.reads:
                resource.readers.discard(task)
            for resource in task.writes:
                if resource.writer is task:
                    resource.writer = None

    def _finish(self, task: Task) -> None:
        self.unfinished.remove(task)
        self._finished.append(task)
        self._release(task.dependents)
        if task.on_done:
            task.on_done()

    def _release(self, dependents: list[Task]) -> None:
        for task in dependents:
            task.dependencies -= 1
            if not task.dependencies:
                self.runnable.append((task, None))
