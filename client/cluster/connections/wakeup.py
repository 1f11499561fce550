"""Sleeping on ZeroMQ sockets that other threads use meanwhile."""

from __future__ import annotations

import os
import select
import weakref
from collections.abc import Iterable


class Wakeup:
    """One thread's way to be woken.

    A socket's descriptor can be watched without the socket's lock, but it signals a message only once, and any use of
    the socket may take that signal. Whoever uses one therefore rings for those who sleep on it.
    """

    def __init__(self) -> None:
        self._heard, self._rung = os.pipe()
        self._has_rung = False
        for end in (self._heard, self._rung):
            weakref.finalize(self, os.close, end).atexit = False

    def ring(self) -> None:
        """Under the sockets' lock, as `reset` is."""
        if not self._has_rung:
            self._has_rung = True
            os.write(self._rung, b"!")

    def reset(self) -> None:
        if self._has_rung:
            self._has_rung = False
            os.read(self._heard, 1)

    def sleep(self, descriptors: Iterable[int], milliseconds: int) -> bool:
        """Whether a wake-up or a descriptor ended it."""
        watch = select.poll()
        for descriptor in (self._heard, *descriptors):
            watch.register(descriptor, select.POLLIN)
        return bool(watch.poll(milliseconds))
