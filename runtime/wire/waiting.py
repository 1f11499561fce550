"""Waiting for what is likely to come soon.

To put a core to sleep and wake it again, with its caches cold, takes longer than a small kernel and its messages do.
To poll takes a core from kernels. So a thread polls for a moment first, but only while its waits keep being short.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SHORT = 1.5e-3  # seconds
_STREAK = 3  # of short waits, after which the next is expected to be one too


class Waiter:
    def __init__(self) -> None:
        self._streak = 0

    def wait(self, poll: Callable[[], T], sleep: Callable[[], T], at_least: float = 0.0) -> T:
        """The first thing that `poll` finds, or else what `sleep` gives. It polls for `at_least` so many seconds."""
        start = time.perf_counter()
        deadline = start + (_SHORT if self._streak >= _STREAK else at_least)
        while time.perf_counter() < deadline:
            if found := poll():
                break
            os.sched_yield()
        else:
            found = sleep()
        self._streak = self._streak + 1 if time.perf_counter() - start < _SHORT else 0
        return found

    def expect_long(self) -> None:
        """For bulk data, whose frames follow each other closely but need the cores for that."""
        self._streak = 0
