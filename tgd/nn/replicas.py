"""Moves a data-parallel run to another set of devices, as hosts are lost and come back."""

from __future__ import annotations

from collections.abc import Sequence

from tgd.client.cluster import Cluster, Device
from tgd.client.cluster.connections.signals import uninterrupted
from tgd.client.lazy.tracing import forbid_in_capture
from tgd.client.lazy.values import devices_of
from tgd.client.tensor import Tensor
from tgd.client.tensor.base import pick_device, split_of_value
from tgd.nn.optim import Optimizer
from tgd.nn.state import get_parameters
from tgd.runtime.errors import HostLost


def replicate(model: object, devices: Sequence[Device], optimizer: Optimizer | None = None) -> bool:
    """Replicates a model's tensors and its optimizer's state on `devices`, and waits until they are there.

    All values come from one device that is left, since a host's loss can leave the replicas a step apart. Gradients
    are dropped. If a part of the optimizer's sharded state is lost, the optimizer starts anew from the weights, and the
    result is False. If it raises, as when another host is lost meanwhile, nothing has changed.
    """
    forbid_in_capture("moves a model to other devices")
    if isinstance(devices, Sequence) and not devices:
        raise ValueError("there is no device to replicate the model on")
    if not isinstance(group := pick_device(devices), tuple):
        raise TypeError("replicate takes a list of devices")
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"replicate takes one optimizer or None, not a {type(optimizer).__name__}")
    state = [each for each in get_parameters(optimizer._state()) if each is not optimizer.lr] if optimizer else []
    is_intact = not any(map(_has_lost_a_part, state))
    kept = get_parameters([model, [optimizer.params, optimizer.buffers, optimizer.lr] if optimizer else []])
    if not kept:
        raise ValueError(f"replicate finds no tensor in {model!r}")
    sources = {id(tensor): _source(tensor) for tensor in (kept + state if is_intact else kept)}
    cluster, involved = Cluster.of(group[0]), {*group, *sources.values()}
    cluster._settle(involved)  # the errors of steps that were under way are not this call's
    owners = optimizer._owners() if optimizer else {}
    values: dict[int, Tensor] = {}
    for tensor in kept + state:
        if source := sources.get(id(tensor)):
            whole = tensor.detach().to(source)
        else:
            whole = Tensor.zeros(tensor.shape, dtype=tensor.dtype, device=group[0])
        if optimizer and id(tensor) in owners:
            values[id(tensor)] = optimizer._laid_out(whole, values[id(owners[id(tensor)])]).realize()
        else:
            values[id(tensor)] = whole.shard(group).realize()
    if errors := cluster._settle(involved):
        raise errors[0]
    with uninterrupted:
        for tensor in kept + state:
            tensor.grad = None
            tensor.replace(values[id(tensor)])
    return is_intact


def _has_lost_a_part(tensor: Tensor) -> bool:
    return any(device._is_lost for device in devices_of(tensor._node)) and split_of_value(tensor._node) is not None


def _source(tensor: Tensor) -> Device:
    """The device to take a tensor from. It is the same for all tensors that are on the same devices."""
    left = [device for device in devices_of(tensor._node) if not device._is_lost]
    if not left or _has_lost_a_part(tensor):
        raise HostLost(f"{tensor!r} is lost with its hosts: start again from a checkpoint")
    # On a daemon of release 0.1.0, a step that was cut short has left the tensor invalid.
    return min(left, key=lambda device: (not device.info.takes_guard, repr(device)))
