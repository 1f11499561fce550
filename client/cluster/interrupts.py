"""Holds Ctrl-C back for the moment that it takes to send or receive a message and to note that it was.

Python raises KeyboardInterrupt between any two steps, and pyzmq even from a call that has succeeded. A session whose
two sides no longer agree on what was sent is lost, with all of its tensors.
"""

from __future__ import annotations

import signal
import threading
from types import FrameType


class _Uninterrupted(threading.local):
    """A context manager, which nests. Python runs signal handlers on the main thread, so only its depth counts."""

    depth = 0
    is_pending = False

    def __enter__(self) -> None:
        self.depth += 1
        # Notebooks put the default handler back before each cell. A program's own handler is left alone.
        is_default = self.depth == 1 and _current_handler(_SIGINT) is signal.default_int_handler
        if is_default and threading.current_thread() is threading.main_thread():
            signal.signal(_SIGINT, _on_interrupt)

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1
        if self.is_pending and not self.depth:
            self.let_through()

    def let_through(self) -> None:
        """For a long wait within a section, at a point where nothing is half done."""
        if self.is_pending:
            self.is_pending = False
            raise KeyboardInterrupt


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    if not uninterrupted.depth:
        raise KeyboardInterrupt
    uninterrupted.is_pending = True


def restore_default_handler() -> None:
    if _current_handler(_SIGINT) is _on_interrupt and threading.current_thread() is threading.main_thread():
        signal.signal(_SIGINT, signal.default_int_handler)


class Lock:
    """A reentrant lock whose holder is not interrupted."""

    def __init__(self) -> None:
        self.inner = threading.RLock()

    def __enter__(self) -> None:
        uninterrupted.__enter__()
        while not self.inner.acquire(True, 0.05):
            if uninterrupted.is_pending:
                uninterrupted.depth -= 1
                uninterrupted.let_through()

    def __exit__(self, *exception: object) -> None:
        self.inner.release()
        uninterrupted.__exit__()


uninterrupted = _Uninterrupted()
_SIGINT = int(signal.SIGINT)
# `signal.getsignal` tries to make an enum of the handler, and spends microseconds on the error.
_current_handler = signal._signal.getsignal  # type: ignore[attr-defined]
