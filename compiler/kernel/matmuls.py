"""Hands a kernel that is nothing but a large matrix product to the device's library."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import msgspec

from tgd.compiler.ir.ops import AxisType, Op
from tgd.compiler.ir.uop import UOp, as_index, substitute
from tgd.compiler.kernel.analysis import KernelAnalysis, extent, pointer, step_along
from tgd.compiler.render.printer import Function, Parameter
from tgd.compiler.simplify import simplify
from tgd.runtime import dtypes
from tgd.runtime.devices import MATMULS, DeviceInfo, Target
from tgd.runtime.dtypes import DType
from tgd.runtime.matmuls import MAX_CALLS, Matmul, Matrix

FEW_ROWS = 8  # with no more than these, a generated kernel streams the other operand at the memory's speed
LEAST_TERMS = 1 << 20
_MAX_BATCH, _MAX_SIZE = 65_535, (1 << 31) - 1


class Loop(NamedTuple):
    size: UOp
    strides: tuple[int, ...]  # of the result, and of each operand


class Product(NamedTuple):
    rows: Loop
    columns: Loop
    depth: Loop
    batch: list[Loop]
    left: int  # which of the strides are the left operand's


def library_types(target: Target) -> list[DType]:
    """Of the operands that its library takes."""
    return [
        dtype
        for dtype in (dtypes.float32, dtypes.float16, dtypes.bfloat16)
        if f"{dtype.name} matmul" in target.features
    ]


def as_product(axes: Sequence[UOp], strides: Sequence[Sequence[int | None]]) -> Product | None:
    """If these ranges make one that is worth a library's call. `strides` has each access's, for each range."""
    if any(step is None or not 0 <= step <= _MAX_SIZE for own in strides for step in own):
        return None
    loops = _merged([Loop(extent(axis), steps) for axis, steps in zip(axes, zip(*strides))])
    loops.sort(key=lambda loop: -loop.size.hi)
    summed, columns = ([loop for loop in loops if loop.strides[0] == step] for step in (0, 1))
    if len(summed) != 1 or len(columns) != 1 or columns[0].strides[1:].count(0) != 1:
        return None
    [depth], [across] = summed, columns
    left = across.strides.index(0)
    right = 3 - left
    down = next((loop for loop in loops if loop.strides[0] and not loop.strides[right]), None)
    if not (
        down and _is_matrix(down, across, 0) and _is_matrix(down, depth, left) and _is_matrix(depth, across, right)
    ):
        return None
    batch = [loop for loop in loops if loop not in (down, across, depth)]
    sides, counts = [loop.size.hi for loop in (down, across, depth)], [loop.size.hi for loop in batch]
    is_large = min(sides) > FEW_ROWS and math.prod(sides + counts[:1]) >= LEAST_TERMS
    fits = max(sides) <= _MAX_SIZE and max(counts, default=1) <= _MAX_BATCH and math.prod(counts[1:]) <= MAX_CALLS
    return Product(down, across, depth, batch, left) if is_large and fits and depth.size.lo > 0 else None


def _merged(loops: list[Loop]) -> list[Loop]:
    for (first, outer), (second, inner) in itertools.permutations(enumerate(loops), 2):
        if inner.size.op is Op.CONST and outer.strides == tuple(step * inner.size.arg for step in inner.strides):
            others = [loop for at, loop in enumerate(loops) if at not in (first, second)]
            return _merged([*others, Loop(simplify(outer.size * inner.size), inner.strides)])
    return loops


def _is_matrix(first: Loop, second: Loop, which: int) -> bool:
    pairs = (first, second), (second, first)
    return any(inner.strides[which] == 1 and outer.strides[which] >= inner.size.hi for inner, outer in pairs)


def describe_matmul(loops: UOp, name: str, parameters: Sequence[Parameter], info: DeviceInfo) -> Function | None:
    """A compute capability in `info` is the user's leave to multiply float32 as TF32."""
    if not (types := library_types(info.target)):
        return None
    analysis = KernelAnalysis(loops)
    if not (accesses := _accesses(analysis, types)):
        return None
    strides = [[step_along(access, axis) for axis in analysis.axes] for access in accesses]
    if not (product := as_product(analysis.axes, strides)):
        return None
    rows, columns, depth, batch, left = product
    nodes = [node for node, _ in parameters]

    def matrix(which: int, *sides: Loop) -> Matrix:
        access = accesses[which]
        return Matrix(
            nodes.index(pointer(access)),
            cast(Any, pointer(access).dtype.name),
            simplify(substitute(access.src[1], dict.fromkeys(analysis.axes, as_index(0)))).to_expr(),
            (sides[0].strides[which], sides[1].strides[which]),
            tuple(loop.strides[which] for loop in batch),
        )

    matmul = Matmul(
        "",
        *(matrix(0, rows, columns), matrix(left, rows, depth), matrix(3 - left, depth, columns)),
        *(rows.size.to_expr(), columns.size.to_expr(), depth.size.to_expr()),
        tuple(loop.size.to_expr() for loop in batch),
        tuple(node.arg.name for node in nodes if node.op is Op.VARIABLE),
        allows_tf32=bool(info.compute_capability),
    )
    name = f"{name.replace('reduce', 'matmul')}_{hashlib.sha256(msgspec.json.encode(matmul)).hexdigest()[:8]}"
    return Function(name, msgspec.json.encode(msgspec.structs.replace(matmul, name=name)).decode(), (), MATMULS)


def _accesses(analysis: KernelAnalysis, types: Sequence[DType]) -> list[UOp] | None:
    """The store and the two loads, if the kernel is a plain sum of products with no mask."""
    if len(analysis.stores) != 1 or len(analysis.reductions) != 1 or analysis.is_in_place or analysis.scratches:
        return None
    [store], [total] = analysis.stores, analysis.reductions
    if _uncast(store.src[2]) is not total or (total.arg, total.dtype, total.src[0].op) != (
        Op.ADD,
        dtypes.float32,
        Op.MUL,
    ):
        return None
    left, right = loads = [_uncast(factor) for factor in total.src[0].src]
    is_plain = len(store.src) == 3 and all(load.op is Op.LOAD and len(load.src) == 2 for load in loads)
    is_typed = left.dtype is right.dtype and left.dtype in types and store.src[2].dtype in (total.dtype, left.dtype)
    is_dense = all(
        axis.arg.type in (AxisType.GLOBAL, AxisType.REDUCE) and not extent(axis).ranges for axis in analysis.axes
    )
    is_direct = set(analysis.loads) == set(loads) and all(node.op is not Op.SCALAR for node in analysis.nodes)
    return [store, *loads] if is_plain and is_typed and is_dense and is_direct else None


def _uncast(node: UOp) -> UOp:
    return node.src[0] if node.op is Op.CAST else node
