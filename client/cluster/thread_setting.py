"""A setting that a `with` block gives to its own thread or task, and that a program's worker threads follow."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Generic, TypeVar

from tgd.client.cluster.registry import registry

T = TypeVar("T")


class ThreadSetting(Generic[T]):
    """A context variable. A thread that has not set it, and has no cluster of its own, has the main thread's value."""

    def __init__(self, name: str, default: T) -> None:
        self._default = default
        self._own: ContextVar[tuple[T, ...]] = ContextVar(name, default=())  # empty if it is not set
        self._of_main_thread: dict[object, T] = {}  # by open block, the latest last

    def get(self) -> T:
        if own := self._own.get():
            return own[0]
        if self._of_main_thread and not _is_main_thread() and not registry.own():
            return [self._default, *self._of_main_thread.values()][-1]
        return self._default

    @contextlib.contextmanager
    def set_to(self, value: T) -> Iterator[None]:
        outer, block = self._own.get(), object()
        try:
            self._own.set((value,))
            if _is_main_thread():
                self._of_main_thread[block] = value
            yield
        finally:
            self._of_main_thread.pop(block, None)
            self._own.set(outer)  # a token would be refused if the block ended in another task, as a fixture's can


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
