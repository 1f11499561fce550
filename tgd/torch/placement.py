"""Spreads a model's layers over devices.

Each layer moves its inputs to its own device, and its outputs back to the first. So all the code between the layers
sees one device. The detour costs nothing: a value that goes through one device to another is sent straight there.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tgd.client.cluster import Device
from tgd.client.cluster.connecting import default_cluster
from tgd.runtime.devices import format_bytes
from tgd.runtime.errors import OutOfMemory
from tgd.runtime.memory_pool import block_size
from tgd.torch.lazy.memory import memory_of
from tgd.torch.lazy.tape import Tape
from tgd.torch.lazy.types import NAME, tgd_device, torch_device

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_UNCALLED = (nn.ParameterList, nn.ParameterDict)


def distribute(model: nn.Module, devices: Sequence[Any] | None = None) -> nn.Module:
    """Spreads a model's layers over devices, in order and in proportion to their free memory, and returns the model.

    `devices` are names such as `"tgd:1"`, numbers, or a cluster's devices. By default they are all of the default
    cluster's. The model takes its inputs from any device, and gives its outputs on the first.
    """
    chosen = _chosen(devices)
    Tape.of(chosen[0]).flush()
    free = {device: device.memory_free for device in chosen}
    for tensor in _tensors(model).values():
        if tensor.device.type == NAME and (device := memory_of(tensor).value.device) in free:
            free[device] += block_size(tensor.nbytes)
    layers = list(dict.fromkeys(_layers(model, _size(model) * min(free.values()) / max(sum(free.values()), 1))))
    homes = _homes(model, layers, free)
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), _Mover)]:
                del hooks[key]
    first, inside = torch_device(chosen[0]), {module for layer in layers for module in layer.modules()}
    for layer, device in homes.items():
        layer.to(torch_device(device))
        if device is not chosen[0]:
            layer.register_forward_pre_hook(_Mover(torch_device(device)).inputs, with_kwargs=True, prepend=True)
            layer.register_forward_hook(_Mover(first).outputs)
    for module in model.modules():
        if module not in inside:
            module._apply(lambda tensor: tensor.to(first), recurse=False)
    model.register_forward_pre_hook(_Mover(first).inputs, with_kwargs=True, prepend=True)
    return model


class _Mover:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self._moved((args, kwargs))

    def outputs(self, module: nn.Module, args: Any, result: Any) -> Any:
        return self._moved(result)

    def _moved(self, tree: Any) -> Any:
        if isinstance(tree, nn.utils.rnn.PackedSequence):  # whose batch sizes stay on the CPU
            return tree.to(self.device)
        if type(tree) is tuple:
            return tuple(map(self._moved, tree))
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), tree)


def _chosen(devices: Sequence[Any] | None) -> list[Device]:
    cluster = default_cluster()

    def found(device: Any) -> Device:
        if isinstance(device, Device):
            if device not in cluster.devices:
                raise ValueError(f"{device} is not a device of the default cluster, {cluster}")
            return device
        if (named := torch.device(NAME, device) if isinstance(device, int) else torch.device(device)).type != NAME:
            raise ValueError(f"a model is distributed over tgd's devices, and {named} is not one")
        return tgd_device(named, cluster)

    if isinstance(devices, str):
        raise TypeError(f"devices is a list, such as [{devices!r}]")
    chosen = list(cluster.devices if devices is None else map(found, devices))
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"a model is distributed over one or more different devices, not over {devices}")
    return chosen


def _tensors(module: nn.Module) -> dict[int, torch.Tensor]:
    return {id(tensor): tensor for tensor in itertools.chain(module.parameters(), module.buffers())}


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(block_size(tensor.nbytes) for tensor in tensors)


def _size(module: nn.Module) -> int:
    return _bytes(_tensors(module).values())


def _layers(module: nn.Module, share: float) -> Iterator[nn.Module]:
    """The parts that stay whole: a list's items, and a module's children. `share` is the least that a device gets."""
    for child in module.children():
        if isinstance(child, _UNCALLED) or not _tensors(child):
            continue
        has_lists = any(isinstance(inner, _LISTS) and len(inner) > 1 for inner in child.modules())
        is_large = _size(child) > share * (0.5 if has_lists else 1)
        # PyTorch's own layers use their children's weights directly.
        can_split = next(child.children(), None) is not None and (
            has_lists or not type(child).__module__.startswith("torch.nn")
        )
        is_called = type(child).forward is not nn.Module.forward
        yield from _layers(child, share) if (is_large and can_split) or not is_called else [child]


def _homes(model: nn.Module, layers: Sequence[nn.Module], free: dict[Device, int]) -> dict[nn.Module, Device]:
    """Layers that share a weight share a device, and the first device has the weights that are in no layer."""
    devices, inside = list(free), {module for layer in layers for module in layer.modules()}
    outside = [module for module in model.modules() if module not in inside]
    loose = {id(t): t for m in outside for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))}
    groups: list[tuple[list[nn.Module], dict[int, torch.Tensor]]] = [([], loose)]
    for layer in layers:
        own = _tensors(layer)
        tied = [group for group in groups if not group[1].keys().isdisjoint(own)] or [([], {})]
        members, tensors = tied[0]
        for others, theirs in [*tied[1:], ([layer], own)]:
            members += others
            tensors |= theirs
        groups = [group for group in groups if not any(group is other for other in tied[1:])]
        groups += [] if any(group is tied[0] for group in groups) else [tied[0]]
    sizes = [_bytes(tensors.values()) for _, tensors in groups]
    counts = _counts(sizes, list(free.values()))
    if counts is None:
        raise OutOfMemory(
            f"{type(model).__name__} needs {format_bytes(sum(sizes))}, in layers of up to {format_bytes(max(sizes))}, "
            f"and its devices have {', '.join(map(format_bytes, free.values()))} free"
        )
    homes = [device for device, count in zip(devices, counts) for _ in range(count)]
    return {layer: device for (members, _), device in zip(groups, homes) for layer in members}


def _counts(sizes: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """How many parts each device takes in turn, so that the fullest is as empty as can be. None if they do not fit."""

    def filled(share: float) -> list[int] | None:
        counts: list[int] = []
        for room in rooms:
            counts.append(sum(total <= room * share for total in itertools.accumulate(sizes[sum(counts) :])))
        return counts if sum(counts) == len(sizes) and counts[0] else None

    low, high = 0.0, 1.0
    for _ in range(50):
        low, high = (low, middle) if filled(middle := (low + high) / 2) else (middle, high)
    return filled(high)
