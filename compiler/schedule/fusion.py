"""Decides which tensors get a buffer, and so where one kernel ends and the next begins.

Each stored tensor gets a loop range per axis. Going from the results toward the inputs, every node learns at which
indices, in which kernels, it is needed. It is then either computed right there, which passes indices on to its
sources, or stored, which starts a kernel of its own. It is stored when computing it in place would repeat real work.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct

from tgd.compiler.ir.ops import IDENTITIES, INDEX, MOVEMENTS, OVERWRITES, AxisType, Hole, Op
from tgd.compiler.ir.uop import Shape, Size, UOp, as_index
from tgd.compiler.schedule.indexing import Index, broadcast_index, region_index, source_index
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.schedule.traits import Traits, find_traits
from tgd.compiler.shard.pieces import home
from tgd.compiler.simplify import FALSE, TRUE, simplify
from tgd.compiler.sizes import capacity, upper

_MAX_NODES = 256  # in one kernel: a driver's compile time grows faster than the source
_MAX_REPEATS = 4  # of a light node within one kernel, as softmax repeats its exponential
_SMALL = 1 << 16  # elements that one work-item gets through in about the time of a few launches
_WITHOUT_KERNEL = frozenset({Op.BUFFER, Op.EMPTY, Op.COPY, Op.CALL, Op.OUTPUT})  # of fusion's making


class Use(NamedTuple):
    """One element of a node, as a kernel needs it. Where `condition` fails, the index may be out of bounds."""

    node: UOp
    at: Index
    condition: UOp


class Step(NamedTuple):
    """A use that its kernel computes."""

    use: Use
    sources: tuple[Use, ...]
    extra: tuple[UOp, ...] = ()  # a FOLD's ranges, a movement's condition, or a GATHER's hole


class Kernel(Struct, eq=False):
    output: UOp
    axes: list[UOp] = []  # the ranges over the output
    store_at: Index = ()
    sources: tuple[Use, ...] = ()  # the value; before it, a SCATTER's indices
    steps: list[Step] = []  # users before their sources
    loads: list[Use] = []
    serial: set[UOp] = set()  # axes that one work-item loops over
    reduced_over: set[UOp] = set()  # axes that some reduction varies with
    nests: dict[UOp, frozenset[UOp]] = {}  # all the loops around each reduction's range
    numbers: int = 0  # ranges and holes so far
    width: int = 0  # loads, and uses that are still undecided: each may become an argument

    def new_range(self, extent: Size, kind: AxisType) -> UOp:
        self.numbers += 1
        return as_index(0) if extent == 1 else UOp.range(extent, self.numbers - 1, kind)

    def new_hole(self, at: Index, size: Size) -> UOp:
        self.numbers += 1
        ranges = sorted(_ranges(at), key=lambda axis: axis.arg.number)
        return UOp(Op.HOLE, INDEX, tuple(ranges), Hole(self.numbers, max(upper(size) - 1, 0)))


def must_store(order: Sequence[UOp]) -> set[UOp]:
    """The nodes that have a buffer whatever fusion thinks."""
    stored = set()
    for node in order:
        if node.op in _WITHOUT_KERNEL or node.op in OVERWRITES:
            stored.add(node)
        if node.op in (Op.CONTIGUOUS, Op.COPY, Op.UPDATE, Op.SCATTER, Op.OWN):
            stored.add(storage_of(node.src[0]))
        elif node.op is Op.CALL:
            stored.update(map(storage_of, node.src))
    return stored


class Fusion:
    """`order` has sources first. `kernels` gets an entry for each node that is stored and computed."""

    def __init__(self, order: Sequence[UOp], forced: Collection[UOp], simplified: dict[UOp, UOp]) -> None:
        self.kernels: dict[UOp, Kernel] = {}
        self.stored: set[UOp] = set()
        self._simplified = simplified
        self._uses: defaultdict[UOp, dict[tuple[Kernel, Use], None]] = defaultdict(dict)
        traits = find_traits(order, forced)
        for node in reversed(order):
            uses = list(self._uses.pop(node, ()))
            if node in forced or (uses and self._is_worth_storing(node, uses, traits[node])):
                self.stored.add(node)
                for kernel, use in uses:
                    kernel.loads.append(use)
                if node.op not in _WITHOUT_KERNEL and capacity(node.shape):
                    self._start_kernel(node)
            else:
                for kernel, use in uses:
                    self._inline(kernel, use)

    def _is_worth_storing(self, node: UOp, uses: list[tuple[Kernel, Use]], traits: Traits) -> bool:
        if node.device is None or node.op in IDENTITIES:
            return False
        # An argument takes 8 bytes, and a load may bring one more for its offset.
        max_width = home(node).info.max_argument_bytes // 16 - 8
        is_full = any(len(kernel.steps) >= _MAX_NODES or kernel.width >= max_width for kernel, _ in uses)
        if is_full and not traits.is_inflated:
            return True
        if traits.is_transparent:
            return False
        kernel = uses[0][0]
        if any(other is not kernel for other, _ in uses) or len(uses) > (1 if traits.is_heavy else _MAX_REPEATS):
            return True
        return not all(_fits(kernel, use, traits.is_heavy) for _, use in uses)

    def _start_kernel(self, node: UOp) -> None:
        kernel = self.kernels[node] = Kernel(node)
        shape: Shape = (
            node.arg.sizes if node.op is Op.UPDATE else node.src[-1].shape if node.op in OVERWRITES else node.shape
        )
        kernel.store_at = at = tuple(kernel.new_range(size, AxisType.GLOBAL) for size in shape)
        kernel.axes = [axis for axis in at if axis.op is Op.RANGE]
        if not capacity(shape) or node.op is Op.OWN:
            return
        if node.op not in OVERWRITES:
            kernel.sources = (Use(node, at, TRUE),)
            kernel.width = 1
            self._inline(kernel, kernel.sources[0])
            return
        kernel.sources = tuple(self._ask(kernel, s, broadcast_index(at, s.shape), TRUE) for s in node.src[1:])
        if node.op is Op.UPDATE:
            kernel.store_at = tuple(simplify(i, self._simplified) for i in region_index(node.arg, at))
        elif node.op is Op.SCATTER:
            # Indices may repeat, so one work-item goes through them in order.
            axis = node.arg.axis
            kernel.serial = {at[axis]} & {*kernel.axes}
            kernel.store_at = (*at[:axis], kernel.new_hole(at, node.shape[axis]), *at[axis + 1 :])

    def _inline(self, kernel: Kernel, use: Use) -> None:
        node, at, condition = use
        extra: tuple[UOp, ...] = ()
        if any(not capacity(source.shape) for source in node.src):
            kernel.steps.append(Step(use, ()))  # padding around nothing, or a reduction of nothing
            return
        if node.op in MOVEMENTS:
            inner, conditions = source_index(node, at)
            extra = (simplify(functools.reduce(UOp.__and__, conditions, TRUE), self._simplified),)
            wanted = [] if extra[0] is FALSE else [(node.src[0], inner)]
            condition = simplify(condition & extra[0], self._simplified) if conditions else condition
        elif node.op is Op.FOLD:
            inner, extra = self._open_reduction(kernel, use)
            wanted = [(node.src[0], inner)]
        elif node.op is Op.GATHER:
            (table, indices), axis = node.src, node.arg
            index_at = broadcast_index(at, indices.shape)
            extra = (kernel.new_hole((*index_at, condition), table.shape[axis]),)
            table_at = broadcast_index((*at[:axis], extra[0], *at[axis + 1 :]), table.shape)
            wanted = [(table, table_at), (indices, index_at)]
        else:
            wanted = [(source, broadcast_index(at, source.shape)) for source in node.src]
        kernel.width -= node.op is not Op.SCALAR
        sources = tuple([self._ask(kernel, source, index, condition) for source, index in wanted])
        kernel.steps.append(Step(use, sources, extra))

    def _open_reduction(self, kernel: Kernel, use: Use) -> tuple[Index, tuple[UOp, ...]]:
        fold, sizes = use.node.arg, use.node.src[0].shape
        outer = _ranges((*use.at, use.condition))
        inner, ranges = list(use.at), []
        for axis in fold.axes:
            start, extent = as_index(0), sizes[axis]
            if fold.block and axis == fold.axes[0]:
                start = use.at[axis] * fold.block
                extent = simplify((extent - start).minimum(fold.block).maximum(0), self._simplified)
            ranges.append(kernel.new_range(extent, AxisType.REDUCE))
            inner[axis] = start + ranges[-1]
        own = tuple(axis for axis in ranges if axis.op is Op.RANGE)
        kernel.nests |= dict.fromkeys(own, outer.union(own))
        kernel.reduced_over |= outer
        kernel.serial.update(axis for axis in kernel.axes if axis not in outer)
        return tuple(inner), own

    def _ask(self, kernel: Kernel, node: UOp, at: Index, condition: UOp) -> Use:
        at = tuple([simplify(i, self._simplified) if i.src and i.op is not Op.RANGE else i for i in at])
        use = Use(node, at, condition if at else TRUE)
        if (kernel, use) not in self._uses[node]:
            self._uses[node][kernel, use] = None
            kernel.width += 1
        return use


def _fits(kernel: Kernel, use: Use, is_heavy: bool) -> bool:
    """Whether a node can be computed where it is used without repeating much work or spoiling the kernel's tiling."""
    varies_with = _ranges((*use.at, use.condition))
    nest = next((kernel.nests[axis] for axis in varies_with if axis in kernel.nests), None)
    if nest is not None:
        return not is_heavy and nest <= varies_with and _turns(nest) <= capacity(use.node.shape)
    if not is_heavy:
        return True
    if use.condition is not TRUE or _turns(varies_with) > capacity(use.node.shape) or varies_with & kernel.serial:
        return False
    # A reduction that is the same all along a row runs once, if one work-item or one group takes the whole row.
    rows, row = kernel.axes[: len(varies_with)], kernel.axes[len(varies_with) :]
    if not row:
        return True
    fills_device = _turns(rows) >= home(use.node).info.compute_units
    is_row_wise = varies_with == set(rows) and kernel.reduced_over.isdisjoint(row)
    return is_row_wise and (fills_device or _turns(row) <= _SMALL)


def _ranges(index: Index) -> frozenset[UOp]:
    return frozenset().union(*[i.ranges for i in index])


def _turns(ranges: Collection[UOp]) -> int:
    return math.prod(axis.src[0].hi for axis in ranges)
