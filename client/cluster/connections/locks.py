"""Locks whose holder is not interrupted, and does not wait for a host while other threads wait for it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from tgd.client.cluster.connections.signals import uninterrupted

T = TypeVar("T")


class _Attempt(threading.local):
    is_open = False


class _StartAgain(BaseException):
    """Leaves `Lock.run`'s work. It carries a job that has to be done first."""


_attempt = _Attempt()


class Lock:
    """A reentrant lock. Signal handlers are deferred while it is held."""

    def __init__(self) -> None:
        self.inner = threading.RLock()

    def __enter__(self) -> None:
        uninterrupted.__enter__()
        while not self.inner.acquire(True, 0.05):
            uninterrupted.__exit__()
            uninterrupted.__enter__()

    def __exit__(self, *exception: object) -> None:
        self.inner.release()
        uninterrupted.__exit__()

    def run(self, work: Callable[[], T]) -> T:
        """Calls `work` under the lock, and again from its start each time that it has called `unlocked`."""
        while True:
            with self:
                if _attempt.is_open:
                    return work()
                _attempt.is_open = True
                try:
                    return work()
                except _StartAgain as request:
                    jobs = list(request.args)
                finally:
                    _attempt.is_open = False
            jobs.pop()()


def unlocked(job: Callable[[], object]) -> None:
    """Does a job that may wait for a host. Within `Lock.run`, it gives up the lock and the work so far to do it."""
    if _attempt.is_open:
        raise _StartAgain(job)
    job()
