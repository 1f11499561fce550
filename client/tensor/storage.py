"""Where a tensor's value is: computing it, reading it, moving it, and replacing it."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from tgd.client.cluster import Cluster, Device
from tgd.client.lazy import realize as lazy
from tgd.client.lazy.arrays import download
from tgd.client.lazy.holders import has_one_holder
from tgd.client.lazy.nodes import Hold, LazyNode, as_lazy
from tgd.client.lazy.replicas import survivor_of
from tgd.client.lazy.tracing import TRACER, forbid_in_capture
from tgd.client.lazy.values import buffers_of, copied, devices_of, is_computed, reshaped, send_unsent, split_of, stored
from tgd.client.tensor.arguments import as_shape
from tgd.client.tensor.base import Devices, TensorBase, pick_device, placed
from tgd.client.tensor.mixin import Self
from tgd.compiler.ir.arguments import Split
from tgd.compiler.ir.ops import OVERWRITES, Op
from tgd.compiler.ir.uop import Shape, UOp
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard.pieces import even_sizes
from tgd.compiler.sizes import capacity
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import DTypeLike, as_dtype
from tgd.runtime.errors import Error
from tgd.runtime.items import ExecItem
from tgd.runtime.origins import user_line

if TYPE_CHECKING:
    from tgd.client.tensor import Tensor


class Storage:
    __slots__ = ()

    def realize(self: Self, *others: Tensor) -> Self:
        """Starts computing this tensor, and any others along with it. It does not wait for them."""
        if TRACER.get():
            tensors: tuple[Tensor, ...] = (self, *others)
            for tensor in tensors:
                # It only has the value stored. A parameter has to stay the node that its gradient will reach.
                if not (
                    is_computed(tensor._node) or tensor._own()._requires_grad or tensor._own()._assigned_at is not None
                ):
                    tensor._set_value(tensor.contiguous()._node)
        else:
            self._realize(others, is_read=False)
        return self

    def _realize(self: Self, others: tuple[Tensor, ...], is_read: bool) -> Hold:
        """Returns this one's computed value, since another thread may give the tensor a new one at any time."""
        _cluster_of(self)._realizations += 1
        tensors: tuple[Tensor, ...] = self, *others
        nodes = [tensor._outside_capture()._own_node for tensor in tensors]
        value = Hold(nodes[0])
        lazy.realize(nodes, is_read)
        for tensor in tensors:
            tensor._assigned_at = None
        send_unsent(map(storage_of, nodes))
        return value

    def schedule(self: Self, *others: Tensor) -> list[ExecItem]:
        """The items that `realize` would run. If `Cluster.run` is given them, the tensors take their results."""
        forbid_in_capture("asks for a schedule")
        return lazy.schedule([self._node, *(tensor._node for tensor in others)])

    def contiguous(self: Self) -> Self:
        """The same value, stored in a buffer of its own rather than fused into what uses it."""
        return self.clone() if is_computed(self._node) else self._apply(Op.CONTIGUOUS)

    def clone(self: Self) -> Self:
        """The same value. Tensors are values, so nothing is copied until one of the two is changed."""
        return self._wrap(self._node if TRACER.get() else copied(self._node))

    def to(self: Self, device: Devices | None) -> Self:
        """The same value on another device. Between hosts it goes from daemon to daemon.

        On its own device, the result is this very tensor, as in PyTorch: `clone()` it to change only one of them.
        A sharded tensor is gathered. Given several devices that it is not yet on, a tensor is replicated.
        """
        home = pick_device(device)
        return self if home == self.device else self._wrap(placed(self._node, home))

    def to_(self: Self, device: Devices | None) -> Self:
        """Moves this tensor itself, and its gradient."""
        return self._move(lambda tensor: tensor.to(device))

    def shard(
        self: Self, devices: Sequence[Device], axis: int | None = None, sizes: Sequence[int] | None = None
    ) -> Self:
        """Splits the tensor along `axis`, or with None puts all of it on each device.

        `sizes` says how much each device gets. By default that is as even as can be.
        """
        group = pick_device(tuple(devices) if isinstance(devices, Iterable) else devices)
        if not isinstance(group, tuple):
            raise TypeError("shard takes a list of devices")
        if axis is None:
            if sizes is not None:
                raise ValueError("sizes need an axis to split along")
            return self._wrap(placed(self._node, group))
        if not self.ndim:
            raise IndexError("a tensor with no axes cannot be split")
        total = self._static_size(axis := self._axis(axis), "shard")
        parts = even_sizes(total, len(group)) if sizes is None else tuple(map(operator.index, sizes))
        if len(parts) != len(group) or sum(parts) != total or min(parts) < 0:
            raise ValueError(f"sizes {parts} do not split an axis of {total} over {len(group)} devices")
        return self._wrap(placed(self._node, group, Split(axis, parts)))

    def shard_(
        self: Self, devices: Sequence[Device], axis: int | None = None, sizes: Sequence[int] | None = None
    ) -> Self:
        """Shards this tensor itself, and its gradient."""
        return self._move(lambda tensor: tensor.shard(devices, axis, sizes))

    def shard_like(self: Self, other: Tensor) -> Self:
        """This tensor, laid out as another of its shape is. That one is computed, to see how it comes out."""
        if not isinstance(other.device, tuple):
            return self.to(other.device)
        if (layout := split_of(other.realize()._node)) is None:
            return self.shard(other.device)
        return self._wrap(reshaped(placed(reshaped(self._node, layout[1]), other.device, layout[0]), self.shape))

    def _move(self: Self, move: Callable[[Self], Self]) -> Self:
        if self.grad is not None:
            self.grad._move(move)
        node = self._node
        self._set_value(move(self._wrap(node.src[0] if self._own()._requires_grad else node))._node)
        return self

    def _replace(self: Self, node: UOp) -> None:
        """Gives the tensor a new version, which was made from `self._node_to_update()`."""
        own = self._own()
        node = as_lazy(node)
        node.origin = node.origin or user_line()
        own._set_value(node)
        own._assigned_at = _cluster_of(own)._realizations

    def _update(self: Self, node: UOp) -> None:
        """As `_replace`, but the tensor stays where it is, also if a sharded value went into the new version."""
        self._replace(self._wrap(node).to(self.device)._node)

    def _node_to_update(self: Self) -> UOp:
        """The version that an assignment starts from."""
        own = self._own()
        # Something that is assigned to at every step and never read must not hold on to all of those steps.
        if own._assigned_at not in (None, _cluster_of(own)._realizations) and not TRACER.get():
            own._realize((), is_read=False)
            _cluster_of(own)._realizations -= 1
        return own._own_node

    def _assign(self: Self, value: UOp) -> None:
        old = self._node_to_update()
        if self._own()._requires_grad is False:
            value = self._wrap(value).detach()._node
        if isinstance(old.device, tuple):  # the old value lends its memory, and its layout
            self._replace(
                UOp(
                    Op.ASSIGN,
                    old.dtype,
                    (old, self._wrap(value).to(self.device)._node if isinstance(value.device, tuple) else value),
                )
            )
            return
        assigned = LazyNode(Op.ASSIGN, old.dtype, (old, value))
        self._update(assigned if storage_of(old).op in (Op.BUFFER, *OVERWRITES) else value)

    @property
    def buffer(self: Self) -> Buffer:
        """The tensor's memory, row-major. No other tensor shares it, so a write to it changes this one alone.

        What is made from the tensor afterwards may share it, so ask for it again before each write.
        """
        forbid_in_capture("asks for a tensor's buffer")
        if isinstance(self.device, tuple):
            raise ValueError("a sharded tensor has no single buffer: gather it with .to(device)")
        self._realize((), is_read=False)
        self._make_private()
        return buffers_of(storage_of(self._own_node))[0]

    def _make_private(self: Self) -> None:
        """Sees to it that nothing else can see this computed tensor's memory."""
        if not has_one_holder(self._own_node):
            node, devices = storage_of(self._own_node), devices_of(self._own_node)
            copies = tuple(device.alloc(source.size) for device, source in zip(devices, buffers_of(node)))
            Cluster.of(devices[0]).run(map(ExecItem.copy, copies, buffers_of(node)))
            self._set_value(reshaped(stored(copies, node.shape, node.dtype, node.device, node.arg.split), self.shape))

    @classmethod
    def from_buffer(cls: type[Self], buffer: Buffer, shape: Shape, dtype: DTypeLike) -> Self:
        """A tensor on the buffer's own memory: it sees later writes to the buffer, and assignments may reach it."""
        shape, kind = as_shape((shape,)), as_dtype(dtype)
        if (size := capacity(shape) * kind.itemsize) > buffer.size:
            raise ValueError(f"{kind}{list(shape)} takes {size} bytes, which is more than {buffer}")
        return cls._wrap(stored((buffer if size == buffer.size else buffer.view(0, size),), shape, kind, buffer.device))

    def numpy(self: Self) -> npt.NDArray[Any]:
        """The value, copied into a new NumPy array. It waits for the value to be computed."""
        forbid_in_capture("reads a tensor's value")
        try:
            value = self._realize((), is_read=True)
        except Error:
            if (survivor := survivor_of(self._own_node)) is None:
                raise
            return self.to(survivor).numpy()
        return download(value.node)

    def tolist(self: Self) -> Any:
        """The value as nested Python lists, or as a number if the tensor has no axes. It waits for the value."""
        return self.numpy().tolist()

    def item(self: Self) -> Any:
        """The value of a tensor of one element, as a Python number. It waits for the value."""
        forbid_in_capture("reads a tensor's value")
        if builtins.int(self.numel()) != 1:
            raise ValueError(f"only a tensor of one element has a single value, and this one has shape {self.shape}")
        return self.numpy().item()

    def __bool__(self: Self) -> bool:
        return bool(self.item())

    def __int__(self: Self) -> int:
        return int(self.item())

    def __float__(self: Self) -> float:
        return float(self.item())

    def __format__(self: Self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)


def _cluster_of(tensor: TensorBase) -> Cluster:
    return devices_of(tensor._own_node)[0]._cluster
