"""The operations of the IR, and the types of the arguments that they have in a kernel."""

from __future__ import annotations

from enum import Enum, IntEnum, auto
from typing import NamedTuple, TypeAlias

from tgd.runtime.buffer import Owner
from tgd.runtime.dtypes import DType

Home: TypeAlias = Owner | tuple[Owner, ...]  # a tensor with a tuple of devices is split over them, or whole on each

INDEX = DType("index", "int", 8)  # an integer that never overflows; a kernel picks 32 or 64 bits for it
VOID = DType("void", "bool", 0)


class Op(IntEnum):
    """Each comment gives the sources, then the argument."""

    # Leaves.
    CONST = auto()  # ; a number
    SCALAR = auto()  # ; a number that reaches the kernel as an argument, or that argument's position
    VARIABLE = auto()  # ; Bounded

    # Arithmetic, on tensors and in kernels alike. Shapes broadcast.
    NEG = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    IDIV = auto()  # rounds down, as in Python
    MOD = auto()  # has the divisor's sign, as in Python
    MAX = auto()
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    WHERE = auto()
    CAST = auto()
    BITCAST = auto()
    MATH = auto()  # one or two floats; the name of a function of C's math library
    DOT = auto()  # pairs of int32, each of four bytes; Bytes: the sum of the products of their bytes
    LOOKUP = auto()  # an int32 of four bytes from 0 to 15; 16 numbers of a byte: each byte's entry in that table
    THREEFRY = auto()  # key, counter: 64 random bits

    # Tensors.
    BUFFER = auto()  # ; Stored
    EMPTY = auto()  # ; Place
    IOTA = auto()  # ; Place, of one axis
    FILL = auto()  # a scalar; Place
    SIZE = auto()  # ; a Size, as a scalar
    RESHAPE = auto()  # x; Shape
    EXPAND = auto()  # x; Shape
    PERMUTE = auto()  # x; the order of the axes
    SLICE = auto()  # x; StridedSlice: element i is x's at start + step * i
    PAD = auto()  # x; StridedSlice: x's element i lands at start + step * i, among zeros
    WINDOW = auto()  # x; Windows: element (..., i, ..., k) is x's at i * stride + k * dilation
    UNWINDOW = auto()  # x; Windows: x's (..., i, ..., k) lands at (..., i * stride + k * dilation, ..., k)
    GATHER = auto()  # x, indices; the axis. An index out of range gives zero
    FOLD = auto()  # x; Fold. Reduces axes to size 1
    COPY = auto()  # x; the device
    SHARD = auto()  # x; Sharding
    JOIN = auto()  # a tensor on each device; Sharding: they are the parts of the result
    ASSIGN = auto()  # old, new: the new value, in the old one's memory if that is free
    UPDATE = auto()  # old, new; StridedSlice: the old value, with the new one in that part of it
    SCATTER = auto()  # old, indices, new; Scatter. An index out of range is skipped
    OWN = auto()  # old; a note that keeps it apart: the old value, in memory that its one user may overwrite
    CUSTOM = auto()  # tensors; Custom: one of them, as a user's kernel leaves it. It is scheduled as the next two
    CALL = auto()  # tensors; the kernel to run on their buffers, or an Exchange between them
    OUTPUT = auto()  # a CALL; the position of a tensor that it has written
    CONTIGUOUS = auto()  # x; None, or a pipeline's turn: x, which is to be stored
    MARK = auto()  # x; anything with a `lineage`: x, with a note for autograd that the compiler ignores

    # Kernels.
    PARAM = auto()  # ; Param. A pointer, with the type of its elements
    SCRATCH = auto()  # indices; Scratch. A pointer to memory of the kernel's own, a new one for each of their values
    RANGE = auto()  # extent; Axis
    HOLE = auto()  # ranges; Hole. An index that depends on data, until that data has been lowered
    AFTER = auto()  # pointer, ...: the pointer, to be used after these, and anew in each turn of the ranges among them
    PREFETCH = auto()  # pointer, index: a hint, which may be out of bounds
    LOAD = auto()  # pointer, index, and maybe a condition without which it is zero; the number of lanes
    STORE = auto()  # pointer, index, value, and maybe a condition without which it is skipped; the number of lanes
    REDUCE = auto()  # value, ranges; the Op that combines
    END = auto()  # effect, ranges
    GROUP = auto()  # effects
    SINK = auto()  # effect; KernelInfo
    VECTOR = auto()  # scalars
    LANES = auto()  # vector; Lanes
    INTERLEAVE = auto()  # two vectors; 0 or 1: their lanes by turns, from the low halves or the high
    MMA = auto()  # this work-item's registers of two tiles; TensorCore: its lanes of their product
    QUOTIENT = auto()  # C's integer division
    REMAINDER = auto()
    SHUFFLE = auto()  # value; a mask: that of the work-item in this warp whose number differs by those bits

    def __repr__(self) -> str:
        return self.name


def _between(first: Op, last: Op) -> frozenset[Op]:
    return frozenset(op for op in Op if first <= op <= last)


ARITHMETIC = _between(Op.NEG, Op.THREEFRY) | _between(Op.QUOTIENT, Op.SHUFFLE)
COMPARISONS = _between(Op.LT, Op.NE)
BITWISE = frozenset({Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR})
MOVEMENTS = _between(Op.RESHAPE, Op.UNWINDOW)
OVERWRITES = _between(Op.ASSIGN, Op.OWN)
IDENTITIES = frozenset({Op.CONTIGUOUS, Op.MARK})
TENSOR_OPS = _between(Op.BUFFER, Op.MARK)
CLOSERS = frozenset({Op.REDUCE, Op.END})  # their sources after the first are the ranges that they end
EFFECTS = frozenset({Op.STORE, Op.END, Op.GROUP})


class Lineage(IntEnum):
    """Whether a tensor comes from one that wants a gradient. A node has the greatest of its sources'."""

    NONE = auto()
    SPENT = auto()  # it does, but a backward pass has been through it, and its past need not outlive its computing
    CAPTURED = auto()  # it does, across the edge of a captured graph, where no gradient can follow
    LIVE = auto()


class Bytes(Enum):
    """What the first of each pair in a DOT holds. The second holds -127 to 127."""

    NIBBLES = auto()  # 0 to 15
    FIVE_BITS = auto()  # 0 to 31
    SIX_BITS = auto()  # 0 to 63
    SIGNED = auto()

    def __repr__(self) -> str:
        return self.name


class Bounded(NamedTuple):
    name: str
    lo: int
    hi: int
    value: int | None = None


class Param(NamedTuple):
    position: int
    size: int  # in elements
    is_image: bool = False  # then it is indexed by pixels of four lanes


class Scratch(NamedTuple):
    number: int
    size: int
    is_local: bool  # shared by a work-group, rather than private to a work-item


class Hole(NamedTuple):
    number: int
    hi: int


class Lanes(NamedTuple):
    start: int
    width: int


class AxisType(IntEnum):
    """How a range is run. Ranges nest in this order."""

    GLOBAL = auto()  # by work-groups
    LOCAL = auto()  # by the work-items of a group
    GROUP = auto()  # by work-items that share one reduction or loop, rather than have a result each
    LOOP = auto()
    UPCAST = auto()  # side by side in one work-item: as lanes of a vector, or as copies of the code
    REDUCE = auto()
    STAGE = auto()  # as REDUCE, on operands that were copied to local memory first
    UNROLL = auto()  # as UPCAST, with an accumulator each

    def __repr__(self) -> str:
        return self.name


class Axis(NamedTuple):
    number: int
    type: AxisType


class OptOps(Enum):
    """The first six split a range, and give the inner part the AxisType of the same name."""

    UPCAST = auto()
    UNROLL = auto()
    LOCAL = auto()
    LOOP = auto()
    GROUP = auto()
    STAGE = auto()  # the reduction's later ranges become STAGE too
    GROUPTOP = auto()  # as GROUP, but that is the outer part
    PADTO = auto()  # rounds the extent up to a multiple, and masks what is new
    SWAP = auto()
    TC = auto()  # has tensor cores run the reduction over the axis
    PREFETCH = auto()  # asks for what will be streamed from memory, or else for all loads, so many turns ahead

    def __repr__(self) -> str:
        return f"OptOps.{self.name}"


class Opt(NamedTuple):
    """An option: a change to how one of a kernel's ranges is run. docs/compiler.md lists them."""

    op: OptOps
    axis: int  # a range's number. The outer part of a split keeps it, and the inner part takes the next free one
    amount: int  # the new part's extent. For SWAP, the other axis; for TC, the instruction's depth, or 0 for the best


class KernelInfo(NamedTuple):
    """A custom kernel's name and options. The compiler picks whichever is None."""

    name: str | None = None
    opts: tuple[Opt, ...] | None = None  # None leaves them to the heuristics
