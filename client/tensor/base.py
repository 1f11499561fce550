"""What a tensor is: a lazy value that can be replaced, with a gradient if it wants one."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias, cast

from tgd.client.cluster import Cluster, Device, default_device
from tgd.client.lazy.arrays import as_array, upload
from tgd.client.lazy.nodes import LazyNode, as_ir, as_lazy, new_lifetime
from tgd.client.lazy.replicas import rescued
from tgd.client.lazy.tracing import TRACER, Tracer, size_as
from tgd.client.lazy.values import DETACHED, GradientLeaf, detached, devices_of, is_unsent, mark, stored
from tgd.client.tensor.training import WithTraining, is_training, train
from tgd.compiler.ir.arguments import Place, Sharding, Split
from tgd.compiler.ir.ops import INDEX, Lineage, Op
from tgd.compiler.ir.uop import Shape, Size, UOp, toposort
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard.distribute import distribute
from tgd.compiler.sizes import is_static, product, tidy
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, DTypeLike, as_dtype
from tgd.runtime.origins import user_line

Devices: TypeAlias = Device | Sequence[Device]
Axes: TypeAlias = int | Sequence[int] | None
UNREAD: Any = object()  # a stand-in's gradient, until the captured function reads or sets it

_UNNAMED = frozenset({Op.BUFFER, Op.RESHAPE, Op.MARK})  # they take no memory and no kernel of their own


class TensorBase(metaclass=WithTraining):
    __slots__ = (
        "__weakref__", "_assigned_at", "_grad", "_lifetime", "_listeners", "_own_node", "_requires_grad", "_tracer",
    )  # fmt: skip

    training: ClassVar[bool] = cast(bool, property(lambda _: is_training(), doc=is_training.__doc__))
    train = staticmethod(train)

    _own_node: LazyNode  # which the tensor holds. Operations read `_node`, so that a capture sees them
    _lifetime: object
    _grad: Self | None
    _requires_grad: bool | None
    _tracer: Tracer | None  # of the capture that it was made in
    _assigned_at: int | None
    _listeners: tuple[weakref.WeakMethod[Callable[[], None]], ...]  # each is called at its next change

    def __init__(
        self,
        data: Any,
        device: Devices | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        """`data` is a number, nested lists, an array, anything with DLPack, a bound Variable, a UOp or a Tensor."""
        kind = None if dtype is None else as_dtype(dtype)
        if isinstance(data, TensorBase):
            data = data.detach()._node
        if not isinstance(data, UOp):
            home = pick_device(device)
            node: UOp = placed(upload(as_array(data, kind), kind, home[0] if isinstance(home, tuple) else home), home)
        elif data.dtype is INDEX:
            size = size_as(tidy(data), kind or dtypes.int32)
            node = UOp(Op.FILL, size.dtype, (size,), Place((), pick_device(device)))
        elif data.device is None:
            raise TypeError(f"{data!r} is a part of a kernel, not a tensor's value")
        else:
            node = as_lazy(data).cast(kind or data.dtype)
            node = node if device is None else placed(node, pick_device(device))
        if not (node := as_lazy(node)).origin and node.op not in _UNNAMED:
            node.origin = user_line()
        self._initialize(node)
        if requires_grad is not None:
            self.requires_grad = requires_grad

    def _initialize(self, node: LazyNode) -> None:
        self._lifetime = new_lifetime()
        node.hold(self)
        self._own_node, self._listeners = node, ()
        self._grad = self._requires_grad = self._assigned_at = None
        self._tracer = tracer = TRACER.get()
        if tracer:
            tracer.adopt(self)

    @classmethod
    def _wrap(cls, node: UOp) -> Self:
        if not (node := as_lazy(node)).origin and node.op not in _UNNAMED:
            node.origin = user_line(1)
        tensor = object.__new__(cls)
        tensor._initialize(node)
        return tensor

    @classmethod
    def _from_data(cls, data: Any, device: Devices, dtype: DType | None = None) -> Self:
        """As `Tensor(data, ...)`, also for a subclass whose constructor takes other arguments."""
        tensor = object.__new__(cls)
        TensorBase.__init__(tensor, data, device, dtype)
        return tensor

    def _apply(self, op: Op, arg: Any = None, *others: UOp) -> Self:
        node = self._node
        return self._wrap(LazyNode(op, node.dtype, (node, *others), arg))

    def _own(self) -> Self:
        """Where this tensor's state is. A capture works on stand-ins, and leaves the real tensors untouched."""
        if self._tracer is (tracer := TRACER.get()):
            return self
        return self._outside_capture() if tracer is None else tracer.stand_in(self)

    def _described(self) -> Self:
        """As `_own`, for what any thread can tell of a capture's tensor, such as its shape."""
        tracer = TRACER.get()
        return self if tracer is None or self._tracer is tracer else tracer.stand_in(self)

    def _outside_capture(self) -> Self:
        """This tensor, unless it depends on a capture's inputs, and so has no value."""
        if self._tracer:
            self._tracer.check_outside_use(self._own_node)
        return self

    def _leave_capture(self) -> None:
        self._tracer = None

    def _set_value(self, node: UOp) -> None:
        own = self._own()
        own._set_node(mark(node, GradientLeaf(weakref.ref(own))) if own._requires_grad else as_lazy(node))
        if own._listeners:
            listeners, own._listeners = own._listeners, ()
            for listener in filter(None, [listener() for listener in listeners]):
                listener()

    def _set_node(self, node: LazyNode) -> None:
        node.hold(self)
        old, self._own_node = self._own_node, node
        if old is not node:
            old.release(self)

    def _tell_of_change(self, method: Callable[[], None]) -> None:
        """Has it called once, at the next change of this tensor, if its object is still there."""
        others = (listener for listener in self._listeners if listener() not in (None, method))
        self._listeners = (*others, weakref.WeakMethod(method))

    @property
    def _node(self) -> LazyNode:
        return self._own()._own_node

    @property
    def uop(self) -> UOp:
        """The value as it is now, as an immutable graph of the IR. Reading it copies the graph and computes nothing."""
        return as_ir([self._node])[0]

    @property
    def shape(self) -> Shape:
        """The size of each axis, as a tuple. A size that is set by a `Variable` is a `UOp`."""
        return self._described()._own_node.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, one of `tgd.dtypes`."""
        return self._described()._own_node.dtype

    @property
    def device(self) -> Any:
        """A Device, or a tuple of them for a tensor that is sharded."""
        return self._described()._own_node.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def numel(self) -> Size:
        """The number of elements."""
        return product(self.shape)

    def element_size(self) -> int:
        """The size of one element, in bytes."""
        return self.dtype.itemsize

    def nbytes(self) -> Size:
        """The size of all the elements together, in bytes."""
        return product((*self.shape, self.dtype.itemsize))

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of the axis `dim`."""
        return self.shape if dim is None else self.shape[self._axis(dim)]

    def is_floating_point(self) -> bool:
        """Whether the elements are floats."""
        return self.dtype.is_float

    def __len__(self) -> int:
        if not self.shape or isinstance(self.shape[0], UOp):
            raise TypeError(f"a tensor of shape {self.shape} has no fixed length")
        return self.shape[0]

    def __repr__(self) -> str:
        node, layout = self._own_node, ""
        if isinstance(node.device, tuple):
            split = split_of_value(node)
            layout = f", split along axis {split.axis}" if split else ", replicated"
        return f"<Tensor {node.dtype}{list(node.shape)} on {node.device}{layout}>"

    @property
    def requires_grad(self) -> bool | None:
        """True if gradients reach it, False if it is frozen, and None if that is left to an optimizer."""
        own = self._described()
        return True if own._own_node.lineage is Lineage.LIVE else own._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool | None) -> None:
        own = self._own()
        if wanted and not own.dtype.is_float:
            raise TypeError(f"only floats have gradients, and this tensor is {own.dtype}")
        if not (wanted and own._own_node.lineage is Lineage.LIVE):
            own._requires_grad = wanted
            own._set_value(own._own_node if wanted else own.detach()._own_node)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `requires_grad`, and returns this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Self | None:
        """The gradient that `backward()` has added up for this tensor, or None."""
        own = self._own()
        if own._grad is UNREAD and (tracer := TRACER.get()):
            own._grad = tracer.outer_grad(own)
        return own._grad

    @grad.setter
    def grad(self, gradient: Self | None) -> None:
        if gradient is not None and gradient.shape != self.shape:
            raise ValueError(f"a gradient of shape {gradient.shape} does not fit a tensor of shape {self.shape}")
        self._own()._grad = gradient

    def detach(self) -> Self:
        """The same value, which no gradient passes through."""
        node = self._node
        if node.dtype.is_float and not TRACER.get():
            return self._wrap(detached(node))
        # In a capture, only a tensor with `requires_grad` has a gradient. So equal work can stay one node.
        return self._wrap(mark(node, DETACHED) if node.dtype.is_float and node.arg is not DETACHED else node)

    def _axis(self, axis: int, extra: int = 0) -> int:
        """The axis counted from the front. As in PyTorch, a scalar is taken to have one."""
        rank = max(self.ndim + extra, 1)
        if not -rank <= (axis := operator.index(axis)) < rank:
            raise IndexError(f"axis {axis} is out of range for shape {self.shape}")
        return axis % rank

    def _axes(self, axes: Axes) -> tuple[int, ...]:
        if axes is None:
            return tuple(range(self.ndim))
        found = sorted(map(self._axis, axes if isinstance(axes, Sequence) else [axes]))
        if len(set(found)) < len(found):
            raise ValueError(f"axes {axes} name one axis twice")
        return tuple(found) if self.ndim else ()

    def _static_size(self, axis: int, operation: str) -> int:
        if isinstance(size := self.shape[axis], UOp):
            raise ValueError(f"{operation} needs a fixed size along axis {axis}, not {size}")
        return size


def pick_device(device: Devices | None) -> Device | tuple[Device, ...]:
    if device is None or isinstance(device, Device):
        return device or default_device()
    if not isinstance(device, tuple | list) or not all(isinstance(each, Device) for each in device):
        raise TypeError(f"a device is one of a cluster's `devices`, not {device!r}")
    if not device or len(set(device)) < len(device) or len(set(map(Cluster.of, device))) > 1:
        raise ValueError(f"a tensor is sharded over one or more different devices of one cluster, not over {device}")
    return tuple(device)


def placed(node: UOp, device: Device | tuple[Device, ...], split: Split | None = None) -> UOp:
    """The value on a device, or over several. What is still in a file will go straight there."""
    if device is node.device and not isinstance(device, tuple):
        return node
    if is_unsent(storage := storage_of(node)) and node.lineage is Lineage.NONE and is_static(node.shape):
        return stored(storage.arg.storage, node.shape, node.dtype, device, split)
    first = device[0] if isinstance(device, tuple) else device
    if Cluster.of(first) is not Cluster.of(devices_of(node)[0]):
        raise ValueError(f"{device} is in another cluster than {node.device}: go through .numpy()")
    if isinstance(node.device, tuple):
        node = rescued(node, device if isinstance(device, tuple) else [device])
    if isinstance(device, tuple):
        return UOp(Op.SHARD, node.dtype, (node,), Sharding(device, split))
    return node if node.device is device else UOp(Op.COPY, node.dtype, (node,), device)


def split_of_value(node: UOp) -> Split | None:
    """How it is split over its devices, or will be once it is computed."""
    [node] = as_ir([node])
    return distribute(list(toposort([node])), [node])[node].split
