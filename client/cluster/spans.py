"""The client's own time, for a profile: scheduling, compiling and waiting."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Literal, NamedTuple, ParamSpec, TypeVar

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


LISTENERS: list[Callable[[Span], None]] = []


def spanned(activity: Activity) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            if not LISTENERS:
                return function(*args, **kwargs)
            start = time.monotonic_ns()
            try:
                return function(*args, **kwargs)
            finally:
                span = Span(activity, threading.get_ident(), start, time.monotonic_ns(), user_line())
                for listener in LISTENERS:
                    listener(span)

        return timed

    return decorate
