"""Where PyTorch's calls arrive. Each is looked up by its kind, and recorded. This is the path that has to be quick."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tgd.client.cluster import Cluster, Device
from tgd.runtime.buffer import Buffer
from tgd.torch.device.counters import Counter, with_counters
from tgd.torch.device.recipes import Request, recipe_for, takes_slots
from tgd.torch.lazy import seeds
from tgd.torch.lazy.memory import memory_of
from tgd.torch.lazy.recipes import Recipe
from tgd.torch.lazy.tape import THREAD, Tape, current_cluster
from tgd.torch.lazy.transfers import uploaded
from tgd.torch.lazy.types import NAME, Unsupported, tgd_device
from tgd.torch.lazy.windows import window_of
from tgd.torch.operators.complex_numbers import ON_PARTS
from tgd.torch.operators.table import Operator, aten
from tgd.torch.operators.variants import takes_lists, written_parameters

_MAX_RECIPES = 1 << 14
_NUMBERS = (float, Counter)
_CROSSING = (aten.copy_.default, aten.copy.default)  # their operands may be on two devices
_MAY_USE_CPU: ContextVar[bool] = ContextVar("may_use_cpu", default=False)


class _MixedDevices(RuntimeError):
    pass


class _Thread(threading.local):
    def __init__(self) -> None:
        self.being_made: set[object] = set()  # the kinds of call whose recipes are


_thread = _Thread()


@contextlib.contextmanager
def cpu_fallback() -> Iterator[None]:
    """Within the block, an operator that tgd lacks runs on the client's CPU, and does not raise an error.

    Each such call waits for its operands, and copies them there and its results back.
    """
    token = _MAY_USE_CPU.set(True)
    try:
        yield
    finally:
        _MAY_USE_CPU.reset(token)


def dispatch(op: Operator, *args: Any, **kwargs: Any) -> Any:
    try:
        return _record(op, args, kwargs)
    except Unsupported as error:
        if op in ON_PARTS and "torch.complex" in str(error):
            return ON_PARTS[op](*args, **kwargs)
        if THREAD.tracing_on:
            raise Unsupported(str(error) or op.name()) from None
        if _MAY_USE_CPU.get():
            return _on_cpu(op, args, kwargs)
        raise _refusal(op, error) from None


def dispatch_lists(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """For a `_foreach` operator. If its tensors share a storage or are on several devices, it takes them in turn."""
    try:
        return _record(op, args, kwargs)
    except (Unsupported, _MixedDevices):
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def _refusal(op: Operator, error: Unsupported) -> NotImplementedError:
    reason = f", since it lacks {error}" if str(error) not in ("", op.name()) else ""
    return NotImplementedError(
        f"tgd cannot run {op.name()}{reason}. Run it on .cpu() tensors, or within tgd.torch.cpu_fallback()"
    )


_takes_slots = functools.cache(takes_slots)


def _record(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind: list[Any] = [id(op), torch.get_default_dtype(), *kwargs]
    operands, memories, windows, floats = [], [], [], []
    starts: list[int] = []
    generator = device = None
    needs_gradient = False
    stack = [*args, *kwargs.values()][::-1]
    while stack:
        if isinstance(arg := stack.pop(), torch.Tensor):
            if (memory := getattr(arg.untyped_storage(), "memory", None)) is None:
                return _record(op, *_with_small_operands_sent(op, args, kwargs))
            value = memory.value
            window, own_starts = window_of(
                arg.shape, arg.stride(), arg.storage_offset(), arg.dtype, value.size, type(value.source) is Buffer
            )
            device = device or value.device
            kind += window, value.device
            operands.append(arg)
            memories.append(memory)
            windows.append(window)
            starts += own_starts
            needs_gradient = needs_gradient or arg.requires_grad
        elif isinstance(arg, _NUMBERS):
            if _takes_slots(op):
                floats.append(arg)
                kind.append(type(arg))
            else:
                kind.append(float(arg).hex())
        elif isinstance(arg, list | tuple):
            kind += list, len(arg)
            stack += arg[::-1]
        elif isinstance(arg, torch.Generator):
            generator = arg
        else:
            kind += type(arg), arg
    if (named := kwargs.get("device")) is not None:
        kind.append(device := tgd_device(named, Cluster.of(device) if device else current_cluster()))
    assert device
    tape, key = Tape.of(device), tuple(kind)
    if (recipe := tape.recipes.get(key)) is None:
        if not THREAD.tracing_on and (counting := with_counters(op, args, key, tape.recipes)):
            return _record(op, counting, kwargs)
        recipe = _make(tape, key, Request(op, args, kwargs, operands, windows, device))
    if not isinstance(recipe, Recipe):
        return recipe(*args, **kwargs)
    if len(recipe.written) > 1:
        written = {memories[at] for at in recipe.written}
        if len(written) < len(recipe.written):
            raise Unsupported("two outputs in one storage")
        if takes_lists(op) and sum(map(written.__contains__, memories)) > len(written):
            raise Unsupported("reading an output from another list")
    numbers = floats + starts
    if recipe.is_random:
        numbers.append(0 if THREAD.tracing_on else seeds.next_key(generator))
    if needs_gradient := needs_gradient and torch.is_grad_enabled():
        keep_backward_on_this_thread()
    made = tape.record(recipe, memories, numbers, needs_gradient)
    if type(returns := recipe.returns) is int:
        return made[returns] if returns >= 0 else operands[~returns]
    return _filled(returns, made, operands)


def keep_backward_on_this_thread() -> None:
    """Autograd has a thread for only the first device of a back end in Python. One thread also fixes the order."""
    torch._C._set_multithreading_enabled(False)


def _filled(returns: Any, made: Sequence[torch.Tensor], operands: Sequence[torch.Tensor]) -> Any:
    if isinstance(returns, int):
        return made[returns] if returns >= 0 else operands[~returns]
    return returns and tuple([_filled(part, made, operands) for part in returns])


def _make(tape: Tape, key: object, request: Request) -> Recipe | Callable[..., Any]:
    op, devices = request.op, {memory_of(operand).value.device: operand.device for operand in request.operands}
    if len({Cluster.of(device) for device in (*devices, request.device)}) > 1:
        raise RuntimeError(f"the operands of {op.name()} belong to different clusters: go through .cpu()")
    if len(devices) > 1 and op not in _CROSSING:
        raise _mixed(op, *list(devices.values())[:2])
    if key in _thread.being_made:  # its decomposition has led back to it
        raise Unsupported
    _thread.being_made.add(key)
    try:
        recipe = recipe_for(request)
    finally:
        _thread.being_made.discard(key)
    if len(tape.recipes) >= _MAX_RECIPES:
        tape.recipes.clear()
    tape.recipes[key] = recipe
    return recipe


def _mixed(op: Operator, first: torch.device, second: torch.device) -> RuntimeError:
    return _MixedDevices(
        f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}, "
        f"in a call of {op.name()}"
    )


def _by_name(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((parameter.name for parameter in op._schema.arguments), args)) | kwargs


def _with_small_operands_sent(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """As on a GPU, a tensor with no axes and a tensor of indices may be on the CPU."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    ours = next((tensor for tensor in tensors if tensor.device.type == NAME), None)
    device: Device = tgd_device(kwargs["device"], current_cluster()) if ours is None else memory_of(ours).value.device
    given = _by_name(op, args, kwargs)
    indices = tree_leaves(given.get("indices")) if isinstance(given.get("indices"), list) else []
    written = tree_leaves([given.get(name) for _, name in written_parameters(op)])

    def sent(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type == NAME:
            return tensor
        is_small = not tensor.ndim or id(tensor) in map(id, indices)
        if not (tensor.is_cpu and is_small) or id(tensor) in map(id, written):
            raise _mixed(op, kwargs["device"] if ours is None else ours.device, tensor.device)
        return uploaded(tensor, device)

    return tree_map_only(torch.Tensor, sent, (args, kwargs))


def _on_cpu(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]
    copies = {id(tensor): tensor.cpu() for tensor in tensors}
    given = _by_name(op, args, kwargs)
    device = kwargs.get("device") or tensors[0].device
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
    result = op(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))
    originals = {}
    for target in tree_leaves([given.get(name) for _, name in written_parameters(op)]):
        if (copy := copies.get(id(target))) is not None:
            originals[id(copy)] = (target if target.shape == copy.shape else target.resize_(copy.shape)).copy_(copy)

    def back(tensor: torch.Tensor) -> torch.Tensor:
        return originals[id(tensor)] if id(tensor) in originals else tensor.to(device)

    return tree_map_only(torch.Tensor, back, result)
