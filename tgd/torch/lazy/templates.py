"""Tensor code that has been run once on placeholders, and can be applied to other tensors without running it again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tgd.client.cluster import Device
from tgd.client.lazy.nodes import LazyNode
from tgd.client.lazy.values import reshaped, stored
from tgd.client.tensor import Tensor
from tgd.client.tensor.promotion import as_node
from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape, UOp, toposort
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

_MIXER = 0x9E3779B97F4A7C15  # odd, so that no two keys give one product


@dataclass(frozen=True)
class Slot:
    """A number that each call gives anew, such as a learning rate: its position among the call's numbers."""

    position: int
    step: int = 0  # which call's, in a graph of several
    is_whole: bool = False


KEY = Slot(-1)  # of a call that draws random numbers
Numbers = Callable[[Slot, DType], UOp]  # gives the scalar to put in a slot's place


class Check(NamedTuple):
    """A mistake that only the device can see, such as an index out of range. It is raised at the next read."""

    has_failed: Tensor
    error: type[Exception]
    message: str


class Spec(NamedTuple):
    shape: Shape
    dtype: DType


@dataclass(frozen=True, eq=False)
class Template:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    checks: Sequence[Check]

    @property
    def roots(self) -> list[UOp]:
        return [tensor._node for tensor in (*self.outputs, *(check.has_failed for check in self.checks))]

    @property
    def is_random(self) -> bool:
        return any(node.op is Op.SCALAR and node.arg == KEY for node in toposort(self.roots))

    def apply(self, inputs: Sequence[Tensor], numbers: Numbers) -> tuple[list[Tensor], list[Check]]:
        done: dict[UOp, UOp] = {mine._node: given._node for mine, given in zip(self.inputs, inputs, strict=True)}
        for node in toposort(roots := self.roots, lambda node: node not in done):
            if node not in done:
                done[node] = _rebuilt(node, tuple([done[source] for source in node.src]), numbers)
        results, count = [Tensor._wrap(done[root]) for root in roots], len(self.outputs)
        return results[:count], [check._replace(has_failed=flag) for check, flag in zip(self.checks, results[count:])]


def _rebuilt(node: UOp, sources: tuple[UOp, ...], numbers: Numbers) -> UOp:
    if node.op is Op.MARK:
        return sources[0]
    if node.op is Op.RESHAPE:
        return reshaped(sources[0], node.arg)
    if node.op is Op.COPY:
        return _moved(sources[0], node.arg)
    return numbers(node.arg, node.dtype) if isinstance(node.arg, Slot) else node.with_src(sources)


def _moved(node: UOp, device: Device) -> UOp:
    """A value that goes through one device to another goes straight there."""
    if node.device is device:
        return node
    inner, views = node, []
    while inner.op is Op.RESHAPE or inner.op is Op.PERMUTE or inner.op is Op.MARK:
        views.append(inner)
        inner = inner.src[0]
    if inner.op is not Op.COPY:
        return LazyNode(Op.COPY, node.dtype, (node,), device)
    moved = _moved(inner.src[0], device)
    for view in reversed(views):
        moved = view.with_src((moved,))
    return moved


def placeholder(shape: Shape, dtype: DType, device: Device) -> Tensor:
    return Tensor._wrap(stored((object(),), shape, dtype, device))


@dataclass(frozen=True)
class Context:
    """What an operation is told as it is lowered: where its results go, and the shape and type of each."""

    device: Device
    results: Sequence[Spec | None] = ()
    checks: list[Check] = field(default_factory=list)
    _draws: Iterator[int] = field(default_factory=itertools.count)

    def expecting(self, results: Sequence[Spec | None], device: Device) -> Context:
        """For another operation of the same template."""
        return replace(self, device=device, results=results)

    @property
    def shape(self) -> Shape:
        assert self.results[0]
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        assert self.results[0]
        return self.results[0].dtype

    @property
    def exact(self) -> DType:
        """The type to compute the result in."""
        return dtypes.float32 if self.dtype.is_half else self.dtype

    def tensor(self, value: Any, dtype: DType) -> Tensor:
        """A tensor, a number, a size or a slot, as a tensor of that type."""
        if isinstance(value, Tensor):
            return value.astype(dtype, copy=False)
        if isinstance(value, Slot):
            node = UOp(Op.SCALAR, dtypes.float32 if dtype.is_half or dtype is dtypes.bool else dtype, (), value)
        else:
            node = as_node(value, dtype)
        return Tensor._wrap(UOp(Op.FILL, node.dtype, (node,), Place((), self.device)).cast(dtype))

    def key(self) -> UOp:
        """A scalar that is another random key for each draw of each call."""
        key = UOp(Op.SCALAR, dtypes.uint64, (), KEY)
        return key * _MIXER + draw if (draw := next(self._draws)) else key

    def refuse_if(self, is_bad: Tensor, error: type[Exception], message: str) -> None:
        if 0 not in is_bad.shape:
            self.checks.append(Check(is_bad.any(), error, message))
