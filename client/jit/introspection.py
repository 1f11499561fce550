"""What can be seen of an object that a jitted function reaches through its arguments."""

from __future__ import annotations

import functools
import io
import logging
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable, MappingView, Sequence
from concurrent.futures import Executor
from operator import attrgetter
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeAlias

from tgd.client.tensor import Tensor

Reader: TypeAlias = Callable[[Any], Sequence[Any]]  # gives an object's parts as they are now

_IS_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_OURS = ("tgd.client.", "tgd.compiler.", "tgd.runtime.")


class Sealed:
    """Its jitted methods read no attribute that changes, so no call spends time on looking at them."""

    __slots__ = ()


_IDENTITY_ONLY = (Tensor, Sealed, logging.Logger, Executor, type(threading.Lock()), type(threading.RLock()))


def is_identity_only(value: object) -> bool:
    """Whether a graph can depend only on which object it is. A tensor's value is bound at each replay."""
    kind = value if isinstance(value, type) else type(value)
    is_fixed_class = kind is value and bool(kind.__flags__ & _IS_IMMUTABLE)
    return is_fixed_class or issubclass(kind, _IDENTITY_ONLY) or str(kind.__module__).startswith(_OURS)


def is_pure_python(value: object) -> bool:
    """Whether its classes are written in Python, so that all of its state is in attributes."""
    return type(value) is not object and not any(
        kind.__flags__ & _IS_IMMUTABLE or isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
        for kind in type(value).__mro__[:-1]
    )


def own_attributes(value: object) -> dict[str, Any]:
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def reader_of(value: Any) -> Reader | None:
    """For an object that is not pure Python. None if there is no way to tell whether it has changed."""
    if isinstance(value, type | ModuleType):
        return attrgetter("__class__", "__name__", *_member_names(value))
    for kinds, reader in _READERS:
        if isinstance(value, kinds):
            return reader
    try:
        _pickled(value)
    except Exception:  # what refuses to be pickled raises an error of its own choosing
        is_output = isinstance(value, io.IOBase) and (value.closed or value.writable())
        return _nothing if is_output else None
    return _pickled


def is_code(part: object) -> bool:
    """Whether a member of a class or of a module is no setting of it, and so is not looked into."""
    return callable(part) or isinstance(part, ModuleType) or hasattr(type(part), "__get__")


def _member_names(space: type | ModuleType) -> list[str]:
    """Those that can be read with no code being run, and give the same object each time."""
    members = {
        name: member
        for each in (space.__mro__[::-1] if isinstance(space, type) else [space])
        for name, member in vars(each).items()
    }
    names = (name for name in members if name.isidentifier() and not name.startswith("__") and name != "_abc_impl")
    return [name for name in names if not isinstance(space, type) or _is_fixed_member(members[name])]


def _is_fixed_member(member: object) -> bool:
    return isinstance(member, FunctionType | staticmethod) or not hasattr(type(member), "__get__")


def _items(value: Any) -> Sequence[Any]:
    return type(value), len(value), getattr(value, "__dict__", None), *value


def _pairs(value: Any) -> Sequence[Any]:
    return *_items(value), *value.values()


def _cell(cell: CellType) -> Sequence[Any]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _receiver(method: MethodType) -> Sequence[Any]:
    return () if isinstance(method.__self__, ModuleType) else (method.__self__,)


def _nothing(value: object) -> Sequence[Any]:
    return ()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return id(value) if isinstance(value, type | FunctionType) or is_identity_only(value) else None


def _pickled(value: object) -> Sequence[Any]:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return (file.getvalue(),)


_READERS: list[tuple[Any, Reader]] = [
    (dict | MappingProxyType, _pairs),
    (list | tuple | deque | set | frozenset | MappingView, _items),
    (SimpleNamespace | threading.local, attrgetter("__class__", "__dict__")),
    (FunctionType, attrgetter("__closure__", "__defaults__", "__kwdefaults__", "__dict__")),
    (CellType, _cell),
    (MethodType | BuiltinFunctionType, _receiver),
    (functools.partial, attrgetter("func", "args", "keywords")),
    (weakref.ref, lambda ref: (ref(),)),
]
