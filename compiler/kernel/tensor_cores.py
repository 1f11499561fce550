"""Tensor cores: the 32 work-items of a warp each hold a fragment of two tiles, and one instruction multiplies them.

The shapes and layouts are those of `mma.sync` in NVIDIA's PTX manual.
"""

from __future__ import annotations

from typing import NamedTuple

from tgd.compiler.ir.ops import AxisType, Lanes, Op
from tgd.compiler.ir.uop import UOp, as_index, substitute, toposort
from tgd.compiler.kernel.analysis import KernelAnalysis, extent
from tgd.compiler.kernel.splits import nested, pad, resized
from tgd.runtime import dtypes
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.dtypes import DType
from tgd.runtime.errors import KernelOptError

WARP = 32


class Fragment(NamedTuple):
    """Where each bit of a row and a column comes from, lowest first: `l2` is bit 2 of the lane, `e0` of the element."""

    rows: str
    columns: str

    @property
    def shape(self) -> tuple[int, int]:
        return 1 << len(self.rows.split()), 1 << len(self.columns.split())

    @property
    def elements(self) -> int:
        """How many each lane holds."""
        return self.shape[0] * self.shape[1] // WARP

    def place(self, lane: UOp, element: UOp) -> tuple[UOp, UOp]:
        def number(bits: str) -> UOp:
            digits = ((lane if bit[0] == "l" else element) // (1 << int(bit[1])) % 2 for bit in bits.split())
            return sum((digit * (1 << at) for at, digit in enumerate(digits)), start=as_index(0))

        return number(self.rows), number(self.columns)


class TensorCore(NamedTuple):
    """It adds left @ right to a product of float32."""

    dtype: DType
    operands: str  # their type's name in PTX
    capability: int  # the least that has it
    left: Fragment
    right: Fragment
    product: Fragment = Fragment("l2 l3 l4 e1", "e0 l0 l1")

    @property
    def depth(self) -> int:
        return self.left.shape[1]

    @property
    def name(self) -> str:
        return "m{}n{}k{}".format(*self.product.shape, self.depth)


_DEEP = Fragment("l2 l3 l4 e1", "e0 l0 l1 e2"), Fragment("e0 l0 l1 e1", "l2 l3 l4")
_SHALLOW = Fragment("l2 l3 l4 e1", "e0 l0 l1"), Fragment("e0 l0 l1", "l2 l3 l4")
TENSOR_CORES = (  # the best first
    TensorCore(dtypes.float16, "f16", 80, *_DEEP),
    TensorCore(dtypes.bfloat16, "bf16", 80, *_DEEP),
    TensorCore(dtypes.float16, "f16", 75, *_SHALLOW),
    TensorCore(dtypes.bfloat16, "bf16", 80, *_SHALLOW),
    TensorCore(dtypes.float32, "tf32", 80, Fragment("l2 l3 l4 e0", "l0 l1 e1"), Fragment("l0 l1 e0", "l2 l3 l4")),
)


def use_tensor_cores(analysis: KernelAnalysis, inner: UOp, depth: int, info: DeviceInfo) -> UOp:
    reduction, rows, columns = _find_matmul(analysis, inner)
    factors = reduction.src[0].src
    core = _pick({_narrowest(factor).dtype for factor in factors}, depth, info)
    height, width = core.product.shape
    number, top = analysis.next_number, analysis.ast.src[0]
    at = analysis.reductions.index(reduction)
    top, rows = pad(top, rows, height)
    top, columns = pad(top, columns, width)
    reduction = KernelAnalysis(top).reductions[at]
    padded, inner = pad(reduction, inner, core.depth)
    is_inside, product = (None, padded.src[0]) if padded is reduction else padded.src[0].src[:2]
    left, right = product.src if rows in product.src[0].ranges else product.src[::-1]

    lane = UOp.range(WARP, number, AxisType.LOCAL)
    low, high = (UOp.range(2, number + n, AxisType.UPCAST) for n in (1, 2))
    sizes = {rows: height, columns: width, inner: core.depth}
    tiles = {axis: resized(axis, extent(axis) // size) for axis, size in sizes.items()}

    def within(fragment: Fragment, element: UOp, *axes: UOp) -> dict[UOp, UOp]:
        return {axis: tiles[axis] * sizes[axis] + step for axis, step in zip(axes, fragment.place(lane, element))}

    def registers(factor: UOp, fragment: Fragment, *axes: UOp) -> list[UOp]:
        value = _narrowest(factor) if core.dtype.is_half else factor
        value = value if is_inside is None else is_inside.where(value, 0)
        bits = value.bitcast(dtypes.UNSIGNED[core.dtype.itemsize]).cast(dtypes.uint32)
        parts = [substitute(bits, within(fragment, as_index(n), *axes)) for n in range(fragment.elements)]
        return [a | b << 16 for a, b in zip(parts[::2], parts[1::2])] if core.dtype.is_half else parts

    operands = (*registers(left, core.left, rows, inner), *registers(right, core.right, inner, columns))
    total = UOp(Op.MMA, dtypes.float32, operands, core).reduce(*(tiles.get(axis, axis) for axis in padded.src[1:]))
    first, second, third, fourth = (UOp(Op.LANES, total.dtype, (total,), Lanes(n, 1)) for n in range(4))
    own = (high < 1).where((low < 1).where(first, second), (low < 1).where(third, fourth))
    body = substitute(top.src[0], {reduction: own} | within(core.product, high * 2 + low, rows, columns))
    return analysis.ast.with_src(
        (body.end(*nested([*(tiles.get(axis, axis) for axis in top.src[1:]), lane, high, low])),)
    )


def _find_matmul(analysis: KernelAnalysis, inner: UOp) -> tuple[UOp, UOp, UOp]:
    """The reduction over the axis, and the axes of its rows and its columns."""
    reduction, *others = [closer for closer in analysis.reductions if inner in closer.src[1:]]
    product = reduction.src[0]
    if others or reduction.arg is not Op.ADD or product.op is not Op.MUL or product.dtype is not dtypes.float32:
        raise KernelOptError("tensor cores run one sum of products of float32, which may be widened from 16 bits")
    if analysis.of_type(AxisType.LOCAL, AxisType.GROUP, AxisType.STAGE) or analysis.scratches:
        raise KernelOptError("it has to come before all that makes a work-group or uses local memory")
    if any(node.op is Op.REDUCE for node in toposort([product])):
        raise KernelOptError("the factors hold reductions of their own")
    grid = analysis.of_type(AxisType.GLOBAL)
    own = [[axis for axis in grid if axis in a.ranges - b.ranges] for a, b in (product.src, product.src[::-1])]
    if not all(own):
        raise KernelOptError("each factor needs a GLOBAL axis that the other lacks")
    rows, columns = sorted((own[0][-1], own[1][-1]), key=grid.index)
    if any(extent(axis).ranges & {rows, columns} for axis in analysis.axes):
        raise KernelOptError("a loop's extent depends on the row or the column, and a warp has to stay together")
    return reduction, rows, columns


def _pick(types: set[DType], depth: int, info: DeviceInfo) -> TensorCore:
    dtype = types.pop() if len(types) == 1 else dtypes.float32
    for core in TENSOR_CORES:
        if core.dtype is dtype and depth in (0, core.depth) and core.capability <= info.compute_capability:
            return core
    raise KernelOptError(f"{info.name} has no tensor core for {dtype}{f' of depth {depth}' if depth else ''}")


def _narrowest(factor: UOp) -> UOp:
    return factor.src[0] if factor.op is Op.CAST and factor.src[0].dtype.is_half else factor
