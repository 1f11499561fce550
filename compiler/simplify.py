"""Rules that simplify indices and the conditions on them. They hold for every value within the bounds."""

from __future__ import annotations

import math

from tgd.compiler.affine import Linear, fingerprint
from tgd.compiler.ir.ops import CLOSERS, COMPARISONS, INDEX, Op
from tgd.compiler.ir.uop import UOp, as_index
from tgd.compiler.rewrite import PatternMatcher, UPat, graph_rewrite, rule
from tgd.runtime import dtypes

TRUE, FALSE = UOp.const(dtypes.bool, True), UOp.const(dtypes.bool, False)
_x, _y, _c = UPat.var("x", INDEX), UPat.var("y", INDEX), UPat.cvar("c")


@rule(UPat(dtype=INDEX, name="x"))
def fold_known_index(x: UOp) -> UOp | None:
    return as_index(x.lo) if x.lo == x.hi else None


@rule(UPat((Op.ADD, Op.MUL), INDEX, name="x"))
def collect_terms(x: UOp) -> UOp:
    return Linear.of(x).build()


@rule(UPat(Op.MUL, INDEX, (_x, _y)))
def order_factors(x: UOp, y: UOp) -> UOp | None:
    """Multiplies sums out, and sorts each product, so that equal sizes are the same node."""
    if Op.CONST in (x.op, y.op):
        return None
    for whole, other in ((x, y), (y, x)):
        if (form := Linear.of(whole)).terms != {whole: 1}:
            return sum((atom * other * factor for atom, factor in form.terms.items()), other * form.constant)
    first, *others = sorted(_factors(x) + _factors(y), key=fingerprint)
    return math.prod(others, start=first)


def _factors(x: UOp) -> list[UOp]:
    return _factors(x.src[0]) + _factors(x.src[1]) if x.op is Op.MUL else [x]


@rule(UPat(Op.ADD, INDEX, name="x"))
def rejoin_quotient_and_remainder(x: UOp) -> UOp | None:
    """y // c * c + y % c is y, and y // c % d * c + y % c is y % (c * d): what a reshape and its inverse leave."""
    form = Linear.of(x)
    for low, factor in form.terms.items():
        if low.op is not Op.MOD or (divisor := low.src[1]).op is not Op.CONST:
            continue
        y, quotient = low.src[0], None
        for high in form.terms:
            if form.terms[high] != factor * divisor.arg or high.op not in (Op.IDIV, Op.MOD):
                continue
            quotient = simplify(y // divisor) if quotient is None else quotient
            if high is quotient:
                whole = y
            elif high.op is Op.MOD and high.src[0] is quotient and high.src[1].op is Op.CONST:
                whole = y % (divisor.arg * high.src[1].arg)
            else:
                continue
            others = {atom: f for atom, f in form.terms.items() if atom is not low and atom is not high}
            return Linear(others, form.constant).build() + whole * factor
    return None


def _coarsen(form: Linear, divisor: int) -> tuple[int, Linear, Linear] | None:
    """Finds a factor of the divisor such that `form` is high * factor + low, with low in [0, factor)."""
    for factor in sorted({math.gcd(divisor, f) for f in form.terms.values()} - {1}, reverse=True):
        high, low = form.split(factor)
        if low.hi < factor:
            return factor, high, low
    return None


@rule(UPat(Op.IDIV, INDEX, (_x, _c)))
def fold_division(x: UOp, c: UOp) -> UOp | None:
    divisor: int = c.arg
    if divisor <= 0:
        return None
    whole, rest = Linear.of(x).split(divisor)
    if rest.hi < divisor:
        return whole.build()
    if whole.terms or whole.constant:
        return whole.build() + rest.build() // c
    if coarse := _coarsen(rest, divisor):
        return coarse[1].build() // (divisor // coarse[0])
    if x.op is Op.IDIV and x.src[1].op is Op.CONST:
        return x.src[0] // (int(x.src[1].arg) * divisor)
    if x.op is Op.MOD and x.src[1].op is Op.CONST and int(x.src[1].arg) % divisor == 0:
        return x.src[0] // c % (int(x.src[1].arg) // divisor)
    return None


@rule(UPat(Op.MOD, INDEX, (_x, _c)))
def fold_remainder(x: UOp, c: UOp) -> UOp | None:
    divisor: int = c.arg
    if divisor <= 0:
        return None
    _, rest = Linear.of(x).split(divisor)
    if rest.hi < divisor:
        return rest.build()
    if coarse := _coarsen(rest, divisor):
        factor, high, low = coarse
        return high.build() % (divisor // factor) * factor + low.build()
    if x.op is Op.MOD and x.src[1].op is Op.CONST and int(x.src[1].arg) % divisor == 0:
        return x.src[0] % c
    return rest.build() % c


@rule(UPat((Op.MIN, Op.MAX), INDEX, (_x, _y), name="choice"))
def fold_decided_extreme(choice: UOp, x: UOp, y: UOp) -> UOp | None:
    gap = Linear.of(x - y)
    if gap.hi <= 0 or gap.lo >= 0:
        return x if (gap.hi <= 0) == (choice.op is Op.MIN) else y
    return None


@rule(UPat(COMPARISONS, src=(_x, _y), name="test"))
def fold_comparison(test: UOp, x: UOp, y: UOp) -> UOp | None:
    """Decides a comparison by bounds, or else brings an inequality to the form `sum < constant`, in lowest terms."""
    gap = Linear.of(x - y)
    if test.op in (Op.EQ, Op.NE):
        if gap.lo > 0 or gap.hi < 0 or gap.lo == gap.hi:
            return TRUE if (gap.lo == gap.hi == 0) == (test.op is Op.EQ) else FALSE
        return None
    if test.op is Op.LE:
        return x < y + 1
    if gap.hi < 0 or gap.lo >= 0:
        return TRUE if gap.hi < 0 else FALSE
    # With low in [0, factor), high * factor + low < 0 just when high < 0. This takes lanes out of conditions.
    for factor in sorted({abs(f) for f in gap.terms.values()} - {1}, reverse=True):
        high, low = gap.split(factor)
        if low.hi < factor:
            gap = high
            break
    return Linear(gap.terms).build() < -gap.constant


@rule(UPat((Op.AND, Op.OR), dtypes.bool, name="x"))
def fold_known_condition(x: UOp) -> UOp | None:
    neutral = TRUE if x.op is Op.AND else FALSE
    for known, other in (x.src, x.src[::-1]):
        if known.op is Op.CONST or known is other:
            return other if known is neutral else known
    return None


@rule(UPat(Op.WHERE, src=(UPat.var("test"), UPat.var("x"), UPat.var("y"))))
def fold_known_choice(test: UOp, x: UOp, y: UOp) -> UOp | None:
    return x if test is TRUE or x is y else y if test is FALSE else None


@rule(UPat(Op.LOAD, src=(UPat.var("pointer"), _x, _c), name="load"))
def fold_known_load_condition(load: UOp, pointer: UOp, x: UOp, c: UOp) -> UOp:
    return load.with_src((pointer, x)) if c is TRUE else load.like(0)


@rule(UPat(Op.STORE, src=(UPat(), UPat(), UPat(), _c), name="store"))
def fold_known_store_condition(store: UOp, c: UOp) -> UOp | None:
    """One that never happens stays, since others may come after what it comes after."""
    return store.with_src(store.src[:3]) if c is TRUE else None


@rule(UPat((*CLOSERS, Op.AFTER), name="x"))
def drop_single_turns(x: UOp) -> UOp:
    """A range of one turn has become the constant 0."""
    kept = tuple(axis for axis in x.src[1:] if axis.op is not Op.CONST)
    return x.with_src((x.src[0], *kept)) if kept else x.src[0]


SIMPLIFY = PatternMatcher(
    [
        fold_known_index,
        collect_terms,
        order_factors,
        rejoin_quotient_and_remainder,
        fold_division,
        fold_remainder,
        fold_decided_extreme,
        fold_comparison,
        fold_known_condition,
        fold_known_choice,
        fold_known_load_condition,
        fold_known_store_condition,
        drop_single_turns,
    ]
)


def simplify(node: UOp, done: dict[UOp, UOp] | None = None) -> UOp:
    return graph_rewrite(node, SIMPLIFY, done=done)
