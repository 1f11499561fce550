"""The client's own time, for a profile: scheduling, compiling and waiting, and which call sent which work."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

from tgd.client.cluster.registry import registry
from tgd.runtime.origins import user_line

P = ParamSpec("P")
T = TypeVar("T")
Activity = Literal["schedule", "compile", "wait"]


class Span(NamedTuple):
    activity: Activity
    thread: int
    start: int
    end: int
    origin: str


class Mark(NamedTuple):
    """One call whose work on the devices is shown as a whole, such as a jitted function's."""

    name: str
    at: int
    origin: str


MARK: ContextVar[Mark | None] = ContextVar("mark", default=None)


def spanned(
    activity: Activity | None = None, mark: str | Callable[[Any], str] | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Under a profile, a call is timed as `activity`, and what it replays gets `mark`, unless an outer call gave one.

    A method's mark may be a function of its object.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            if not registry.listeners:
                return function(*args, **kwargs)
            start, origin, outer = time.monotonic_ns(), user_line(), MARK.get()
            if mark and not outer:
                MARK.set(Mark(mark if isinstance(mark, str) else mark(args[0]), start, origin))
            try:
                return function(*args, **kwargs)
            finally:
                MARK.set(outer)
                if activity:
                    span = Span(activity, threading.get_ident(), start, time.monotonic_ns(), origin)
                    for listener in list(registry.listeners):
                        listener.on_span(span)

        timed.__code__ = timed.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]  # for user_line
        return timed

    return decorate
