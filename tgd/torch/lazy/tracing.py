"""Runs PyTorch code on tgd's tensors, by recording what it does to stand-ins for them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tgd.client.cluster import Cluster
from tgd.client.cluster.connections.signals import uninterrupted
from tgd.client.lazy.values import scalar
from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import UOp
from tgd.compiler.sizes import is_static
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import DType, Number
from tgd.torch.lazy.memory import Memory, Value, memory_of, new_tensor, size_of, window_on, work_for
from tgd.torch.lazy.recipes import Layout, Ref, run_step
from tgd.torch.lazy.tape import THREAD
from tgd.torch.lazy.templates import KEY, Context, Slot
from tgd.torch.lazy.types import Unsupported, torch_type
from tgd.torch.lazy.windows import Ints, Window, dense_strides, is_dense, outermost_first, read


class NeedsValue(Exception):
    """The traced code reads a value, so what it does is not the same at each call."""


class Traced(NamedTuple):
    result: Any  # with tgd's tensors in the place of PyTorch's
    strides: list[Ints]  # of each tensor in the result
    changed: dict[int, Tensor]  # the new values of the operands that were written, by their ids


def call(context: Context, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What a PyTorch function gives for tgd's tensors."""
    return trace(context, function, args, kwargs, {}).result


def trace(
    context: Context,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strides: Mapping[int, Sequence[int]],
) -> Traced:
    """`strides` has, by id, those of the operands whose axes lie in an order of their own."""
    stand_ins: dict[int, tuple[torch.Tensor, Value]] = {}

    def stand_in(tensor: Tensor) -> torch.Tensor:
        if id(tensor) not in stand_ins:
            stand_ins[id(tensor)] = _stand_in(tensor, strides.get(id(tensor)))
        return stand_ins[id(tensor)][0].detach()

    with _tracing(Cluster.of(context.device)):
        args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
        result = function(*args, **kwargs)
        changed = {key: twin for key, (twin, first) in stand_ins.items() if memory_of(twin).value is not first}
        returned = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_cpu for tensor in returned):
            raise NeedsValue
        values = _values(context, [*returned, *changed.values()])
    return Traced(
        tree_map_only(torch.Tensor, lambda _: next(values), result),
        [compact_strides(tensor.shape, tensor.stride()) for tensor in returned],
        dict(zip(changed, values)),
    )


def compact_strides(shape: Sequence[int], strides: Sequence[int]) -> Ints:
    """Those of a copy of a tensor."""
    if is_dense(shape, strides):
        return tuple(strides)
    return dense_strides(shape, range(len(shape)) if 0 in strides else outermost_first(strides))


@contextlib.contextmanager
def _tracing(cluster: Cluster) -> Iterator[None]:
    before = THREAD.tracing_on
    with uninterrupted, torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        THREAD.tracing_on = cluster
        try:
            yield
        finally:
            THREAD.tracing_on = before


def _stand_in(tensor: Tensor, strides: Sequence[int] | None) -> tuple[torch.Tensor, Value]:
    if not is_static(tensor.shape):
        raise Unsupported("sizes that vary")
    shape = tuple(map(int, tensor.shape))
    strides = dense_strides(shape, range(len(shape))) if strides is None else compact_strides(shape, strides)
    layout = Layout(shape, strides, torch_type(tensor.dtype), tensor.device)
    value = Value(tensor.device, size_of(layout), tensor.permute(outermost_first(strides)))
    return new_tensor(layout, Memory(value)), value


def _values(context: Context, tensors: Sequence[torch.Tensor]) -> Iterator[Tensor]:
    values = [memory_of(tensor).value for tensor in tensors]
    work = work_for(values)
    leaves = list(work.leaves)
    memories: dict[Ref, Tensor] = {}

    def memory(ref: Ref, window: Window) -> Tensor | None:
        if isinstance(ref, int) and ref not in memories:
            # A buffer is a constant that the code has made.
            source = leaves[ref].source
            assert isinstance(source, Buffer | Tensor)
            memories[ref] = (
                source if isinstance(source, Tensor) else Tensor.from_buffer(source, (window.elements,), window.dtype)
            )
        return memories.get(ref)

    for step, (recipe, operands) in enumerate(work.steps):
        given = work.calls[step].numbers
        numbers = functools.partial(_number, given, context.key() if recipe.is_random else None)
        inputs = list(map(memory, operands, recipe.windows))
        results, checks = run_step(recipe, inputs, numbers, functools.partial(_start, given))
        memories |= {(step, position): result for position, result in enumerate(results)}
        context.checks.extend(checks)
    found = []
    for tensor, value, root in zip(tensors, values, work.roots):
        window, _ = window_on(tensor, value)
        if not window.elements or (whole := memory(root, window)) is None:
            found.append(Tensor.zeros(window.shape, dtype=window.dtype, device=value.device))
        else:
            found.append(read(window, whole, iter(())))
    return iter(found)


def _number(given: Sequence[Number], key: UOp | None, slot: Slot, dtype: DType) -> UOp:
    return key if key is not None and slot == KEY else scalar(given[slot.position], dtype)


def _start(given: Sequence[Number], position: int, last: int) -> int:
    return int(given[position])
