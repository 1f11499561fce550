"""Tells which attributes of an object are used, by wrapping its class's accessors while a function is captured.

The function gets the very objects that it was passed. A proxy would change what `is` and `type` say of them.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import MethodType
from typing import Any

# It is given the object and the name before each use. So a thread that loads the next batch meanwhile goes unheard.
LISTENER: ContextVar[Callable[[Any, str], None] | None] = ContextVar("attribute_listener", default=None)

_lock = threading.RLock()  # several threads may be capturing with objects of one class


@contextlib.contextmanager
def hooked(kind: type) -> Iterator[None]:
    """Within the block, the listener hears of each use of an attribute of the class's instances."""
    with _lock:
        hooks = [_install(kind, name) for name in ("__getattribute__", "__setattr__", "__delattr__")]
    try:
        yield
    finally:
        with _lock:
            for hook in hooks:
                hook.leave()


class _Hook:
    """Stands in a class for one of its accessors."""

    def __init__(self, kind: type, name: str) -> None:
        self.users = 0
        self._kind, self._name, self._original = kind, name, vars(kind).get(name)  # None if it is inherited

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, instance: Any, attribute: str, *value: Any) -> Any:
        if listener := LISTENER.get():
            listener(instance, attribute)
        if self._original is None:
            return getattr(super(self._kind, instance), self._name)(attribute, *value)
        return self._original.__get__(instance)(attribute, *value)

    def leave(self) -> None:
        self.users -= 1
        if not self.users and self._original is None:
            type.__delattr__(self._kind, self._name)
        elif not self.users:
            type.__setattr__(self._kind, self._name, self._original)


def _install(kind: type, name: str) -> _Hook:
    if not isinstance(hook := vars(kind).get(name), _Hook):
        type.__setattr__(kind, name, hook := _Hook(kind, name))
    hook.users += 1
    return hook
