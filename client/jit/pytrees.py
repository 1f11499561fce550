"""Arguments and results as trees: tensors and variables at the leaves, and everything else as a hashable form."""

from __future__ import annotations

import copy
import dataclasses
import enum
import weakref
from collections import UserDict, deque
from collections.abc import Callable
from pathlib import PurePath
from types import EllipsisType, MethodType, NoneType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import UOp
from tgd.runtime.dtypes import DType

Leaf: TypeAlias = Tensor | UOp

_LEAVES = (Tensor, UOp)
_SEQUENCES = (list, tuple)
_INEXACT = (float, complex, np.generic)
_VALUES = (NoneType, int, str, bytes, range, enum.Enum, np.dtype, PurePath, EllipsisType, DType)


class Identity:
    """Stands for an object by who it is, without keeping it alive where that can be helped."""

    __slots__ = ("get", "id")

    def __init__(self, target: object) -> None:
        self.id = id(target)
        try:
            self.get: Callable[[], object] = weakref.ref(target)
        except TypeError:
            self.get = lambda: target

    def __hash__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.get() is other.get() is not None


def is_value(value: object) -> bool:
    """Whether it cannot change, and an equal one does as well."""
    return isinstance(value, _INEXACT + _VALUES) or (type(value) is tuple and all(map(is_value, value)))


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and the parts of a container, or None for anything else."""
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if isinstance(value, dict | UserDict):
        return list(value.items())
    if isinstance(value, slice):
        return list(enumerate((value.start, value.stop, value.step)))
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    if dataclasses.is_dataclass(value) and not callable(value) and not isinstance(value, DType):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return list((fields | getattr(value, "__dict__", {})).items())
    return None


def _extras(container: Any) -> tuple[Any, ...]:
    """What else a container can hold: keys that equal one of another type or that can change, and attributes."""
    keys = [key for key in container if type(key) is not str] if isinstance(container, dict | UserDict) else []
    has_items = isinstance(container, list | tuple | deque | dict | UserDict)
    attributes = getattr(container, "__dict__", {}).items() if has_items else ()
    return *keys, *(pair for pair in attributes if not (isinstance(container, UserDict) and pair[0] == "data"))


def describe(value: Any, leaves: list[Leaf], others: list[Any]) -> object:
    """The tree's form. Its leaves are added to `leaves`, and objects that only have an identity to `others`."""
    if isinstance(value, _LEAVES):
        leaves.append(value)
        return type(value)
    if isinstance(value, _INEXACT):
        return type(value), repr(value)  # which tells -0.0 from 0.0, and equals itself for NaN
    if isinstance(value, _VALUES):
        return type(value), value
    if isinstance(value, set | frozenset):
        return type(value), tuple([describe(item, leaves, others) for item in value])
    if isinstance(value, MethodType):
        return value.__func__, describe(value.__self__, leaves, others)
    if (children := _children(value)) is not None:
        form = type(value), tuple([(key, describe(child, leaves, others)) for key, child in children])
        extras = type(value) not in _SEQUENCES and _extras(value)
        return (form, describe(extras, leaves, others)) if extras else form
    others.append(value)
    return Identity(value)


def rebuild(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the tree's containers, with `change` applied to all that is not one."""
    if (children := _children(value)) is None:
        return change(value)
    parts = [rebuild(child, change) for _, child in children]
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts)
    if isinstance(value, slice):
        return slice(*parts)
    twin = copy.copy(value)
    for (key, _), part in zip(children, parts):
        if isinstance(twin, list | deque | dict | UserDict):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)
    return twin
