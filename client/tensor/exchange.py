"""A tensor as other libraries see it: through NumPy's protocols, DLPack, `copy` and `pickle`. Each gets a copy."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from tgd.client.lazy.dlpack import HOST, to_dlpack
from tgd.client.tensor.base import TensorBase, split_of_value
from tgd.client.tensor.mixin import Self
from tgd.runtime.errors import FormatError

_PICKLE_VERSION = 1

# NumPy would leave these to the tensor's attribute of the same name, which has other arguments or another meaning.
_DELEGATING = frozenset[Any](
    (np.all, np.amax, np.amin, np.any, np.max, np.mean, np.min, np.nonzero, np.prod, np.size, np.std, np.sum, np.var)
) | {np.moveaxis, np.rollaxis}
_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
}
_MIRRORED: dict[np.ufunc, str] = {
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}


class Exchange:
    __slots__ = ()

    def __array__(self: Self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor is on a device, so an array of it has to be a copy")
        return self.numpy().astype(dtype or self.dtype.dtype, copy=False)

    def __array_function__(
        self: Self, function: Any, types: object, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        # NumPy's own code, which does not come back here. A function that is called with `like=` has none.
        if (run := getattr(function, "__wrapped__", None)) is None:
            return NotImplemented
        if function in _DELEGATING:
            return run(*map(_read, args[:1]), *args[1:], **_read_all(keywords))
        return run(*args, **keywords)

    def __array_ufunc__(self: Self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """`array + tensor` arrives here, and is the tensor's to work out. `np.exp(tensor)` is NumPy's."""
        if method == "__call__" and not keywords and isinstance(left := inputs[0], np.ndarray | np.generic):
            if ufunc in _REFLECTED:
                return getattr(self, _REFLECTED[ufunc])(left)
            if ufunc in _MIRRORED:  # for which NumPy has made an array of a number
                return getattr(self, _MIRRORED[ufunc])(np.asarray(left)[()])
        written = inputs[:1] if method == "at" else keywords.get("out", ())
        if any(isinstance(target, Exchange) for target in written):
            raise TypeError(f"np.{ufunc.__name__} cannot write to a tensor: use assign()")
        return getattr(ufunc, method)(*map(_read, inputs), **_read_all(keywords))

    def __dlpack__(self: Self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("a tensor is on a device, so it can only be exported as a copy")
        return to_dlpack(self.numpy(), **options)

    def __dlpack_device__(self: Self) -> tuple[int, int]:
        return HOST

    def __copy__(self: Self) -> Self:
        return self.clone()

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self.detach()
        twin.requires_grad, twin.grad = self._own()._requires_grad, deepcopy(self.grad, memo)
        for name, value in _attributes(self).items():
            setattr(twin, name, deepcopy(value, memo))
        return twin

    def __getstate__(self: Self) -> dict[str, Any]:
        array, split = self.numpy(), split_of_value(self._node)
        return {
            "version": _PICKLE_VERSION,
            "array": array,
            "device": self.device,
            "split": split and tuple(split),
            "requires_grad": self._requires_grad,
            "grad": self.grad,
            "attributes": _attributes(self),
        }

    def __setstate__(self: Self, state: dict[str, Any]) -> None:
        if state["version"] != _PICKLE_VERSION:
            raise FormatError(f"this tensor was pickled in version {state['version']} of the format: upgrade tgd")
        if isinstance(home := state["device"], tuple):
            devices, (axis, sizes) = tuple(dict.fromkeys(home)), state["split"] or (None, None)
            tensor = self._from_data(state["array"], devices[0])
            tensor = tensor.shard(devices, axis, sizes if devices == home else None)
        else:
            tensor = self._from_data(state["array"], home)
        self._initialize(tensor._node)
        self.requires_grad, self._grad = state["requires_grad"], state["grad"]
        for name, value in state["attributes"].items():
            setattr(self, name, value)


def _attributes(tensor: TensorBase) -> dict[str, Any]:
    """Those that a subclass has added, in its `__dict__` or in slots."""
    added, slots = cast(Any, object.__getstate__(tensor))
    return {name: value for name, value in slots.items() if name not in TensorBase.__slots__} | (added or {})


def _read(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Exchange) else value


def _read_all(keywords: dict[str, Any]) -> dict[str, Any]:
    """What is to be written to stays a tensor, and so is refused: nobody would see a write to a copy."""
    return {name: value if name == "out" else _read(value) for name, value in keywords.items()}
