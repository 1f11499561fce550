"""The decorator, and its cache of captured graphs."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import threading
import warnings
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar, overload

from tgd.client.cluster.events.spans import spanned
from tgd.client.cluster.registry import registry
from tgd.client.jit.capture import capture
from tgd.client.jit.conditions import Conditions, ReadTracker
from tgd.client.jit.pytrees import Identity, Leaf, describe
from tgd.client.jit.replay import CapturedGraph
from tgd.client.jit.tracer import Variables, kind_of
from tgd.client.lazy.tracing import TRACER
from tgd.client.lazy.values import is_computed
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import INDEX
from tgd.compiler.ir.uop import UOp
from tgd.runtime.errors import CaptureError

F = TypeVar("F", bound=Callable[..., Any])

MAX_GRAPHS = 64
_MANY_CAPTURES = 8  # captures, with few replays between them


class _Entry(NamedTuple):
    key: object
    owners: list[Identity]  # arguments that are known by identity: once one is gone, the graph is of no use
    conditions: Conditions | None
    captured: CapturedGraph

    @property
    def is_of_use(self) -> bool:
        is_lost = self.conditions and self.conditions.are_lost
        return not is_lost and all(owner.get() is not None for owner in self.owners)


@overload
def jit(function: F, *, precompute: bool = False) -> F: ...
@overload
def jit(*, precompute: bool = False) -> Callable[[F], F]: ...
def jit(function: Any = ..., *, precompute: bool = False) -> Any:
    """Captures the function's work as one graph at its first call, and replays that at later ones.

    It gives what the plain function gives, or raises CaptureError. It is captured again when something that it read
    of an argument, or of `self`, has changed. It cannot see other Python state: a global number, say, keeps the value
    that it had at the capture.

    With `precompute`, work that depends only on the tensors that it closes over is run once and kept, and again
    whenever one of those has changed.
    """
    return functools.partial(jit, precompute=precompute) if function is ... else _Jitted(function, precompute)


class _Jitted:
    def __init__(self, function: Callable[..., Any], precompute: bool) -> None:
        if not callable(function):
            raise TypeError(f"jit needs a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._precompute = precompute
        self._bound = _bound_arguments(function)
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._lock = threading.RLock()  # a signal handler may call the function too
        self._entries: list[_Entry] = []  # the most recently used first
        self._recaptures = 0.0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None or isinstance(self._function, MethodType) else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Graphs are neither copied nor pickled. A decorated function goes by its name, as a plain one does."""
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{self._name}") is self:
                return str(self._name)
        return _Jitted, (self._function, self._precompute)

    @spanned("schedule", mark=lambda self: self._name.rpartition("<locals>.")[2])
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if TRACER.get():
            return self._function(*args, **kwargs)  # it becomes a part of the outer graph
        leaves: list[Leaf] = []
        others: list[Any] = []
        form = [describe(value, leaves, others) for value in (*args, *kwargs.values())], *kwargs
        sizes = Variables()
        if any(hasattr(other, "__dlpack__") or isinstance(other, bytearray | memoryview) for other in others):
            raise CaptureError(f"{self._name} is passed an array, whose values a replay would not see: pass a Tensor")
        if lazy := [leaf for leaf in leaves if isinstance(leaf, Tensor) and not is_computed(leaf._own_node)]:
            Tensor.realize(*lazy)
        kinds = tuple([self._kind(leaf, sizes) for leaf in leaves])
        key = form, kinds, Tensor.training, _default_cluster()
        bound = {stand_in: variable for variable, stand_in in sizes.stand_ins.items()}
        objects = others + self._bound
        for entry in self._entries:
            fits = entry.key == key and (entry.conditions is None or entry.conditions.hold(objects))
            if fits and (tensors := entry.captured.find(leaves)) is not None:
                self._recaptures = max(self._recaptures - 0.25, 0)
                if entry is not self._entries[0]:
                    self._remember(entry)
                return entry.captured.replay(tensors, bound)
        reads = ReadTracker(objects)
        function = functools.partial(reads.watch, self._function)
        captured, inputs, escaped = capture(function, self._name, (args, kwargs), leaves, sizes, self._precompute)
        self._warn_of_recaptures(reads.hidden)
        conditions = None if reads.hidden else reads.conditions()
        # A replay would not repeat a change that the function has made to an object.
        if not escaped and not reads.hidden and (conditions is None or conditions.hold(objects)):
            # The call may have been the one to start the default cluster.
            key = *key[:-1], _default_cluster()
            self._remember(_Entry(key, list(map(Identity, others)), conditions, captured))
        return captured.replay(dict(enumerate(inputs)), bound, escaped)

    def _kind(self, leaf: Leaf, sizes: Variables) -> object:
        if not isinstance(leaf, UOp):
            return kind_of(leaf, sizes)
        if leaf.dtype is not INDEX:
            raise CaptureError(f"{self._name} is passed a tensor's UOp: pass Tensor(uop)")
        return sizes.unbind(leaf)

    def _remember(self, entry: _Entry) -> None:
        with self._lock:
            alive = (e for e in self._entries if e is not entry and e.is_of_use)
            self._entries = [entry, *alive][:MAX_GRAPHS]

    def _warn_of_recaptures(self, hidden: str | None) -> None:
        self._recaptures += 1
        if self._recaptures >= _MANY_CAPTURES:
            self._recaptures = -float(MAX_GRAPHS)
            advice = (
                f"It is passed {hidden}, whose changes a replay would not see: take what it needs from that outside."
                if hidden
                else "Pass numbers that change as tensors or Variables, keep shapes fixed, update tensors with "
                "assign() rather than keeping new ones, and change no object in it."
            )
            warnings.warn(f"{self._name} keeps being captured anew. {advice}", RuntimeWarning, stacklevel=4)


def _default_cluster() -> Identity | None:
    return Identity(cluster) if (cluster := registry.default()) else None


def _bound_arguments(function: Callable[..., Any]) -> list[Any]:
    """Those that come with the function: a method's `self`, a partial's, or the model that is called."""
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values(), *_bound_arguments(function.func)]
    if isinstance(function, MethodType):
        return [function.__self__]
    return [] if isinstance(function, FunctionType | BuiltinFunctionType) else [function]
