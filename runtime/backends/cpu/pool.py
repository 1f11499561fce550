"""The thread pool in pool.c, as Python sees it."""

from __future__ import annotations

import ctypes
import threading
import time
from array import array
from collections import deque
from pathlib import Path
from typing import Any, TypeAlias

from tgd.runtime.backends import host

Words: TypeAlias = "array[int]"

SOURCE = Path(__file__).with_name("pool.c").read_text()
COPY_PIECE = 256 << 10  # these two are as in the source
JOB_HEADER = 5  # words
_CLOCK = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)  # that of time.monotonic_ns. macOS has the first
_STACK = 16 << 20  # kernels keep their panels there


def address_of(words: Words) -> int:
    return words.buffer_info()[0]


class ThreadPool:
    """Jobs are numbered from 1. Its threads start with the first that needs them, and last as long as the process."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        def function(name: str, count: int, may_block: bool) -> Any:
            prototype = ctypes.CFUNCTYPE if may_block else ctypes.PYFUNCTYPE  # the second keeps the GIL
            return prototype(ctypes.c_long, *[ctypes.c_long] * count)((name, library))

        self._library = library
        self._submit, self._ended = function("pool_submit", 2, False), function("pool_ended", 1, False)
        self._wait, self._signal = function("pool_wait", 2, True), function("pool_signal", 4, False)
        self._work = function("pool_work", 2, True)
        self._memory, self._address = host.allocate(size := function("pool_size", 1, False)(threads), 128)
        self._memory[:] = bytes(size)
        function("pool_open", 3, False)(self._address, threads, _CLOCK)
        self._unstarted = threads
        self._running: deque[tuple[int, object]] = deque()
        self.submitted = 0
        self.copy_kernel = ctypes.addressof(ctypes.c_char.in_dll(library, "copy_piece"))

    def submit(self, job: Words, references: object) -> int:
        """Keeps the job, and the objects in `references`, alive until it has ended. Returns its number."""
        self.submitted += 1
        if not self._submit(self._address, address_of(job)):
            self._running.append((self.submitted, (job, references)))
            if self._unstarted:
                self.start()
        return self.submitted

    def start(self) -> None:
        before = threading.stack_size(_STACK)
        while self._unstarted:
            self._unstarted -= 1
            threading.Thread(target=self._serve, args=[self._unstarted], name="pool", daemon=True).start()
        threading.stack_size(before)

    def has_ended(self, number: int) -> bool:
        ended: int = self._ended(self._address)
        while self._running and self._running[0][0] <= ended:
            self._running.popleft()
        return number <= ended

    def wait(self, number: int) -> None:
        while not self.has_ended(number):
            self._wait(self._address, number)

    def signal(self, job: Words, number: int, descriptor: int) -> None:
        self._signal(self._address, address_of(job), number, descriptor)

    def _serve(self, thread: int) -> None:
        self._work(self._address, thread)
