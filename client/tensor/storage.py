"""Where a tensor's value is: computing it, reading it, moving it, and replacing it."""

from __future__ import annotations

import builtins
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from tgd.client.cluster import Cluster, Device
from tgd.client.lazy import realize as lazy
from tgd.client.lazy.arrays import download
from tgd.client.lazy.tracing import RECORDER, forbid_in_capture
from tgd.client.lazy.values import buffer_of, is_computed, is_sole_owner, reshaped, stored
from tgd.client.tensor.base import TensorBase, as_shape, live_values, pick_device
from tgd.compiler.ir.ops import OVERWRITES, Lineage, Op, Shape
from tgd.compiler.ir.uop import UOp
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.sizes import capacity
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import DTypeLike, as_dtype
from tgd.runtime.items import ExecItem


class Storage(TensorBase):
    __slots__ = ()

    _realizations: ClassVar[int] = 0

    def realize(self, *others: Storage) -> Self:
        """Starts computing this tensor, and any others along with it. It does not wait for them."""
        if RECORDER.get():
            tensors: tuple[Storage, ...] = (self, *others)
            for tensor in tensors:
                if not is_computed(tensor.uop) and tensor._own()._assigned_at is None:
                    tensor._become(tensor.contiguous().uop)
        else:
            self._realize(others, is_read=False)
        return self

    def _realize(self, others: tuple[Storage, ...], is_read: bool) -> None:
        Storage._realizations += 1
        lazy.realize([tensor._uop for tensor in (self, *others)], live_values, is_read)
        for tensor in (self, *others):
            node, tensor._assigned_at = tensor._uop, None
            if node.op is Op.BUFFER:
                buffer_of(node)
            elif node.lineage is Lineage.NONE and storage_of(node).lineage is Lineage.NONE:
                buffer_of(storage_of(node))
                tensor._uop = reshaped(storage_of(node), node.shape)

    def schedule(self, *others: Storage) -> list[ExecItem]:
        """The items that `realize` would run. If `Cluster.run` is given them, the tensors take their results."""
        forbid_in_capture("asks for a schedule")
        return lazy.schedule([tensor._uop for tensor in (self, *others)], live_values)

    def contiguous(self) -> Self:
        """The same value, stored in a buffer of its own rather than fused into what uses it."""
        return self.clone() if is_computed(self.uop) else self._then(Op.CONTIGUOUS)

    def clone(self) -> Self:
        """The same value. Tensors are values, so nothing is copied until one of the two is changed."""
        return self._wrap(self.uop)

    __copy__ = clone

    def __deepcopy__(self, memo: object) -> Self:
        twin = self.detach()
        twin.requires_grad = self._own()._requires_grad
        return twin

    def to(self, device: Device | None) -> Self:
        """The same value on another device. Between hosts it goes from daemon to daemon."""
        node, device = self.uop, pick_device(device)
        if device is node.device:
            return self
        if node.op is Op.BUFFER and not isinstance(node.arg.storage, Buffer):
            return self._wrap(stored(node.arg.storage, node.shape, node.dtype, device))
        if Cluster.of(device) is not Cluster.of(self.device):
            raise ValueError(f"{device} is in another cluster than {self.device}: go through .numpy()")
        return self._then(Op.COPY, device)

    def to_(self, device: Device | None) -> Self:
        """Moves this tensor itself, and its gradient."""
        if self.grad is not None:
            self.grad.to_(device)
        node = self.uop
        value = self._wrap(node.src[0] if self._own()._requires_grad else node)
        self._become(value.to(device).uop)
        return self

    def _replace(self, node: UOp) -> None:
        """Gives the tensor a new version, which was made from `self._current()`."""
        own = self._own()
        own._become(node)
        own._assigned_at = Storage._realizations

    def _current(self) -> UOp:
        """The version that an assignment starts from."""
        own = self._own()
        # Something that is assigned to at every step and never read must not hold on to all of those steps.
        if own._assigned_at not in (None, Storage._realizations) and not RECORDER.get():
            own._realize((), is_read=False)
            Storage._realizations -= 1
        return own._uop

    def _assign(self, value: UOp) -> None:
        old = self._current()
        has_memory = storage_of(old).op is Op.BUFFER or storage_of(old).op in OVERWRITES
        self._replace(UOp(Op.ASSIGN, old.dtype, (old, value)) if has_memory else value)

    @property
    def buffer(self) -> Buffer:
        """The tensor's memory, row-major. No other tensor shares it, so a write to it changes this one alone."""
        forbid_in_capture("asks for a tensor's buffer")
        self._realize((), is_read=False)
        return self._private_buffer()

    def _private_buffer(self) -> Buffer:
        if not is_sole_owner(self):
            source = buffer_of(storage_of(self._uop))
            copy = self.device.alloc(source.size)
            Cluster.of(self.device).run([ExecItem.copy(copy, source)])
            self._become(stored(copy, self.shape, self.dtype, self.device))
        return buffer_of(storage_of(self._uop))

    @classmethod
    def from_buffer(cls, buffer: Buffer, shape: Shape, dtype: DTypeLike) -> Self:
        """A tensor on the buffer's own memory: it sees later writes to the buffer, and assignments may reach it."""
        shape, kind = as_shape((shape,)), as_dtype(dtype)
        if (size := capacity(shape) * kind.itemsize) > buffer.size:
            raise ValueError(f"{kind}{list(shape)} takes {size} bytes, which is more than {buffer}")
        return cls._wrap(stored(buffer if size == buffer.size else buffer.view(0, size), shape, kind, buffer.device))

    def numpy(self) -> npt.NDArray[Any]:
        """The value, in a new array."""
        forbid_in_capture("reads a tensor's value")
        self._realize((), is_read=True)
        return download(self._uop)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        forbid_in_capture("reads a tensor's value")
        if builtins.int(self.numel()) != 1:
            raise ValueError(f"only a tensor of one element has a single value, and this one has shape {self.shape}")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor is on a device, so an array of it has to be a copy")
        return self.numpy().astype(dtype or self.dtype.dtype, copy=False)

    def __dlpack__(self, **options: Any) -> Any:
        if options.pop("copy", None) is False:
            raise BufferError("a tensor is on a device, so it can only be exported as a copy")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()
