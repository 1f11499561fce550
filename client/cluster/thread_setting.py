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
    """A context variable. A thread that has not set it, and has no cluster of its own, follows another thread.

    It gets the latest value of the main thread, or of the thread whose cluster it uses.
    """

    def __init__(self, name: str, default: T) -> None:
        self._default = default
        self._own: ContextVar[tuple[T, ...]] = ContextVar(name, default=())  # empty if it is not set
        self._blocks: dict[object, tuple[threading.Thread, T]] = {}  # those that are open, the latest last

    def get(self) -> T:
        if own := self._own.get():
            return own[0]
        if self._blocks and not registry.own():
            followed = {threading.main_thread(), registry.owner()} - {threading.current_thread()}
            for thread, value in reversed(self._blocks.copy().values()):
                if thread in followed:
                    return value
        return self._default

    @contextlib.contextmanager
    def set_to(self, value: T) -> Iterator[None]:
        outer, block = self._own.get(), object()
        try:
            self._own.set((value,))
            self._blocks[block] = threading.current_thread(), value
            yield
        finally:
            self._blocks.pop(block, None)
            self._own.set(outer)  # a token would be refused if the block ended in another task, as a fixture's can
