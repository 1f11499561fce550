"""The tables that say how each of PyTorch's operators is done, which the other files of this folder fill in.

A *lowering* is tensor code. It takes a Context and the operator's arguments, with the defaults filled in, and need not
mind its results' types or sizes of 1. A *composition* is PyTorch code in terms of other operators. It may read values,
and may return NotImplemented to leave a call to the lowering. PyTorch's own decompositions serve for the rest.

All of those run once for each kind of call. A *replacement* is PyTorch code that runs at every call, and that autograd
goes through.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

from tgd.client.tensor import Tensor
from tgd.compiler.sizes import product
from tgd.torch.lazy.templates import Context, Spec

F = TypeVar("F", bound=Callable[..., Any])
Operator: TypeAlias = Any  # an overload, such as `aten.add.Tensor`

aten = torch.ops.aten
LOWERINGS: dict[Operator, Callable[..., Any]] = {}
COMPOSITIONS: dict[Operator, Callable[..., Any]] = {}
REPLACEMENTS: dict[Operator, Callable[..., Any]] = {}
EXAMPLES: dict[Operator, Callable[..., Any]] = {}  # give the results on the meta device, where PyTorch does not
TAKING_SLOTS: set[Operator] = set()  # their floats may change from call to call

# A lowering finds what these say in its context.
_OF_THE_RESULT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "generator", "non_blocking"})


def has_kernel(op: Operator, key: str) -> bool:
    name = op.name()
    return bool(torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


def overloads(name: str) -> Iterator[Operator]:
    """Those of the operator that reach a device. An older PyTorch may lack it."""
    packet = getattr(aten, name, None)
    for op in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
        if torch._C._dispatch_has_kernel(op.name()) and not has_kernel(op, "CompositeImplicitAutograd"):
            yield op


def named(names: str) -> Iterator[Operator]:
    """`add` stands for each overload that changes no argument, and `add.Tensor` for that one."""
    for name, _, overload in (word.partition(".") for word in names.split()):
        for op in overloads(name):
            if op._overloadname == overload if overload else not op._schema.is_mutable:
                yield op


def _entering(table: dict[Operator, Callable[..., Any]], names: str) -> Callable[[F], F]:
    def enter(function: F) -> F:
        table.update(dict.fromkeys(named(names), function))
        return function

    return enter


def lowers(names: str, takes_slots: bool = False) -> Callable[[F], F]:
    TAKING_SLOTS.update(named(names) if takes_slots else ())
    return _entering(LOWERINGS, names)


def composes(names: str) -> Callable[[F], F]:
    return _entering(COMPOSITIONS, names)


def exemplifies(names: str) -> Callable[[F], F]:
    return _entering(EXAMPLES, names)


def replaces(names: str) -> Callable[[F], F]:
    return _entering(REPLACEMENTS, names)


def lower(context: Context, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor | None]:
    """The operator's results, in the shapes and the types that the context expects."""
    if all(spec is None or 0 in spec.shape for spec in context.results):
        return [spec and Tensor.zeros(spec.shape, dtype=spec.dtype, device=context.device) for spec in context.results]
    given, keywords = [], {}
    for at, parameter in enumerate(op._schema.arguments):
        value = args[at] if at < len(args) else kwargs.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            given.append(value)
        elif parameter.name not in _OF_THE_RESULT:
            keywords[parameter.name] = value
    results = tree_leaves(LOWERINGS[op](context, *given, **keywords))
    return [spec and _fitted(context, result, spec) for result, spec in zip(results, context.results, strict=True)]


def _fitted(context: Context, value: Any, spec: Spec) -> Tensor:
    if 0 in spec.shape or value is None:
        return Tensor.zeros(spec.shape, dtype=spec.dtype, device=context.device)
    result = context.tensor(value, spec.dtype)
    if result.shape == spec.shape:
        return result
    return result.reshape(spec.shape) if result.numel() == product(spec.shape) else result.expand(spec.shape)


def shaped_like(example: Any, leaves: Sequence[Any]) -> Any:
    """The leaves, in lists and tuples as the example's are."""
    return tree_unflatten(leaves, tree_structure(example))
