"""A replicated value outlives any of its hosts but the last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from tgd.client.cluster import Device
from tgd.client.lazy.values import devices_of
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.runtime.buffer import Buffer
from tgd.runtime.errors import Error, HostLost

T = TypeVar("T")


def read_any(replicas: Sequence[Buffer], read: Callable[[Buffer], T]) -> T:
    """Reads the first that no host's loss has taken or spoiled."""
    for replica in replicas[:-1]:
        try:
            return read(replica)
        except Error as error:
            if not (isinstance(error, HostLost) or cast(Device, replica.device)._is_lost):
                raise
    return read(replicas[-1])


def survivor_of(node: UOp) -> Device | None:
    """The first of a value's devices that is left, if some are lost."""
    left = [device for device in devices_of(node) if not device._is_lost]
    return left[0] if 0 < len(left) < len(devices_of(node)) else None


def rescued(node: UOp, wanted: Sequence[Device]) -> UOp:
    """The value, in a form that gets to these devices without any that is lost, if there is one."""
    if (survivor := survivor_of(node)) is None:
        return node
    if node.op is Op.SHARD:  # it has yet to be spread out
        return rescued(node.src[0], wanted)
    return node if set(wanted) <= set(devices_of(node)) else UOp(Op.COPY, node.dtype, (node,), survivor)
