"""What flows along a graph's edges: tensors, small arrays that the client knows, and weights not yet sent."""

from __future__ import annotations

import contextvars
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx

from tgd.client.cluster import Device
from tgd.client.jit.splitting import is_constant
from tgd.client.lazy.tracing import TRACER
from tgd.client.lazy.values import stored
from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import UOp
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, as_dtype
from tgd.runtime.errors import CaptureError, FormatError
from tgd.runtime.files.views import Extent

Array: TypeAlias = npt.NDArray[Any]
Home: TypeAlias = Device | tuple[Device, ...]
Value: TypeAlias = Any  # a Tensor, an Array or a Weight; a list of those for a sequence; or None where left out

SMALL = 64  # elements: up to here, a constant stays on the client, where it can take part in shape arithmetic

_RENAMED = {"float": "float32", "double": "float64"}
_constants: weakref.WeakValueDictionary[object, UOp] = weakref.WeakValueDictionary()


class Unsupported(FormatError):
    """It is valid ONNX, which tgd does not run. The message is a short phrase, to be listed with others."""


class NotKnown(CaptureError):
    """The client needs a value that a device has yet to compute."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("a shape or a branch of this ONNX model depends on its data, which a replay cannot follow")
        self.node = tensor._node


@dataclass(eq=False)
class Weight:
    """A constant that stays in its file until a device needs it."""

    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[], Array]
    _nodes: dict[Home, UOp] = field(default_factory=dict)

    def on(self, home: Home) -> UOp:
        if home not in self._nodes:
            contents = Extent(_Contents(self.read), 0, math.prod(self.shape) * self.dtype.itemsize)
            self._nodes[home] = stored(contents, self.shape, self.dtype, home).make_read_only()
        return self._nodes[home]


@dataclass(eq=False)
class _Contents:
    """A weight's bytes. It can only be had whole, so it is held from its first piece to its last."""

    load: Callable[[], Array]
    _held: Array | None = None

    def read(self, offset: int, size: int) -> bytes:
        if (raw := self._held) is None:
            raw = np.ascontiguousarray(self.load()).reshape(-1).view(np.uint8)
        self._held = raw if offset + size < len(raw) else None
        return raw[offset : offset + size].tobytes()


def element_type(number: int) -> DType:
    """The DType for a TensorProto.DataType."""
    name = onnx.TensorProto.DataType.Name(number).lower() if number in onnx.TensorProto.DataType.values() else number
    if (dtype := dtypes.BY_NAME.get(_RENAMED.get(str(name), str(name)))) is None:
        raise Unsupported(f"the type {name}")
    return dtype


def dtype_of(value: Value) -> DType:
    return as_dtype(value.dtype)


def shape_of(value: Value) -> tuple[int, ...]:
    return tuple(map(int, value.shape))


def is_small(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.size <= SMALL


def on_device(value: Value, home: Home) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(home)
    if isinstance(value, Weight):
        return Tensor(value.on(home))
    if not isinstance(value, np.ndarray):
        raise TypeError(f"it needs a tensor, and got {'nothing' if value is None else 'a sequence'}")
    if value.size == 1:
        return Tensor.full(value.shape, value.item(), dtype=value.dtype, device=home)
    # Equal constants are one node, so that what is computed from them is shared between graphs.
    key = value.dtype, value.shape, value.tobytes(), home
    if (node := _constants.get(key)) is None:
        node = _constants[key] = Weight(value.shape, dtype_of(value), value.copy).on(home)
    return Tensor(node)


def on_client(value: Value) -> Array:
    if isinstance(value, Tensor):
        if not TRACER.get():
            return value.numpy()
        if not is_constant(node := value._node):
            raise NotKnown(value)
        return contextvars.Context().run(lambda: Tensor(node).numpy())  # outside the capture
    return value.read() if isinstance(value, Weight) else np.asarray(value)
