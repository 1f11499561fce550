"""What a function has read of the objects among its arguments. A graph serves a call only while all that is the same.

What it did not read, such as a list of losses beside a model's layers, can change at no cost.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, count
from operator import attrgetter, ne
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from tgd.client.jit import attribute_hooks
from tgd.client.jit.introspection import Reader, is_code, is_identity_only, is_pure_python, own_attributes, reader_of
from tgd.client.jit.pytrees import describe, is_value


@dataclass
class _Seen:
    """An object as the function found it. The parts of one that is pure Python are added as they are used."""

    value: Any
    reader: Reader | None = None
    parts: Sequence[Any] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    singles: dict[str, Sequence[Any]] = field(default_factory=dict)  # unset, or with a dot in the name
    used: set[str] = field(default_factory=set)

    @property
    def is_container(self) -> bool:
        """Whether another with the same parts will do. To know one with no weak references by its id would keep it."""
        is_unreferable = not type(self.value).__weakrefoffset__ and bool(self.parts or self.attributes)
        return is_unreferable or isinstance(self.value, list | tuple | dict | set)

    def readings(self) -> list[tuple[Reader, Sequence[Any]]]:
        """Ways to read it, each with what it gave."""
        found = [(self.reader, self.parts)] if self.reader else []
        if attributes := dict(self.attributes):
            found.append((attrgetter("__class__", *attributes), (self.value.__class__, *attributes.values())))
        return found + [(partial(_attribute, name=name), parts) for name, parts in self.singles.items()]


class ReadTracker:
    """Notes a function's first use of each attribute of these objects, and of those that they lead to."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.hidden: str | None = None  # says which object cannot be seen into, if there is one
        self._roots = roots
        self._seen: dict[int, _Seen] = {}
        self._hooked: set[int] = set()  # the ids of classes, which a metaclass can make unhashable
        self._hooks = contextlib.ExitStack()
        self._is_over = False
        self._lock = threading.RLock()

    def watch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = attribute_hooks.LISTENER.set(self._note)
        try:
            self._see(list(self._roots), "")
            return function(*args, **kwargs)
        finally:
            attribute_hooks.LISTENER.reset(token)
            with self._lock:
                self._is_over = True
                self._hooks.close()

    def conditions(self) -> Conditions | None:
        return Conditions(self._roots, self._seen) if self._seen else None

    def _see(self, values: list[Any], place: str) -> None:
        while values:
            try:
                parts = self._open(value := values.pop())
            except Exception:  # looking at an object runs code of its own, which the function itself may never run
                parts = None
            if parts is None:
                self.hidden = self.hidden or f"a {type(value).__name__}{place}"
            values += parts or ()

    def _open(self, value: Any) -> list[Any] | None:
        """Notes an object, and returns the parts that have to be looked at too. None if it cannot be seen into."""
        if id(value) in self._seen or is_value(value):
            return []
        if "__wrapped__" in own_attributes(value) and (is_identity_only(value) or not is_pure_python(value)):
            reader: Reader | None = partial(_attribute, name="__wrapped__")  # a jitted or a decorated function
        elif is_identity_only(value):
            return []
        elif is_pure_python(value):
            self._seen[id(value)] = _Seen(value)
            if id(type(value)) not in self._hooked:
                self._hooks.enter_context(attribute_hooks.hooked(type(value)))
                self._hooked.add(id(type(value)))
            return []
        else:
            reader = reader_of(value)
        if reader is None:
            return None
        parts = reader(value)
        self._seen[id(value)] = _Seen(value, reader, parts)
        is_namespace = isinstance(value, type | ModuleType)
        return [part for part in parts if part is not type(value) and not (is_namespace and is_code(part))]

    def _note(self, value: Any, name: str) -> None:
        if (seen := self._seen.get(id(value))) is None or name in seen.used:
            return
        with self._lock:
            if self._is_over or name in seen.used:
                return
            seen.used.add(name)
            is_own = name == "__dict__" or name in own_attributes(value)
            member = None if is_own else inspect.getattr_static(value, name, None)
            if isinstance(member, FunctionType):
                seen.attributes[f"{name}.__func__"] = member
            elif isinstance(member, classmethod):  # whose reads of the class pass no hook
                seen.attributes[f"{name}.__func__"] = member.__func__
                self._see([type(value)], f" in {type(value).__name__}")
            elif isinstance(member, MemberDescriptorType) or not hasattr(type(member), "__get__"):  # and no property
                if (found := _attribute(value, name)) and "." not in name:
                    seen.attributes[name] = found[0]
                else:
                    seen.singles[name] = found
                self._see(list(found), f" in {type(value).__name__}.{name}")


class Conditions:
    """Reads the same parts again, each from its owner. It keeps no tensor alive, nor what holds one."""

    def __init__(self, roots: Sequence[Any], seen: dict[int, _Seen]) -> None:
        self._steps: list[tuple[int, Reader]] = []  # each adds the parts of what was found at an earlier position
        self._values: dict[int, Any] = {}  # an equal one will do at these positions
        self._containers: set[int] = set()  # and any at these, since its items are compared
        self._repeats: list[tuple[int, int]] = []  # a container that was found twice is read once
        self._held: list[object] = []  # so that no other object gets one of the ids unnoticed
        self._gone: list[object] = []
        found, firsts = list(roots), dict[int, int]()
        for at, value in enumerate(found):  # which grows
            first = firsts.setdefault(id(value), at)
            if is_value(value):
                self._values[at] = value
            elif id(value) in seen and seen[id(value)].is_container:
                self._containers.add(at)
                self._repeats += [(first, at)] * (first != at)
            elif first == at:
                self._held.append(self._reference_to(value))
            for reader, parts in seen[id(value)].readings() if first == at and id(value) in seen else ():
                self._steps.append((at, reader))
                found += parts
        self._ids = list(map(id, found))

    @property
    def are_lost(self) -> bool:
        """Whether they can never hold again."""
        return bool(self._gone)

    def hold(self, roots: Sequence[Any]) -> bool:
        found = list(roots)
        try:
            for owner, read in self._steps:
                found += read(found[owner])
        except Exception:  # something of another kind has taken an object's place
            return False
        if self._gone or len(ids := list(map(id, found))) != len(self._ids):
            return False
        changed = () if ids == self._ids else compress(count(), map(ne, ids, self._ids))
        is_same = all(at in self._containers or self._is_equal(at, found[at]) for at in changed)
        return is_same and all(found[first] is found[at] for first, at in self._repeats)

    def _is_equal(self, at: int, value: Any) -> bool:
        return at in self._values and is_value(value) and describe(value, [], []) == describe(self._values[at], [], [])

    def _reference_to(self, value: object) -> object:
        try:
            return weakref.ref(value, self._gone.append)
        except TypeError:
            return value


def _attribute(value: object, name: str) -> Sequence[Any]:
    """The attribute, or nothing if it is not set."""
    try:
        return (object.__getattribute__(value, name),)
    except AttributeError:
        return ()
