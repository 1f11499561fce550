"""Collectives on one tensor per device. Each is a change of layout of a sharded tensor, so it is lazy, can be
captured, and has a gradient."""

from __future__ import annotations

from collections.abc import Sequence

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.client.tensor.base import pick_device
from tgd.compiler.ir.arguments import Sharding, Split
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.shard.pieces import even_sizes

_OPS = {"sum": Op.ADD, "max": Op.MAX, "min": Op.MIN}


def all_reduce(tensors: Sequence[Tensor], op: str = "sum") -> list[Tensor]:
    """The sum, max or min of the tensors, with the very same bits on each one's device."""
    return _replicas(_reduced(tensors, op, "all_reduce"))


def replicated_sum(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of the tensors, as one tensor that is whole on each one's device."""
    total = _reduced(tensors, "sum", "replicated_sum")
    return total.shard(total.device)


def reduce_scatter(tensors: Sequence[Tensor], op: str = "sum") -> list[Tensor]:
    """The sum, max or min of the tensors, cut along axis 0 into a part for each device."""
    total = _reduced(tensors, op, "reduce_scatter")
    if not total.ndim:
        raise ValueError("reduce_scatter needs tensors with at least one axis")
    return _parts(total.shard(total.device, 0), 0)


def all_gather(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors end to end along axis 0, on each one's device. They may differ in length."""
    return _replicas(_joined(tensors, "all_gather"))


def broadcast(tensor: Tensor, devices: Sequence[Device]) -> list[Tensor]:
    """The tensor on each of the devices."""
    if not isinstance(tensor, Tensor) or isinstance(devices, Device):
        raise TypeError("broadcast takes one tensor and a list of devices")
    return _replicas(tensor.shard(devices))


def all_to_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor is cut along axis 0 into a part for each device, which gets its parts end to end."""
    stacked = _stacked(tensors, "all_to_all")
    if stacked.ndim < 2:
        raise ValueError("all_to_all needs tensors with at least one axis")
    return [part.flatten(0, 1) for part in _parts(stacked.shard(stacked.device, 1), 1)]


def _joined(tensors: Sequence[Tensor], name: str) -> Tensor:
    _check(tensors, name, skip=1)
    devices = pick_device([tensor.device for tensor in tensors])
    if not isinstance(devices, tuple) or not tensors[0].ndim:
        raise ValueError(f"{name} needs tensors with at least one axis")
    split = Split(0, tuple(tensor._static_size(0, name) for tensor in tensors))
    return Tensor(UOp(Op.JOIN, tensors[0].dtype, tuple(tensor._node for tensor in tensors), Sharding(devices, split)))


def _stacked(tensors: Sequence[Tensor], name: str) -> Tensor:
    _check(tensors, name, skip=0)
    return _joined([tensor.unsqueeze(0) for tensor in tensors], name)


def _reduced(tensors: Sequence[Tensor], op: str, name: str) -> Tensor:
    if op not in _OPS:
        raise ValueError(f'{name} takes "sum", "max" or "min", not {op!r}')
    return _stacked(tensors, name)._reduce(_OPS[op], 0, keepdim=False)


def _check(tensors: Sequence[Tensor], name: str, skip: int) -> None:
    if not isinstance(tensors, list | tuple) or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise TypeError(f"{name} takes a list of tensors")
    devices = [tensor.device for tensor in tensors]
    if not devices or len(set(devices)) < len(devices) or not all(isinstance(device, Device) for device in devices):
        raise ValueError(f"{name} takes one tensor for each device, and these are on {devices}")
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(f"{name} needs one type, not {[tensor.dtype for tensor in tensors]}")
    if len({(tensor.ndim, tensor.shape[skip:]) for tensor in tensors}) > 1:
        raise ValueError(f"{name} cannot combine the shapes {[tensor.shape for tensor in tensors]}")


def _replicas(tensor: Tensor) -> list[Tensor]:
    whole = tensor.shard(tensor.device)
    return [whole.to(device) for device in whole.device]


def _parts(tensor: Tensor, axis: int) -> list[Tensor]:
    sizes = even_sizes(int(tensor.shape[axis]), len(tensor.device))
    return [part.to(device) for part, device in zip(tensor.split(sizes, axis), tensor.device)]
