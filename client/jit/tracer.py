"""Watches a function run on stand-ins, and notes every tensor that it takes from outside, and how it came by it."""

from __future__ import annotations

import threading
import traceback
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import tgd.client
from tgd.client.lazy.values import Detached, GradientLeaf, is_computed, mark, reshaped, split_of, stored
from tgd.client.tensor import Tensor
from tgd.client.tensor.base import UNREAD
from tgd.compiler.ir.ops import INDEX, Bounded, Lineage, Op
from tgd.compiler.ir.uop import UOp, substitute, toposort
from tgd.compiler.sizes import is_static, map_sizes, tidy, variables
from tgd.runtime import dtypes
from tgd.runtime.errors import CaptureError

_OURS = str(Path(tgd.client.__file__).parent)


class Argument(NamedTuple):
    leaf: int


class GradientOf(NamedTuple):
    source: int


Route: TypeAlias = "Argument | GradientOf | weakref.ref[Tensor]"  # the last for one that is closed over


class Draw(NamedTuple):
    """The argument of a SCALAR that is a new random key at each replay."""

    number: int


@dataclass(eq=False)
class Source:
    """A tensor from outside. At a replay, all of its routes have to lead to one tensor, of the same kind."""

    routes: list[Route]
    kind: object
    placeholder: UOp
    start: UOp  # the stand-in's first value
    had_no_grad: bool = False  # whether the function looked at its gradient, and found none
    first_grad: Any = field(default=UNREAD, repr=False)


def kind_of(tensor: Tensor, sizes: Variables | None = None) -> tuple[Any, ...]:
    """What a graph assumes about a tensor: its shape, its split, and more. `sizes` takes the values out of those."""
    node, layout = tensor._outside_capture()._own_node, None
    if isinstance(node.device, tuple):
        if not is_computed(node):
            tensor._realize((), is_read=False)  # its split is not known until then
        layout = split_of(tensor._own_node)
    shape = node.shape
    if sizes and not is_static(shape):
        shape, layout = map_sizes((shape, layout), sizes.unbind)
    return shape, layout, node.dtype, node.device, tensor._requires_grad, node.lineage >= Lineage.CAPTURED


class Variables:
    """Numbers the variables among a call's arguments, and has unbound ones stand in for them."""

    def __init__(self) -> None:
        self.stand_ins: dict[UOp, UOp] = {}

    def unbind(self, size: UOp) -> Any:
        for variable in [size] if size.op is Op.VARIABLE else variables([size]):
            if variable not in self.stand_ins:
                name = f"{variable.arg.name}#{len(self.stand_ins)}"
                self.stand_ins[variable] = UOp(Op.VARIABLE, INDEX, (), Bounded(name, variable.lo, variable.hi))
        return self.stand_ins[size] if size.op is Op.VARIABLE else tidy(substitute(size, self.stand_ins))


class CallTracer:
    def __init__(self, name: str, sizes: Variables) -> None:
        self.name = name
        self.sources: list[Source] = []
        self.originals: list[Tensor] = []
        self.stand_ins: list[Tensor] = []
        self.guards: dict[UOp, tuple[str, type[Exception]]] = {}
        self.draws = 0
        self.created: list[weakref.ref[Tensor]] = []
        self._sizes = sizes
        self._numbers: dict[int, int] = {}  # by the id of each original, and of each stand-in
        self._closed_over: set[int] = set()
        self._lock = threading.RLock()  # a thread that is given the function's context takes part in the capture
        self.is_over = False
        self.thread_error: CaptureError | None = None  # raised on another thread, where it may go unnoticed

    def adopt(self, tensor: Any) -> None:
        if self.is_over:
            raise CaptureError(f"a thread or a task that {self.name} started uses tensors after its end: wait for it")
        self.created.append(weakref.ref(tensor))

    def stand_in(self, tensor: Any) -> Any:
        with self._lock:
            if id(tensor) in self._closed_over and not self.is_over:
                return self.stand_ins[self._numbers[id(tensor)]]
            stand_in = self.reach(tensor, weakref.ref(tensor))
            self._closed_over.add(id(tensor))
            return stand_in

    def outer_grad(self, stand_in: Any) -> Any:
        number = self._numbers[id(stand_in)]
        source, grad = self.sources[number], self.originals[number]._grad
        with self._lock:
            source.had_no_grad = grad is None
            source.first_grad = None if grad is None else self.reach(grad, GradientOf(number))
            return source.first_grad

    def reach(self, tensor: Tensor, route: Route) -> Tensor:
        """The stand-in for a tensor, which the function came by in this way."""
        if (number := self._numbers.get(id(tensor))) is not None and not self.is_over:
            self.sources[number].routes.append(route)
            return self.stand_ins[number]
        kind, node = kind_of(tensor, self._sizes if isinstance(route, Argument) else None), tensor._own_node
        split, stored_shape = kind[1] or (None, kind[0])
        placeholder = stored((object(),), stored_shape, node.dtype, node.device, split)
        stand_in = Tensor._wrap(value := reshaped(placeholder, kind[0]))
        stand_in._requires_grad, stand_in._grad = tensor._requires_grad, UNREAD
        if tensor._requires_grad:
            stand_in._set_node(mark(value, GradientLeaf(weakref.ref(stand_in))))
        elif node.lineage >= Lineage.CAPTURED:
            stand_in._set_node(mark(value, Detached(Lineage.CAPTURED)))
        self._numbers[id(tensor)] = self._numbers[id(stand_in)] = len(self.sources)
        self.sources.append(Source([route], kind, placeholder, stand_in._own_node))
        self.originals.append(tensor)
        self.stand_ins.append(stand_in)
        return stand_in

    def guard(self, size: UOp, complaint: str, error: type[Exception]) -> None:
        self.guards.setdefault(size, (f"{complaint} ({_users_line()})", error))

    def random_key(self) -> UOp:
        with self._lock:
            self.draws += 1
            return UOp(Op.SCALAR, dtypes.uint64, (), Draw(self.draws - 1))

    def refuse(self, what: str) -> CaptureError:
        return CaptureError(f"{self.name} {what} ({_users_line()}), which a replay cannot repeat: do that outside it")

    def check_outside_use(self, node: UOp) -> None:
        if self.is_over:
            raise CaptureError(f"this tensor was left over from a capture of {self.name} that failed, and has no value")
        if node in self._without_value([node]):
            self.thread_error = CaptureError(
                f"{self.name} hands a tensor to another thread ({_users_line()}), whose work the capture cannot see: "
                "have that thread run it through contextvars.copy_context().run"
            )
            raise self.thread_error

    def abandon(self) -> None:
        """Tensors that the function made and kept stay usable, unless they depend on what only a replay has."""
        tensors = [tensor for ref in self.created if (tensor := ref()) is not None]
        unknown = self._without_value([tensor._own_node for tensor in tensors])
        for tensor in tensors:
            if tensor._own_node not in unknown:
                tensor._leave_capture()

    def _without_value(self, roots: list[UOp]) -> set[UOp]:
        """The nodes that depend on an input or on a random key, which only a replay has."""
        unknown: set[UOp] = {source.placeholder for source in self.sources}
        for node in toposort(roots):
            if isinstance(node.arg, Draw) or not unknown.isdisjoint(node.src):
                unknown.add(node)
        return unknown


def _users_line() -> str:
    frames = (frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_OURS))
    return next((f"{frame.filename}:{frame.lineno}" for frame in frames), "at an unknown line")
