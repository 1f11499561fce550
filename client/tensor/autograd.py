"""Reverse-mode differentiation of the lazy graph itself. There is no separate tape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from tgd.client.lazy.holders import count_tensors, tensors_built_on
from tgd.client.lazy.nodes import as_lazy
from tgd.client.lazy.plans import lock_of
from tgd.client.lazy.tracing import TRACER, forbid_in_capture
from tgd.client.lazy.values import (
    Copy,
    Detached,
    DifferentiableForm,
    GradientLeaf,
    History,
    buffers_of,
    is_computed,
    is_differentiable,
    is_unsent,
    output,
)
from tgd.client.tensor.base import TensorBase
from tgd.client.tensor.derivatives import derivative
from tgd.client.tensor.mixin import Self
from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import Lineage, Op
from tgd.compiler.ir.uop import Shape, UOp, toposort
from tgd.compiler.schedule.structure import storage_of
from tgd.runtime.errors import CaptureError


class Autograd:
    __slots__ = ()

    def gradient(
        self: Self, *targets: Self, gradient: Self | None = None, materialize_grads: bool = False
    ) -> list[Self]:
        """The gradient of this tensor with respect to each target. It can be differentiated again.

        A target has `requires_grad`, or was made directly, from data or by a function such as `Tensor.ones`.
        """
        with lock_of(self._node):
            order, nodes = _ancestry(self._node), [target._node for target in targets]
            for target in targets:
                target._check_can_be_target(order)
            if len(set(nodes)) < len(set(map(id, targets))):
                raise ValueError("two of the targets are one value, whose uses cannot be told apart: clone() one first")
            found = self._differentiate(order, set(nodes).__contains__, gradient)
        for target, node in zip(targets, nodes):
            if node not in found and not materialize_grads:
                raise ValueError(
                    f"no gradient reaches {target!r}: is it a float, was it used, and did it have requires_grad?"
                )
        # One tensor may be the gradient of several targets, or be the caller's own.
        return [found[node].clone() if node in found else target.zeros_like() for target, node in zip(targets, nodes)]

    def _check_can_be_target(self: Self, order: list[UOp]) -> None:
        """Equal expressions are one node, and a computed one forgets its past, so only a leaf's uses are all known."""
        node = self._node
        if self._own()._requires_grad:
            return
        is_shared = _is_result(node) and count_tensors(node) > 1
        if is_shared or (_parents(node) and not isinstance(node.arg, Copy)) or node.lineage is not Lineage.NONE:
            raise ValueError(f"{self!r} is computed from others: go on from its .detach().requires_grad_() instead")
        forbid_in_capture("asks for the gradient of a tensor without requires_grad")
        later = (other for other in order if _is_result(other) and other is not node)
        if any(not is_computed(node) or is_unsent(storage_of(node)) or _age(other) > _age(node) for other in later):
            raise ValueError(f"a value that may depend on {self!r} has been computed: give it requires_grad=True first")

    def backward(self: Self, gradient: Self | None = None, retain_graph: bool = False) -> Self:
        """Adds to the `grad` of each tensor with `requires_grad` that this one was computed from.

        Unless `retain_graph`, values on the way then forget their past as soon as they are computed.
        """
        with lock_of(self._node):  # a node that was computed meanwhile would lose its place in the order
            order = _ancestry(self._node)
            if not any(map(_is_gradient_leaf, order)) and self._node.lineage is Lineage.NONE:
                raise ValueError("backward() found no tensor with requires_grad=True behind this one")
            found = self._differentiate(order, _is_gradient_leaf, gradient)
            if not retain_graph:
                ours = toposort([*order, *(grad._node for grad in found.values())], is_differentiable)
                # Another forward pass shares the nodes that it has in common with this one.
                theirs = toposort(
                    (node for node in tensors_built_on(ours, is_differentiable) if node not in ours), is_differentiable
                )
                for node in ours.keys() - theirs.keys():
                    _free_history(node)
        leaves = [
            (leaf, grad)
            for node, grad in found.items()
            if (leaf := node.arg.tensor()) is not None and leaf.requires_grad
        ]
        # Gradients that pile up unread would keep all of their batches alive.
        if not TRACER.get() and (earlier := [leaf.grad for leaf, _ in leaves if leaf.grad is not None]):
            earlier[0].realize(*earlier[1:])
        with lock_of(self._node):  # other threads may be adding to the same gradients
            for leaf, grad in leaves:
                leaf.grad = grad.detach() if leaf.grad is None else leaf.grad + grad.detach()
        return self

    def _differentiate(
        self: Self, order: list[UOp], is_target: Callable[[UOp], bool], seed: Self | None
    ) -> dict[UOp, Self]:
        if not self.dtype.is_float:
            raise TypeError(f"only floats have gradients, and this tensor is {self.dtype}")
        if seed is None and self.numel() != 1:
            raise ValueError(
                f"a tensor of shape {self.shape} needs a gradient to start from: pass gradient=, or sum it"
            )
        if seed is not None and seed.shape != self.shape:
            raise ValueError(f"a gradient of shape {seed.shape} does not fit a tensor of shape {self.shape}")
        wanted: set[UOp] = set()
        for node in order:
            if is_target(node) or not wanted.isdisjoint(_parents(node)):
                wanted.add(node)
            elif not _parents(node):
                _check_has_no_past(node)
        pending: dict[UOp, Self] = {
            self._node: self.ones_like() if seed is None else seed.cast(self.dtype).to(self.device)
        }
        found = {}
        kernels = _kernel_outputs(order)
        for node in reversed(order):
            parts = self._kernel_gradients(kernels[node], pending) if node in kernels and node in wanted else []
            if node in wanted and node.op is not Op.CUSTOM and (g := pending.pop(node, None)) is not None:
                if is_target(node):
                    found[node] = g
                for which, source in enumerate(_parents(node) if node.op is Op.MARK else node.src):
                    if source in wanted and source in _parents(node) and not (node.op is Op.ASSIGN and which == 0):
                        parts.append((source, g if node.op is Op.MARK else g._source_gradient(node, which)))
            for source, part in parts:
                pending[source] = pending[source] + part if source in pending else part
        return found

    def _source_gradient(self: Self, node: UOp, which: int) -> Self:
        place = Place((), self.device)
        sources = [self._wrap(s if s.device else UOp(Op.FILL, s.dtype, (s,), place)) for s in node.src]
        part = derivative(self, self._wrap(node), cast(Any, sources), which)
        return cast(Self, part)._sum_to_shape(node.src[which].shape).to(sources[which].device)

    def _kernel_gradients(self: Self, outputs: list[UOp], pending: dict[UOp, Self]) -> list[tuple[UOp, Self]]:
        """Takes the gradients of one kernel's outputs from `pending`, and gives those of its tensors."""
        sources, custom = outputs[0].src, outputs[0].arg
        if custom.gradient is None:
            raise TypeError("this custom kernel has no gradient: give it a grad_fxn, or detach() its tensors")
        tensors = [self._wrap(output(sources, custom, at)) for at in range(len(sources))]
        given: dict[int, Self] = {}
        for node in outputs:
            tensors[at := node.arg.position] = self._wrap(node)
            if (g := pending.pop(node, None)) is not None:
                given[at] = given[at] + g if at in given else g
        gradients = [given[at] if at in given else tensors[at].zeros_like() for at in custom.outputs]
        results = custom.gradient(*gradients, *tensors)
        if not isinstance(results, tuple | list) or len(results) != len(sources):
            raise TypeError(f"grad_fxn returns a gradient, or None, for each of the kernel's {len(sources)} tensors")
        parts = []
        for at, (source, result) in enumerate(zip(sources, results)):
            if result is not None and source.dtype.is_float:
                part: Self = self._wrap(result) if isinstance(result, UOp) else result
                if not isinstance(part, TensorBase) or part.shape != source.shape:
                    raise ValueError(f"grad_fxn gave {part!r} for tensor {at}, which has shape {source.shape}")
                parts.append((source, part.cast(source.dtype).to(self._wrap(source).device)))
        return parts

    def _sum_to_shape(self: Self, shape: Shape) -> Self:
        """Undoes broadcasting."""
        lead = self.ndim - len(shape)
        axes = [axis for axis, size in enumerate(self.shape) if axis < lead or size != shape[axis - lead]]
        return self.sum(axes, keepdim=True).reshape(shape) if axes else self


def _parents(node: UOp) -> tuple[UOp, ...]:
    """The nodes that a gradient passes on to."""
    if isinstance(node.arg, Copy):
        return (next(original for ref in node.arg.originals if (original := ref()) is not None),)
    if node.op is Op.MARK:
        past = (
            node.arg.past
            if isinstance(node.arg, History)
            else node.arg.make()
            if isinstance(node.arg, DifferentiableForm)
            else None
        )
        return () if past is None else (past.node,)
    sources = node.src[1:] if node.op is Op.ASSIGN else () if node.op is Op.BITCAST else node.src
    return tuple(source for source in sources if source.dtype.is_float and source.device)


def _ancestry(root: UOp) -> list[UOp]:
    """The root and all that its gradient can reach, each after its parents."""
    order: dict[UOp, None] = {}
    stack = [(root, False)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((parent, False) for parent in _parents(node))]
    return list(order)


def _kernel_outputs(order: list[UOp]) -> dict[UOp, list[UOp]]:
    """Each custom kernel's outputs, under the first of them: a backward pass has all their gradients by then."""
    found: dict[object, list[UOp]] = {}
    for node in order:
        if node.op is Op.CUSTOM:
            found.setdefault((node.src, node.arg._replace(position=0)), []).append(node)
    return {outputs[0]: outputs for outputs in found.values()}


def _age(node: UOp) -> int:
    """Grows with the time at which a value was computed, or got its buffer."""
    storage = storage_of(node)
    return storage.arg.computed_at or buffers_of(storage)[0].handle


def _is_result(node: UOp) -> bool:
    return node.op is Op.BUFFER and bool(node.arg.computed_at)


def _is_gradient_leaf(node: UOp) -> bool:
    return node.op is Op.MARK and isinstance(node.arg, GradientLeaf)


def _free_history(node: UOp) -> None:
    if node.lineage is Lineage.LIVE and not _is_gradient_leaf(node):
        as_lazy(node).replace_form(
            node.op, node.src, Detached(Lineage.SPENT) if node.op is Op.MARK else node.arg, Lineage.SPENT
        )


def _check_has_no_past(node: UOp) -> None:
    """A gradient that ends here must not be one that should have gone on."""
    if node.lineage is Lineage.CAPTURED:
        raise CaptureError("a gradient cannot cross into or out of a jitted function: jit the whole step, or detach()")
    if node.lineage is Lineage.SPENT:
        raise ValueError("an earlier backward() has freed a part of this graph: pass retain_graph=True to that one")
