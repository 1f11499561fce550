"""Holds signal handlers back for the moment that it takes to send a message, or to run an update, and to note that.

Python runs a handler between any two steps, and pyzmq even within a call that has succeeded. The handler may raise, as
Ctrl-C's does, or use the cluster itself, to save a checkpoint. So each is wrapped, and waits for the section's end.
"""

from __future__ import annotations

import contextlib
import contextvars
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNALS = range(1, 32)  # all but the real-time ones
# `signal.getsignal` tries to make an enum of the handler, and spends microseconds on the error.
_current_handler = signal._signal.getsignal  # type: ignore[attr-defined]
_wrapped: list[object] = []  # each signal's handler, as this module last left them


class _Uninterrupted(threading.local):
    """A context manager, which nests. Python runs signal handlers on the main thread, so only its state counts."""

    depth = 0
    abortable_depth = 0  # at which Ctrl-C does not wait
    context: contextvars.Context | None = None  # for handlers to run in

    def __init__(self) -> None:
        self.pending: dict[int, tuple[_Handler, FrameType | None]] = {}

    def __enter__(self) -> None:
        # A program sets handlers at any time, and a notebook before each cell.
        if not self.depth and [*map(_current_handler, _SIGNALS)] != _wrapped:
            _wrap_handlers()
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1
        if self.pending and not self.depth:
            self.let_through()

    def let_through(self) -> None:
        """For a long wait within a section, at a point where nothing is half done."""
        try:
            number, (handler, frame) = self.pending.popitem()  # in one step, since another handler may come between two
        except KeyError:
            return
        try:
            handler.run(number, frame)
        finally:
            self.let_through()

    def abortable(self, work: Callable[[], T]) -> T:
        """For long work within a section, which can be given up but not entered again: only Ctrl-C gets through."""
        before = self.abortable_depth
        try:
            self.abortable_depth = self.depth
            return work()
        finally:
            self.abortable_depth = before


class _Handler:
    """Stands in for one of the program's."""

    def __init__(self, function: Callable[[int, FrameType | None], Any]) -> None:
        self.function = function

    def __call__(self, number: int, frame: FrameType | None) -> None:
        depth, is_ctrl_c = uninterrupted.depth, self.function is signal.default_int_handler
        if depth and not (is_ctrl_c and depth == uninterrupted.abortable_depth):
            uninterrupted.pending[number] = self, frame
        else:
            self.run(number, frame)

    def run(self, number: int, frame: FrameType | None) -> None:
        if uninterrupted.context is None:
            self.function(number, frame)
        else:
            uninterrupted.context.copy().run(self.function, number, frame)


@contextlib.contextmanager
def handlers_outside() -> Iterator[None]:
    """Handlers that run during the block see the context variables from before it: they are no part of a capture."""
    with uninterrupted:
        before, uninterrupted.context = uninterrupted.context, contextvars.copy_context()
    try:
        yield
    finally:
        uninterrupted.context = before


def restore_handlers() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if isinstance(handler := _current_handler(number), _Handler):
                signal.signal(number, handler.function)


def _wrap_handlers() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if callable(handler := _current_handler(number)) and not isinstance(handler, _Handler):
                signal.signal(number, _Handler(handler))
        _wrapped[:] = map(_current_handler, _SIGNALS)


uninterrupted = _Uninterrupted()
