"""A table that gives equal nodes one object, keeps none of them alive, and needs no lock."""

from __future__ import annotations

import weakref
from typing import Any


def key_of(op: object, dtype: object, src: tuple[object, ...], arg: object) -> object:
    # As floats, 0.0 would equal -0.0, and NaN would not equal itself.
    return op, dtype, src, arg.hex() if type(arg) is float else arg


class _Entry(weakref.ref[Any]):
    __slots__ = ("key",)
    key: object


class InternTable(dict[object, _Entry]):
    def add(self, key: object, node: Any) -> Any:
        """Returns the node, or an equal one that another thread has added first."""
        entry = _Entry(node, self._forget)
        entry.key = key
        while (first := self.setdefault(key, entry)) is not entry:
            if (twin := first()) is not None:
                return twin
            self._forget(first)
        return node

    def discard(self, key: object, node: object) -> None:
        if (entry := self.get(key)) and entry() is node:
            self._forget(entry)

    def _forget(self, entry: _Entry) -> None:
        try:
            if self[entry.key] is entry:  # with no call between the two, at which another thread could take a turn
                del self[entry.key]
        except KeyError:
            pass
