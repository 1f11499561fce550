"""A graph's structure: all that its schedule depends on, with its buffers and its numbers taken out.

It is a flat tuple, cheap to make and to hash, and is the key under which a schedule is cached.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tgd.compiler.ir.arguments import Place, Stored
from tgd.compiler.ir.ops import ARITHMETIC, INDEX, Bounded, Lineage, Op
from tgd.compiler.ir.uop import Size, UOp, substitute, toposort
from tgd.compiler.sizes import map_sizes, tidy, variables
from tgd.runtime.dtypes import DType

Entry: TypeAlias = tuple[Op, DType, Any, tuple[int, ...]]  # the sources are positions of earlier entries

_WITHOUT_SIZES = ARITHMETIC | {Op.CONST, Op.PERMUTE, Op.FOLD, Op.GATHER, Op.COPY, Op.SHARD, Op.JOIN, Op.SCATTER}


@dataclass(slots=True, unsafe_hash=True)
class Structure:
    entries: tuple[Entry, ...]
    roots: tuple[int, ...]
    held: frozenset[int]  # values that something outside the graph may still read
    origins: Sequence[str] = field(compare=False)  # the user's line for each entry


@dataclass(slots=True)
class FlatGraph:
    """A graph taken apart."""

    entries: tuple[Entry, ...]
    positions: dict[UOp, int]
    arguments: dict[str, UOp]  # the scalar or the variable that each name in the schedule stands for
    origins: list[str]

    def structure(self, roots: Sequence[UOp], held: Sequence[UOp]) -> Structure:
        at = self.positions
        return Structure(self.entries, tuple([at[n] for n in roots]), frozenset([at[n] for n in held]), self.origins)


class _Note(NamedTuple):
    """Keeps marks that differed apart, so that each entry is a node of its own."""

    position: int
    lineage: Lineage = Lineage.NONE


def scalar_name(number: int) -> str:
    return f"s{number}"


def flatten(roots: Sequence[UOp]) -> FlatGraph:
    entries: list[Entry] = []
    origins: list[str] = []
    positions: dict[UOp, int] = {}
    arguments: dict[str, UOp] = {}
    renamed: dict[UOp, UOp] = {}
    sizes: dict[UOp, Size] = {}

    def anonymous(size: UOp) -> Size:
        if size not in sizes:
            for variable in variables([size]):
                if variable not in renamed:
                    arguments[name := f"n{len(renamed)}"] = variable
                    renamed[variable] = UOp(Op.VARIABLE, INDEX, (), Bounded(name, variable.lo, variable.hi))
            sizes[size] = tidy(substitute(size, renamed))
        return sizes[size]

    def position(node: UOp) -> int:
        if node.op is not Op.SCALAR:
            return positions[node]
        # Each use is an argument of its own, or the structure would depend on which numbers happen to be equal.
        entries.append((Op.SCALAR, node.dtype, len(entries), ()))
        origins.append("")
        arguments[scalar_name(len(entries) - 1)] = node
        return len(entries) - 1

    for node in toposort(roots):
        op, arg = node.op, node.arg
        if op is Op.SCALAR:
            continue
        if op is Op.CONST:
            arg = node  # which tells -0.0 from 0.0, and equals itself when it is NaN
        elif op is Op.MARK:
            arg = _Note(len(entries))
        elif op is Op.BUFFER:
            arg = Stored(map_sizes(arg.shape, anonymous), arg.device, len(entries), arg.split)
        elif op is Op.EMPTY:
            arg = Place(map_sizes(arg.shape, anonymous), arg.device, len(entries))
        elif op is Op.CUSTOM:
            arg = map_sizes(arg._replace(gradient=None), anonymous)
        elif op not in _WITHOUT_SIZES:
            arg = map_sizes(arg, anonymous)
        sources = tuple([position(source) for source in node.src])
        positions[node] = len(entries)
        entries.append((op, node.dtype, arg, sources))
        origins.append(getattr(node, "origin", ""))  # a tensor's node knows the user's line
    return FlatGraph(tuple(entries), positions, arguments, origins)


def rebuild(entry: Entry, earlier: Sequence[UOp]) -> UOp:
    op, dtype, arg, sources = entry
    if op is Op.CONST:
        constant: UOp = arg
        return constant
    return UOp(op, dtype, tuple([earlier[source] for source in sources]), arg)


def storage_of(node: UOp) -> UOp:
    """The node whose buffer serves for this one: it has the same bytes in the same places."""
    while node.op is Op.MARK or node.op is Op.CONTIGUOUS or (node.op is Op.RESHAPE and _keeps_layout(node)):
        node = node.src[0]
    return node


def _keeps_layout(reshape: UOp) -> bool:
    """A size that varies leaves gaps, unless it is the outermost."""
    shapes = [[size for size in node.shape if size != 1] for node in (reshape, reshape.src[0])]
    return shapes[0] == shapes[1] or not any(isinstance(size, UOp) for shape in shapes for size in shape[1:])
