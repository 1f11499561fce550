"""What follows from a node's operation, sources and argument: its shape, device, lineage and bounds."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar, cast

from tgd.compiler.ir.ops import ARITHMETIC, IDENTITIES, OVERWRITES, Home, Lineage, Op
from tgd.runtime.dtypes import DType

T = TypeVar("T")
_PLACED = frozenset({Op.BUFFER, Op.EMPTY, Op.IOTA, Op.FILL})
_LIKE_FIRST = OVERWRITES | IDENTITIES | {Op.COPY, Op.SHARD, Op.REDUCE, Op.AFTER, Op.INTERLEAVE}


class Source(Protocol):
    """As much of a node as another one's properties follow from."""

    dtype: DType
    shape: tuple[Any, ...]
    device: Home | None
    lineage: Lineage
    lo: int
    hi: int
    src: tuple[Any, ...]


def broadcast(a: tuple[T, ...], b: tuple[T, ...]) -> tuple[T, ...]:
    if a == b or not b:
        return a
    if len(a) < len(b):
        return broadcast(b, a)
    lead = len(a) - len(b)
    if any(m != n and m != 1 and n != 1 for m, n in zip(a[lead:], b)):
        raise ValueError(f"shapes {a} and {b} do not broadcast")
    return a[:lead] + tuple(n if m == 1 else m for m, n in zip(a[lead:], b))


def shape(op: Op, src: tuple[Source, ...], arg: Any) -> tuple[Any, ...]:
    """A tensor's shape. In a kernel, a vector has the shape (lanes,)."""
    result: tuple[Any, ...] = ()
    if op in ARITHMETIC:
        for source in src:
            result = broadcast(result, source.shape) if result else source.shape
    elif op in _LIKE_FIRST:
        result = src[0].shape
    elif op in _PLACED or op is Op.WINDOW or op is Op.UNWINDOW:
        result = arg.shape
    elif op is Op.RESHAPE or op is Op.EXPAND:
        result = arg
    elif op is Op.SLICE or op is Op.PAD:
        result = arg.sizes
    elif op is Op.PERMUTE:
        result = tuple([src[0].shape[axis] for axis in arg])
    elif op is Op.FOLD:
        sizes = [1 if axis in arg.axes else size for axis, size in enumerate(src[0].shape)]
        if arg.block:
            size = src[0].shape[arg.axes[0]]
            sizes[arg.axes[0]] = -(-(size if isinstance(size, int) else size.hi) // arg.block)
        result = tuple(sizes)
    elif op is Op.JOIN:
        result = (*src[0].shape[: arg.split.axis], sum(arg.split.sizes), *src[0].shape[arg.split.axis + 1 :])
    elif op is Op.GATHER:
        result = broadcast((*src[0].shape[:arg], 1, *src[0].shape[arg + 1 :]), src[1].shape)
    elif op is Op.LOAD or op is Op.VECTOR or op is Op.LANES:
        lanes = arg if op is Op.LOAD else len(src) if op is Op.VECTOR else arg.width
        result = (lanes,) if lanes > 1 else ()
    elif op is Op.CUSTOM:
        result = src[arg.position].shape
    elif op is Op.OUTPUT:
        result = src[0].src[arg].shape
    elif op is Op.MMA:
        result = (arg.product.elements,)
    return result


def device(op: Op, src: tuple[Source, ...], arg: Any) -> Home | None:
    """A tensor on one device joins in with those that span several. It is sent to them when that is compiled."""
    if op in _PLACED or op is Op.COPY or op is Op.SHARD or op is Op.JOIN:
        placed: Home = arg if op is Op.COPY else arg.device
        return placed
    if op is Op.CALL or op is Op.OUTPUT:  # the tensors of an exchange are on several
        return src[0].device if op is Op.CALL else cast(Source, src[0].src[arg]).device
    found = None
    for source in src:
        if (other := source.device) is None or other is found:
            continue
        if found is not None and isinstance(found, tuple) == isinstance(other, tuple) and found != other:
            raise ValueError(f"one tensor is on {found} and another on {other}: move one with .to() or .shard()")
        found = found if isinstance(found, tuple) else other
    return found


def lineage(op: Op, src: tuple[Source, ...], arg: Any) -> Lineage:
    found: Lineage = arg.lineage if op is Op.MARK else Lineage.NONE
    for source in () if op is Op.MARK else src[1:] if op is Op.ASSIGN else src:
        if source.lineage > found:
            found = source.lineage
    return found


def bounds(op: Op, src: tuple[Source, ...], arg: Any) -> tuple[int, int]:
    """The least and the greatest value that an index can have."""
    match op:
        case Op.CONST:
            return arg, arg
        case Op.VARIABLE:
            return arg.lo, arg.hi
        case Op.HOLE:
            return 0, arg.hi
        case Op.RANGE:
            # A loop that may not run at all must not be taken for the constant 0, or its loads would leave it.
            return 0, max(src[0].hi - 1, 0 if src[0].lo > 0 else 1)
        case Op.CAST:
            kind = src[0].dtype
            return (
                (-(1 << 63), (1 << 63) - 1) if kind.itemsize == 8 or kind.is_float else (int(kind.min), int(kind.max))
            )
        case Op.WHERE | Op.VECTOR | Op.LANES:
            choices = src[1:] if op is Op.WHERE else src
            return min(choice.lo for choice in choices), max(choice.hi for choice in choices)
    if len(src) == 2:
        a, b = src
        match op:
            case Op.ADD:
                return a.lo + b.lo, a.hi + b.hi
            case Op.MUL:
                corners = (a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi)
                return min(corners), max(corners)
            case Op.MIN:
                return min(a.lo, b.lo), min(a.hi, b.hi)
            case Op.MAX:
                return max(a.lo, b.lo), max(a.hi, b.hi)
            case Op.IDIV | Op.QUOTIENT if b.lo >= 0:
                least, most = max(b.lo, 1), max(b.hi, 1)
                corners = (a.lo // least, a.lo // most, a.hi // least, a.hi // most)
                return min(corners), max(corners) + (op is Op.QUOTIENT and a.lo < 0)
            case Op.MOD | Op.REMAINDER if b.lo >= 0:
                top = max(b.hi, 1) - 1
                return (0, min(a.hi, top)) if a.lo >= 0 else (0 if op is Op.MOD else -top, top)
    raise ValueError(f"{op.name} is not defined on these indices: sizes add, multiply, and divide by positive numbers")
