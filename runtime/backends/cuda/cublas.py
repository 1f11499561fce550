"""The few functions of cuBLASLt that a matrix product takes. The numbers are those of cublasLt.h."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from tgd.runtime.backends.cuda.driver import Context, cu, load_nvidia_dynamic_lib
from tgd.runtime.backends.cuda.extras import EXTRAS
from tgd.runtime.errors import DeviceError, OutOfMemory

_WORKSPACE = 32 << 20  # bytes, as NVIDIA advises from Hopper on
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_DESC_TRANSA, _DESC_TRANSB = 3, 4
_LAYOUT_BATCH_COUNT, _LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
_PREF_MAX_WORKSPACE_BYTES, _PREF_REDUCTION_SCHEME_MASK, _PREF_MIN_ALIGNMENT_A_BYTES = 1, 3, 5
_REDUCTION_SCHEME_COMPUTE_TYPE = 2  # so that no partial sum is rounded to 16 bits
_STATUS_ALLOC_FAILED = 3
_ONE, _ZERO = c_float(1), c_float(0)


class Operand(NamedTuple):
    """A column-major matrix, or a batch of them."""

    dtype: str
    rows: int
    columns: int
    leading: int
    batch_stride: int
    is_transposed: bool
    alignment: int  # bytes, of where each starts


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("state", c_int32), ("rest", c_int32 * 5))


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (RuntimeError, OSError):
        raise DeviceError(f"cannot load cuBLASLt: {EXTRAS}") from None
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


def _call(name: str, *args: Any) -> None:
    if (status := getattr(_library(), f"cublasLt{name}")(*args)) == _STATUS_ALLOC_FAILED:
        raise OutOfMemory(f"ran out of memory in cublasLt{name}")
    if status:
        raise DeviceError(f"failed at cublasLt{name}: {_library().cublasLtGetStatusName(status).decode()}")


class _Descriptor:
    def __init__(self, kind: str, *args: Any, attributes: dict[int, Any]) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *args)
        for number, value in attributes.items():
            _call(f"{kind}SetAttribute", self, number, byref(value), c_size_t(ctypes.sizeof(value)))

    def __del__(self) -> None:
        if self._as_parameter_:
            _call(f"{self._kind}Destroy", self)


class Blas:
    """One for each stream, since they cannot share a workspace."""

    def __init__(self, context: Context) -> None:
        self.context, self.handle = context, c_void_p()
        context.enter()
        _call("Create", byref(self.handle))
        self.workspace = int(context.call(cu.cuMemAlloc, _WORKSPACE))
        context.release_with(self, cu.cuMemFree, self.workspace)
        self.plan = functools.lru_cache(1024)(functools.partial(Plan, self))


class Plan:
    """`d = a @ b`, with the algorithm that the library expects to be fastest."""

    def __init__(self, blas: Blas, d: Operand, a: Operand, b: Operand, batch: int, allows_tf32: bool) -> None:
        compute = _COMPUTE_32F_FAST_TF32 if allows_tf32 and a.dtype == "float32" else _COMPUTE_32F
        transposes = {_DESC_TRANSA: c_int32(a.is_transposed), _DESC_TRANSB: c_int32(b.is_transposed)}
        self._blas, self._operation = blas, _Descriptor("MatmulDesc", compute, _TYPES["float32"], attributes=transposes)
        self._layouts = [_layout(operand, batch) for operand in (a, b, d, d)]
        preferences = {
            _PREF_MIN_ALIGNMENT_A_BYTES + at: c_uint32(each.alignment) for at, each in enumerate((a, b, d, d))
        }
        preferences[_PREF_REDUCTION_SCHEME_MASK] = c_uint32(_REDUCTION_SCHEME_COMPUTE_TYPE)
        preference = _Descriptor(
            "MatmulPreference", attributes={_PREF_MAX_WORKSPACE_BYTES: c_uint64(_WORKSPACE), **preferences}
        )
        self._best, count = _Heuristic(), c_int32()
        blas.context.enter()
        _call(
            "MatmulAlgoGetHeuristic",
            blas.handle,
            self._operation,
            *self._layouts,
            preference,
            1,
            byref(self._best),
            byref(count),
        )
        if not count.value or self._best.state:
            raise DeviceError(f"has no algorithm in cuBLASLt for {a} times {b}")

    def enqueue(self, stream: Any, d: int, a: int, b: int) -> None:
        blas, places = self._blas, [(c_void_p(address), layout) for address, layout in zip((a, b, d, d), self._layouts)]
        product = byref(_ONE), *places[0], *places[1], byref(_ZERO), *places[2], *places[3]
        resources = byref(self._best), c_void_p(blas.workspace), c_size_t(_WORKSPACE), c_void_p(int(stream))
        blas.context.enter()
        _call("Matmul", blas.handle, self._operation, *product, *resources)


def _layout(operand: Operand, batch: int) -> _Descriptor:
    sizes = c_uint64(operand.rows), c_uint64(operand.columns), c_int64(operand.leading)
    batches = {_LAYOUT_BATCH_COUNT: c_int32(batch), _LAYOUT_STRIDED_BATCH_OFFSET: c_int64(operand.batch_stride)}
    return _Descriptor("MatrixLayout", _TYPES[operand.dtype], *sizes, attributes=batches)
