"""Threads for what can block. Each does its jobs in order, and they wake the engine through one pipe."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Hashable

from tgd.daemon.tasks.scheduler import Task
from tgd.runtime.errors import Error

Job = Callable[[], object]
Complete = Callable[[Task, object], None]  # takes a result, or an Error


class Workers:
    def __init__(self) -> None:
        self.wakeup, self.signal = os.pipe()
        os.set_blocking(self.signal, False)
        self._queues: dict[Hashable, queue.SimpleQueue[tuple[Task, Job]]] = {}
        self._finished: deque[tuple[Task, object]] = deque()

    def submit(self, worker: Hashable, task: Task, job: Job) -> None:
        """`worker` names a thread, which starts with its first job."""
        if worker not in self._queues:
            self._queues[worker] = queue.SimpleQueue()
            threading.Thread(target=self._work, args=[self._queues[worker]], name=str(worker), daemon=True).start()
        self._queues[worker].put((task, job))

    def collect(self, complete: Complete) -> None:
        """Passes on what the jobs that have ended gave. Call it when `wakeup` is readable."""
        os.read(self.wakeup, 4096)
        while self._finished:
            task, outcome = self._finished.popleft()
            if isinstance(outcome, Exception) and not isinstance(outcome, Error):
                raise outcome
            complete(task, outcome)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes it too
            os.write(self.signal, b"!")

    def _work(self, jobs: queue.SimpleQueue[tuple[Task, Job]]) -> None:
        while True:
            self._do(*jobs.get())  # in a frame of its own, so that an idle thread holds on to no memory

    def _do(self, task: Task, job: Job) -> None:
        try:
            self._finished.append((task, job()))
        except Exception as error:
            self._finished.append((task, error))
        self.wake()
