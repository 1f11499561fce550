"""Defers the program's signal handlers for the moment that it takes to send a message, or to run an update.

Python runs a handler between any two bytecodes, and pyzmq even within a call that has succeeded. The handler may raise,
as Ctrl-C's does, or use the cluster itself, to save a checkpoint. So for the length of a section, each handler is
replaced by a stand-in that notes the signal. That costs four system calls for each handler, which only the main
thread's outermost section pays. Masking the signals would not do, as any other thread could take them.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNALS = tuple(range(1, 32))  # all but the real-time ones
# The public functions try to make an enum of the handler, and spend microseconds on the error.
_get_handler, _set_handler = signal._signal.getsignal, signal._signal.signal  # type: ignore[attr-defined]
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_void_p * 32  # has room for a `struct sigaction`, which starts with the native handler


class _StandIn:
    """Takes the place of one of the program's handlers."""

    def __init__(self, number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.number = number
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        depth, is_ctrl_c = uninterrupted.depth, self.handler is signal.default_int_handler
        if depth and not (is_ctrl_c and depth == uninterrupted.abortable_depth):
            uninterrupted.pending[number] = self, frame
        else:
            self.run(number, frame)

    def run(self, number: int, frame: FrameType | None) -> None:
        if uninterrupted.context is None:
            self.handler(number, frame)
        else:
            uninterrupted.context.copy().run(self.handler, number, frame)


def _swap(number: int, handler: Callable[..., Any]) -> Any:
    """As `signal.signal`, but a native handler that was set in front of Python's, such as faulthandler's, stays."""
    _sigaction(number, None, action := _Action())
    if callable(before := _set_handler(number, handler)) and action[0] != _pythons_native_handler(number):
        _sigaction(number, action, None)
    return before


@functools.cache
def _pythons_native_handler(number: int) -> int | None:
    """The first call has to come just after Python has set it."""
    _sigaction(number, None, action := _Action())
    address: int | None = action[0]
    return address


def _install(stand_ins: Sequence[_StandIn]) -> None:
    for stand_in in stand_ins:
        # A handler that ran since the look at them may have set another.
        if callable(handler := _swap(stand_in.number, stand_in)):
            stand_in.handler = handler
        else:
            _set_handler(stand_in.number, handler)


def _remove(stand_ins: Sequence[_StandIn]) -> None:
    """A handler that the program has set meanwhile stays."""
    for stand_in in stand_ins:
        if _get_handler(stand_in.number) is stand_in:
            _swap(stand_in.number, stand_in.handler)


class _Uninterrupted(threading.local):
    """A section, as a context manager that nests. Python runs handlers on the main thread, so only its state counts.

    While stand-ins are being installed or removed, the depth is 0 and handlers run at once. One that enters a section
    of its own then replaces, and puts back, only the handlers that it finds without a stand-in.
    """

    depth = 0
    abortable_depth = 0  # at which Ctrl-C is not deferred
    context: contextvars.Context | None = None  # for handlers to run in
    installed: Sequence[_StandIn] = ()  # by the outermost section
    _latest: tuple[list[object], list[_StandIn]] = ([], [])  # all signals' handlers, and the stand-ins that they need

    def __init__(self) -> None:
        self.pending: dict[int, tuple[_StandIn, FrameType | None]] = {}

    def __enter__(self) -> None:
        if self.depth:
            self.depth += 1
            return
        stand_ins = self._needed()
        try:
            _install(stand_ins)
        except BaseException:
            _remove(stand_ins)
            raise
        self.depth, self.installed = 1, stand_ins

    def __exit__(self, *exception: object) -> None:
        if self.depth > 1:
            self.depth -= 1
            return
        stand_ins, self.depth = self.installed, 0
        try:
            _remove(stand_ins)
        except BaseException:  # from a handler that ran between two removals
            _remove(stand_ins)
            raise
        finally:
            if self.pending:
                self._run_pending()

    def let_through(self) -> None:
        """Runs the deferred handlers. For a long wait within a section, at a point where nothing is half done."""
        if not self.pending:
            return
        depth, installed = self.depth, self.installed
        try:
            self.depth = 0  # so that Ctrl-C can stop a handler that takes long
            self._run_pending()
        finally:
            self.depth, self.installed = depth, installed
            if depth:  # a handler may have set another
                self.installed = [*installed, *(added := self._needed())]
                _install(added)

    def abortable(self, work: Callable[[], T]) -> T:
        """For long work within a section, which can be given up but not entered again: only Ctrl-C gets through."""
        before = self.abortable_depth
        try:
            self.abortable_depth = self.depth
            return work()
        finally:
            self.abortable_depth = before

    def _needed(self) -> Sequence[_StandIn]:
        """A program sets handlers at any time, and a notebook before each cell. To look at them is no system call."""
        if threading.get_ident() != threading.main_thread().ident:
            return ()
        seen, stand_ins = self._latest
        if (handlers := [*map(_get_handler, _SIGNALS)]) != seen:
            stand_ins = [
                _StandIn(number, handler)
                for number, handler in zip(_SIGNALS, handlers)
                if callable(handler) and not isinstance(handler, _StandIn)
            ]
            self._latest = handlers, stand_ins
        return stand_ins

    def _run_pending(self) -> None:
        try:
            number, (stand_in, frame) = self.pending.popitem()  # in one step, as another handler may come between two
        except KeyError:
            return
        try:
            stand_in.run(number, frame)
        finally:
            self._run_pending()


uninterrupted = _Uninterrupted()


@contextlib.contextmanager
def handlers_outside() -> Iterator[None]:
    """Handlers that run during the block see the context variables from before it: they are no part of a capture."""
    before = uninterrupted.context
    stand_ins: Sequence[_StandIn] = ()
    try:
        with uninterrupted:
            uninterrupted.context = contextvars.copy_context()
            if uninterrupted.depth == 1:  # they stay for the whole block
                stand_ins, uninterrupted.installed = uninterrupted.installed, ()
        yield
    finally:
        uninterrupted.context = before
        with uninterrupted:
            uninterrupted.installed = [*uninterrupted.installed, *stand_ins]
