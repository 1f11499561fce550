"""Tells which attributes of an object are used, by wrapping its class's accessors while a function is captured.

The function gets the very objects that it was passed. A proxy would change what `is` and `type` say of them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Listener: TypeAlias = Callable[[Any, str], None]  # is given the object and the name, before each use

_ACCESSORS = ("__getattribute__", "__setattr__", "__delattr__")


class _Hooked(NamedTuple):
    originals: dict[str, Any]  # None for one that the class inherits
    listeners: list[Listener]


_hooked: dict[type, _Hooked] = {}
_lock = threading.RLock()


def listen(kind: type, listener: Listener) -> None:
    with _lock:
        if kind not in _hooked:
            hooked = _hooked[kind] = _Hooked({name: vars(kind).get(name) for name in _ACCESSORS}, [])
            for accessor in _ACCESSORS:
                type.__setattr__(kind, accessor, _wrapped(kind, accessor, hooked))
        _hooked[kind].listeners.append(listener)


def stop_listening(kind: type, listener: Listener) -> None:
    with _lock:
        _hooked[kind].listeners.remove(listener)
        if not _hooked[kind].listeners:
            for accessor, original in _hooked.pop(kind).originals.items():
                if original is None:
                    type.__delattr__(kind, accessor)
                else:
                    type.__setattr__(kind, accessor, original)


def _wrapped(kind: type, accessor: str, hooked: _Hooked) -> Callable[..., Any]:
    original = hooked.originals[accessor]

    def access(self: Any, name: str, *value: Any) -> Any:
        for listener in tuple(hooked.listeners):
            listener(self, name)
        inner = getattr(super(kind, self), accessor) if original is None else original.__get__(self)
        return inner(name, *value)

    return access
