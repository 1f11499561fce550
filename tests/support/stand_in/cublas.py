"""cuBLASLt's products, with the rules of NVIDIA's reference. They are worked out by NumPy, in stream order.

Descriptors are kept by the real library, which needs no card for that, and are read back by the names in its header.
"""

import ctypes
import functools
import re
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from importlib import metadata
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from support.stand_in import driver
from support.stand_in.driver import require

FORWARDED = [
    *(
        f"cublasLt{kind}{verb}"
        for kind in ("MatmulDesc", "MatrixLayout", "MatmulPreference")
        for verb in ("Create", "SetAttribute", "Destroy")
    ),
    "cublasLtGetStatusName",
]
REPLACED = ["cublasLtCreate", "cublasLtMatmulAlgoGetHeuristic", "cublasLtMatmul"]
NOT_INITIALIZED, INVALID_VALUE, NOT_SUPPORTED = 1, 7, 15
_TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}  # by cudaDataType
_SPLIT_DEPTH = 4096  # a longer sum takes two kernels, and a workspace
_handles, _algorithms = [], []


def _file(pattern):
    return next(file.locate() for file in metadata.files("nvidia-cublas") if file.match(pattern))


@functools.cache
def real_library():
    return ctypes.CDLL(_file("libcublasLt.so.*"))


@functools.cache
def _constants():
    headers = _file("cublasLt.h").read_text() + _file("cublas_api.h").read_text()
    return {name: int(value) for name, value in re.findall(r"^\s+CUBLAS(?:LT)?_(\w+) = (\d+),", headers, re.MULTILINE)}


def _read(kind, handle, prefix, **types):
    values = {name: kind_of_value() for name, kind_of_value in types.items()}
    for name, value in values.items():
        arguments = _constants()[f"{prefix}_{name.upper()}"], byref(value), c_size_t(ctypes.sizeof(value)), None
        assert not getattr(real_library(), f"cublasLt{kind}GetAttribute")(c_void_p(handle), *arguments), name
    return SimpleNamespace(**{name: value.value for name, value in values.items()})


def _problem(handle, operation, layouts):
    require(0 < handle <= len(_handles), NOT_INITIALIZED)
    assert _handles[handle - 1] is driver.current_context(), "a handle belongs to the context that it was made in"
    names = {"compute_type": c_int32, "scale_type": c_int32, "transa": c_int32, "transb": c_int32}
    how = _read("MatmulDesc", operation, "MATMUL_DESC", **names)
    names = {"type": c_uint32, "order": c_int32, "rows": c_uint64, "cols": c_uint64, "ld": c_int64}
    names |= {"batch_count": c_int32, "strided_batch_offset": c_int64}
    a, b, c, d = matrices = [_read("MatrixLayout", layout, "MATRIX_LAYOUT", **names) for layout in layouts]
    m, k = (a.cols, a.rows) if how.transa else (a.rows, a.cols)
    require(
        (k, d.cols) == ((b.cols, b.rows) if how.transb else (b.rows, b.cols)) and m == d.rows and c == d, INVALID_VALUE
    )
    require(all(x.ld >= x.rows > 0 and x.cols and x.batch_count == d.batch_count > 0 for x in matrices), INVALID_VALUE)
    require(all(x.order == _constants()["ORDER_COL"] and x.type in _TYPES for x in matrices), NOT_SUPPORTED)
    is_tf32 = how.compute_type == _constants()["COMPUTE_32F_FAST_TF32"]
    require(how.compute_type == _constants()["COMPUTE_32F"] or (is_tf32 and a.type == 0), NOT_SUPPORTED)
    require(a.type == b.type and d.type in (a.type, 0) and how.scale_type == 0, NOT_SUPPORTED)
    require(a.type != 14 or driver.ATTRIBUTES[75] >= 8, NOT_SUPPORTED)
    return SimpleNamespace(how=how, matrices=matrices, depth=k, is_tf32=is_tf32)


def cublasLtCreate(out):
    driver.forbid_during_capture()
    _handles.append(driver.current_context())
    c_uint64.from_address(out).value = len(_handles)


def cublasLtMatmulAlgoGetHeuristic(handle, operation, a, b, c, d, preference, wanted: c_int, results, count):
    require(wanted > 0, INVALID_VALUE)
    problem, alignments = _problem(handle, operation, (a, b, c, d)), [f"min_alignment_{x}_bytes" for x in "abcd"]
    names = {"max_workspace_bytes": c_uint64, "reduction_scheme_mask": c_uint32, **dict.fromkeys(alignments, c_uint32)}
    wishes = _read("MatmulPreference", preference, "MATMUL_PREF", **names)
    is_split = problem.depth > _SPLIT_DEPTH and wishes.max_workspace_bytes and wishes.reduction_scheme_mask
    workspace = wishes.max_workspace_bytes if is_split else 0
    rounds_parts = is_split and wishes.reduction_scheme_mask & ~_constants()["REDUCTION_SCHEME_COMPUTE_TYPE"]
    _algorithms.append((problem, [getattr(wishes, name) for name in alignments], workspace, rounds_parts))
    (c_uint64 * 12).from_address(results)[:] = [len(_algorithms), *[0] * 7, workspace, 0, 0, 0]
    c_int.from_address(count).value = 1


def cublasLtMatmul(
    handle,
    operation,
    alpha,
    a,
    a_layout,
    b,
    b_layout,
    beta,
    c,
    c_layout,
    d,
    d_layout,
    algorithm,
    workspace,
    size,
    stream,
):
    problem, context = _problem(handle, operation, (a_layout, b_layout, c_layout, d_layout)), driver.current_context()
    chosen_for, alignments, needed, rounds_parts = _algorithms[c_uint64.from_address(algorithm).value - 1]
    require(chosen_for == problem, NOT_SUPPORTED)
    require(size >= needed and workspace % 256 == 0, INVALID_VALUE)
    assert not any(address % alignment for address, alignment in zip((a, b, c, d), alignments)), (
        "a matrix is misaligned"
    )
    alpha, beta = (c_float.from_address(scale).value for scale in (alpha, beta))

    def view(address, matrix):
        """Element (i, j) is at i + j * ld."""
        dtype, shape = np.dtype(_TYPES[matrix.type]), (matrix.batch_count, matrix.rows, matrix.cols)
        strides = [step * dtype.itemsize for step in (matrix.strided_batch_offset, 1, matrix.ld)]
        reach = sum((count - 1) * step for count, step in zip(shape, strides)) + dtype.itemsize
        assert driver.is_within(context.memory, address, reach), "a matrix is not in this card's memory"
        return np.ndarray(shape, dtype, (ctypes.c_char * reach).from_address(address), strides=strides)

    def run():
        assert not size or driver.is_within(context.memory, workspace, size), "the workspace is gone"
        left, right, old, new = map(view, (a, b, c, d), problem.matrices)
        assert not any(np.shares_memory(new, x) for x in (left, right)), "the result overlaps an operand"
        left, right = (
            np.array(x.mT if turn else x, np.float32)
            for x, turn in ((left, problem.how.transa), (right, problem.how.transb))
        )
        for operand in (left, right) if problem.is_tf32 else ():
            operand.view(np.uint32)[...] &= 0xFFFFE000
        with np.errstate(all="ignore"):
            parts = (
                left[..., :_SPLIT_DEPTH] @ right[:, :_SPLIT_DEPTH],
                left[..., _SPLIT_DEPTH:] @ right[:, _SPLIT_DEPTH:],
            )
            total = sum(part.astype(new.dtype if rounds_parts else np.float32).astype(np.float32) for part in parts)
            new[...] = alpha * total + (beta * old.astype(np.float32) if beta else 0)

    driver.enqueue(stream, run, *[lambda: None] * bool(needed))
