"""Sleeping on ZeroMQ sockets that other threads use meanwhile."""

from __future__ import annotations

import os
import select
import weakref
from collections.abc import Iterable


class Wakeup:
    """One thread's way to be woken.

    A socket's descriptor can be watched without the socket's lock, but it signals a message only once, and any use of
    the socket may take that signal. Whoever uses one therefore wakes the threads that sleep on it.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._is_set = False
        for end in (self._reader, self._writer):
            weakref.finalize(self, os.close, end).atexit = False

    def set(self) -> None:
        """Call it, and `clear`, under the sockets' lock."""
        if not self._is_set:
            self._is_set = True
            os.write(self._writer, b"!")

    def clear(self) -> None:
        if self._is_set:
            self._is_set = False
            os.read(self._reader, 1)

    def sleep(self, descriptors: Iterable[int], milliseconds: int) -> bool:
        """Whether a wake-up or a descriptor ended it."""
        watch = select.poll()
        for descriptor in (self._reader, *descriptors):
            watch.register(descriptor, select.POLLIN)
        return bool(watch.poll(milliseconds))
