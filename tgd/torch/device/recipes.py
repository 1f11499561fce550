"""Works out the recipe for a kind of call, the first time that it is made."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.torch.device.counters import Counter
from tgd.torch.lazy.memory import memory_of
from tgd.torch.lazy.recipes import Layout, Recipe
from tgd.torch.lazy.templates import Context, Slot, Spec, Template, placeholder
from tgd.torch.lazy.tracing import NeedsValue, compact_strides, trace
from tgd.torch.lazy.types import Unsupported, tgd_type, torch_device, torch_type
from tgd.torch.lazy.windows import Ints, Window
from tgd.torch.operators import COMPOSITIONS, LOWERINGS, TAKING_SLOTS
from tgd.torch.operators.table import EXAMPLES, Operator, aten, lower, shaped_like
from tgd.torch.operators.variants import functional_form, written_parameters

_FILLS = (aten.fill_, aten.zero_, aten.masked_fill_, aten.index_fill_)  # which may write an element twice
_CONVERSIONS = (aten.copy_, aten.fill_)


class Request(NamedTuple):
    """A call, with a copy of each tensor that is no other argument, and the window of each."""

    op: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    operands: Sequence[torch.Tensor]
    windows: Sequence[Window]
    device: Device  # of the results


class _Results(NamedTuple):
    tree: Any
    strides: Sequence[Ints]
    changed: Mapping[int, Tensor]


def takes_slots(op: Operator) -> bool:
    return functional_form(op) in TAKING_SLOTS


def recipe_for(request: Request) -> Recipe | Callable[..., Any]:
    """A function in place of a recipe is to be run at each call, as what it does depends on the values."""
    op, args, kwargs, operands, windows, device = request
    inputs = [placeholder(w.shape, w.dtype, memory_of(t).value.device) for t, w in zip(operands, windows)]
    floats, tensors = itertools.count(), iter(inputs)
    symbolic = tree_map_only(torch.Tensor, lambda _: next(tensors), (args, kwargs))
    if takes_slots(op):
        symbolic = tree_map_only((float, Counter), lambda x: Slot(next(floats), is_whole=type(x) is Counter), symbolic)
    positions = {id(tensor): at for at, tensor in enumerate(inputs)}
    targets = [positions[id(tensor)] for tensor in _written(op, *symbolic)]
    context, form = Context(device), (op if op in COMPOSITIONS else functional_form(op) or op)
    if form is not op:
        defaults = [each.default_value for each in op._schema.arguments[len(args) :] if not each.kwarg_only]
        symbolic = [*symbolic[0], *defaults], _without_outs(op, form, symbolic[1], request, targets)
        request = request._replace(args=[*args, *defaults], kwargs=_without_outs(op, form, kwargs, request, targets))
    strides = {id(tensor): window.strides for tensor, window in zip(inputs, windows)}
    results = None
    for function in _ways(form):
        try:
            if function is None:
                results = _lowered(context, form, request, *symbolic)
            elif (
                results := _Results(*trace(context, function, symbolic[0], symbolic[1], strides))
            ).tree is NotImplemented:
                continue
        except NeedsValue:
            assert function
            return function if form is op else _then_written(op, form, request.kwargs.keys())
        break
    assert results
    values = [leaf for leaf in tree_leaves(results.tree) if leaf is not None]
    if not all(isinstance(value, Tensor) for value in values):
        return _ways(form)[0] or op
    written = {positions[key]: value for key, value in results.changed.items()}
    made: list[Layout] = []
    if form is not op:
        if any(value.shape != windows[at].shape for at, value in zip(targets, values)):
            return _resizing(op, [windows[at].shape for at in targets], [value.shape for value in values])
        written |= {at: _converted(op, value, windows[at]) for at, value in zip(targets, values, strict=True)}
    if op._schema.is_mutable and (form is not op or all(each.alias_info for each in op._schema.returns)):
        values, returned = [], tuple(~at for at in targets[: len(op._schema.returns)])
        returns = returned[0] if len(returned) == 1 else returned or None
    else:
        made = [
            Layout(tuple(map(int, value.shape)), own, torch_type(value.dtype), value.device)
            for value, own in zip(values, results.strides)
        ]
        numbers = itertools.count()
        returns = tree_map_only(Tensor, lambda _: next(numbers), results.tree)
    written = {at: value for at, value in written.items() if windows[at].elements}
    if op.overloadpacket not in _FILLS and any(windows[at].repeats_elements for at in written):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory location. "
            "Please clone() the tensor before performing the operation."
        )
    template = Template(inputs, [*values, *written.values()], context.checks)
    return Recipe(
        str(op.overloadpacket), template, windows, made, list(written), next(floats), template.is_random, returns
    )


def _ways(op: Operator) -> list[Callable[..., Any] | None]:
    """In the order in which they are tried. None stands for the lowering."""
    ways: list[Callable[..., Any] | None] = [COMPOSITIONS[op]] if op in COMPOSITIONS else []
    if op in LOWERINGS:
        return [*ways, None]
    if ways or op in decomposition_table:
        return ways or [decomposition_table[op]]
    raise Unsupported


def _written(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    given = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_parameters(op)]
    return [leaf for leaf in tree_leaves(given) if leaf is not None]


def _without_outs(
    op: Operator, form: Operator, kwargs: Mapping[str, Any], request: Request, targets: Sequence[int]
) -> dict[str, Any]:
    """The keywords for the functional form. Where that can be told a type, it is told the one that is written."""
    outs = {parameter.name for parameter in op._schema.arguments if parameter.is_out}
    found = {name: value for name, value in kwargs.items() if name not in outs}
    takes = {parameter.name for parameter in form._schema.arguments if parameter.kwarg_only}
    if outs and "dtype" in takes and found.get("dtype") is None:
        found["dtype"] = request.operands[targets[0]].dtype
    return found | ({"device": torch_device(request.device)} if outs and "device" in takes else {})


def _lowered(
    context: Context, op: Operator, request: Request, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> _Results:
    """PyTorch's meta device checks the arguments, and says what shapes, types and strides the results have."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (request.args, dict(request.kwargs)))
        if any(parameter.name == "device" for parameter in op._schema.arguments):
            meta_kwargs |= {"device": "meta", "pin_memory": None}
        example = (EXAMPLES.get(op) or op)(*meta_args, **meta_kwargs)
    leaves = tree_leaves(example)
    specs = [None if leaf is None else Spec(tuple(leaf.shape), tgd_type(leaf.dtype)) for leaf in leaves]
    results = lower(context.expecting(specs, context.device), op, args, kwargs)
    strides = [compact_strides(leaf.shape, leaf.stride()) for leaf in leaves if leaf is not None]
    return _Results(shaped_like(example, results), strides, {})


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _converted(op: Operator, value: Tensor, window: Window) -> Tensor:
    have, wanted = torch_type(value.dtype), torch_type(window.dtype)
    if op.overloadpacket not in _CONVERSIONS and not torch.can_cast(have, wanted):
        raise RuntimeError(f"result type {have} can't be cast to the desired output type {wanted}")
    return value.cast(window.dtype)


def _resizing(op: Operator, have: Sequence[Ints], needed: Sequence[Any]) -> Callable[..., Any]:
    if not any(parameter.is_out for parameter in op._schema.arguments):
        raise RuntimeError(f"output with shape {list(have[0])} doesn't match the broadcast shape {list(needed[0])}")

    def resize_and_run(*args: Any, **kwargs: Any) -> Any:
        for target, shape in zip(_written(op, args, kwargs), needed):
            target.resize_(shape)
        return op(*args, **kwargs)

    return resize_and_run


def _then_written(op: Operator, form: Operator, keywords: Any) -> Callable[..., Any]:
    kept = set(keywords)

    def run_and_write(*args: Any, **kwargs: Any) -> Any:
        targets = _written(op, args, kwargs)
        results = tree_leaves(form(*args, **{name: value for name, value in kwargs.items() if name in kept}))
        for target, result in zip(targets, results, strict=True):
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
        return targets[0] if len(targets) == 1 else tuple(targets)

    return run_and_write
