"""Arrays to and from DLPack. NumPy does the work, but it knows no bfloat16, so that passes through it as uint16."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt

from tgd.runtime import dtypes

HOST = (1, 0)  # kDLCPU, and its only device

_UINT, _BFLOAT = 1, 4  # kDLUInt and kDLBfloat
_IS_COPIED = 2  # DLPACK_FLAG_BITMASK_IS_COPIED

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Description(ctypes.Structure):
    """The start of a DLTensor, which is also the start of what a capsule with no version holds."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a DLManagedTensorVersioned, in version 1."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("description", _Description),
    )


def _contents(capsule: object) -> tuple[_Versioned | None, _Description]:
    name = _capsule_name(capsule)
    address = _capsule_address(capsule, name)
    if name == b"dltensor":
        return None, _Description.from_address(address)
    if name != b"dltensor_versioned" or (versioned := _Versioned.from_address(address)).version[0] != 1:
        raise BufferError("the DLPack capsule has been used already, or is of a version after 1")
    return versioned, versioned.description


def to_dlpack(copy: npt.NDArray[Any], **options: Any) -> object:
    """A capsule of an array that nothing else holds. The options are those of `__dlpack__`."""
    is_bfloat = copy.dtype.name == "bfloat16"
    capsule = (copy.view(np.uint16) if is_bfloat else copy).__dlpack__(**options)
    versioned, description = _contents(capsule)
    if versioned:
        versioned.flags |= _IS_COPIED
    if is_bfloat:
        description.code = _BFLOAT
    return capsule


class _Relabelled:
    """Another library's array, which exports uint16 in the place of bfloat16."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.is_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        _, description = _contents(capsule)
        if (description.code, description.bits) == (_BFLOAT, 16):
            description.code, self.is_bfloat = _UINT, True
        return capsule


def from_dlpack(source: Any) -> npt.NDArray[Any]:
    """An array on the source's memory, or on a copy that its library makes if that memory is not the host's."""
    # PyTorch exports nothing that wants a gradient, and leaves out a sign or a conjugation that it has yet to apply.
    for step in ("detach", "resolve_conj", "resolve_neg"):
        source = getattr(source, step)() if hasattr(source, step) else source
    relabelled = _Relabelled(source)
    try:
        is_on_host = not hasattr(source, "__dlpack_device__") or source.__dlpack_device__()[0] == HOST[0]
        array = np.from_dlpack(relabelled, device=None if is_on_host else "cpu")
    except (BufferError, RuntimeError) as error:
        kind = f"{type(source).__name__} of {source.dtype}" if hasattr(source, "dtype") else type(source).__name__
        raise BufferError(f"cannot make a tensor from this {kind}: {error}") from error
    return array.view(dtypes.bfloat16.dtype) if relabelled.is_bfloat else array
