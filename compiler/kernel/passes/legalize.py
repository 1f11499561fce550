"""Rewrites what C lacks in terms of what it has.

Afterwards, 16-bit floats are only loaded, stored, chosen between and converted, so they can be plain bits on any
device. Bools are only combined by logic, and are bytes in memory. Integer division is C's own.
"""

from __future__ import annotations

import functools

from tgd.compiler.ir.ops import ARITHMETIC, COMPARISONS, INDEX, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.rewrite import PatternMatcher, UPat, rule
from tgd.runtime import dtypes

_HALVES = (dtypes.float16, dtypes.bfloat16)
_INTEGERS = (*dtypes.SIGNED.values(), *dtypes.UNSIGNED.values())
_LOGIC = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}
# A minimax fit of erf(x) / x as a ratio of polynomials in x², highest power first, up to where erf rounds to 1.
_ERF = (
    (2.0500875e-06, 0.00028488322, 0.0037656305, 0.052748766, 0.19040675, 1.1283791),
    (3.809174e-05, 0.0011625391, 0.014969244, 0.11410923, 0.5020763, 1.0),
)
_ERF_LIMIT = 3.92
_x, _y = UPat.var("x"), UPat.var("y")


@rule(UPat(ARITHMETIC - {Op.CAST, Op.BITCAST, Op.WHERE} | {Op.REDUCE}, name="node"))
def compute_halves_in_float32(node: UOp) -> UOp | None:
    """Each result is rounded, so that it does not depend on which values fusion happened to store."""
    if not node.src[0].dtype.is_half:
        return None
    widened = tuple(source.cast(dtypes.float32) if source.dtype.is_half else source for source in node.src)
    return UOp(node.op, node.dtype if node.op in COMPARISONS else dtypes.float32, widened, node.arg).cast(node.dtype)


@rule(UPat(Op.CAST, src=(_x,), name="cast"))
def convert_halves_through_float32(cast: UOp, x: UOp) -> UOp | None:
    if (x.dtype.is_half or cast.dtype.is_half) and dtypes.float32 not in (x.dtype, cast.dtype):
        return x.cast(dtypes.float32).cast(cast.dtype)
    return None


@rule(UPat(Op.CAST, dtypes.float32, (UPat(Op.CONST, _HALVES, name="x"),)))
def fold_half_constant(x: UOp) -> UOp:
    return UOp.const(dtypes.float32, x.arg)


@rule(UPat(Op.CAST, dtypes.float32, (UPat.var("x", dtypes.bfloat16),)))
def widen_bfloat16(x: UOp) -> UOp:
    return (x.bitcast(dtypes.uint16).cast(dtypes.uint32) << 16).bitcast(dtypes.float32)


@rule(UPat(Op.CAST, dtypes.bfloat16, (UPat.var("x", dtypes.float32),)))
def round_to_bfloat16(x: UOp) -> UOp:
    bits = x.bitcast(dtypes.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return x.eq(x).where(nearest_even, 0x7FC0).cast(dtypes.uint16).bitcast(dtypes.bfloat16)


@rule(UPat(Op.SCALAR, (*_HALVES, dtypes.bool), name="x"))
def pass_scalar_as_float32(x: UOp) -> UOp:
    return UOp(Op.SCALAR, dtypes.float32, (), x.arg).cast(x.dtype)


@rule(UPat((*_LOGIC, Op.REDUCE), dtypes.bool, name="node"))
def combine_bools_by_logic(node: UOp) -> UOp:
    if node.op is Op.REDUCE:
        return UOp(Op.REDUCE, node.dtype, node.src, _LOGIC.get(node.arg, node.arg))
    return UOp(_LOGIC[node.op], node.dtype, node.src)


@rule(UPat(COMPARISONS, src=(UPat.var("x", dtypes.bool), _y), name="test"))
def compare_bools_as_integers(test: UOp, x: UOp, y: UOp) -> UOp:
    return x.cast(dtypes.int32).apply(test.op, y.cast(dtypes.int32))


@rule(UPat(Op.CAST, dtypes.bool, (_x,)))
def cast_to_bool_by_comparing(x: UOp) -> UOp:
    return x.ne(0)


@rule(UPat(Op.CAST, src=(UPat.var("x", dtypes.bool),), name="cast"))
def cast_from_bool_by_choosing(cast: UOp, x: UOp) -> UOp:
    return x.where(cast.like(1), 0)


@rule(UPat(Op.LOAD, dtypes.bool, name="load"))
def load_bool_as_byte(load: UOp) -> UOp:
    return UOp(Op.LOAD, dtypes.uint8, load.src, load.arg).ne(0)


@rule(UPat(Op.STORE, name="store"))
def store_bool_as_byte(store: UOp) -> UOp | None:
    pointer, index, x, *condition = store.src
    return store.with_src((pointer, index, x.cast(dtypes.uint8), *condition)) if x.dtype is dtypes.bool else None


@rule(UPat(Op.CAST, _INTEGERS, (_x,), name="cast"))
def convert_floats_through_signed(cast: UOp, x: UOp) -> UOp | None:
    """So that a float outside a small or unsigned type wraps, as in NumPy, rather than being undefined."""
    if x.dtype.is_float and cast.dtype not in (dtypes.int32, dtypes.int64, dtypes.uint64):
        return x.cast(dtypes.int64 if cast.dtype is dtypes.uint32 else dtypes.int32).cast(cast.dtype)
    return None


@rule(UPat((Op.IDIV, Op.MOD), (INDEX, *_INTEGERS), (_x, _y), name="node"))
def divide_as_python_does(node: UOp, x: UOp, y: UOp) -> UOp:
    """Division by zero gives zero, as in NumPy. C traps on it, and on the least integer divided by -1."""
    dtype, op = node.dtype, Op.QUOTIENT if node.op is Op.IDIV else Op.REMAINDER
    if dtype is INDEX:
        divisor = y if y.lo > 0 else y.maximum(1)
        if x.lo >= 0:
            return x.apply(op, divisor)
        # Shifted by a multiple of the divisor, to where C agrees.
        turns = -(x.lo // divisor.lo)
        shifted = (x + divisor * turns).maximum(0).apply(op, divisor)
        return shifted - turns if node.op is Op.IDIV else shifted
    is_signed = dtype.kind == "int"
    divisor = (y.eq(0) | y.eq(-1) if is_signed else y.eq(0)).where(y.like(1), y)
    result, rest = x.apply(op, divisor), x.apply(Op.REMAINDER, divisor)
    if is_signed:
        is_off = rest.ne(0) & ((rest ^ y) < 0)
        result = is_off.where(result - 1 if node.op is Op.IDIV else result + y, result)
    if node.op is Op.MOD:
        return result
    return y.ne(0).where(y.eq(-1).where(-x, result) if is_signed else result, 0)


@rule(UPat(Op.MATH, src=(_x,), arg="sigmoid"))
def expand_sigmoid(x: UOp) -> UOp:
    """It is one operation up to here, since the gradient of its parts overflows where its own does not."""
    return 1 / (1 + UOp(Op.MATH, x.dtype, (-x,), "exp"))


@rule(UPat(Op.MATH, dtypes.float32, (_x,), arg="erf"))
def expand_erf(x: UOp) -> UOp:
    """Drivers' own branch on the argument, which is slow on vectors. This is within 8 ulp, and OpenCL allows 16."""
    square = x * x
    above, below = (
        functools.reduce(lambda total, c: total * square + c, terms[1:], x.like(terms[0])) for terms in _ERF
    )
    ratio = (x * above / below).minimum(1).maximum(-1)
    return (square > _ERF_LIMIT**2).where((x < 0).where(x.like(-1), 1), ratio)


@rule(UPat(Op.THREEFRY, src=(UPat.var("key"), UPat.var("counter"))))
def expand_threefry(key: UOp, counter: UOp) -> UOp:
    """Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011)."""
    low, high = key.cast(dtypes.uint32), (key >> 32).cast(dtypes.uint32)
    keys = (low, high, low ^ high ^ 0x1BD11BDA)
    a, b = counter.cast(dtypes.uint32) + low, (counter >> 32).cast(dtypes.uint32) + high
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a += b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a.cast(dtypes.uint64) | b.cast(dtypes.uint64) << 32


LOWER_TYPES = PatternMatcher(
    [
        compute_halves_in_float32,
        convert_halves_through_float32,
        fold_half_constant,
        widen_bfloat16,
        round_to_bfloat16,
        pass_scalar_as_float32,
        combine_bools_by_logic,
        compare_bools_as_integers,
        cast_to_bool_by_comparing,
        cast_from_bool_by_choosing,
        load_bool_as_byte,
        store_bool_as_byte,
        convert_floats_through_signed,
        divide_as_python_does,
        expand_sigmoid,
        expand_erf,
        expand_threefry,
    ]
)
