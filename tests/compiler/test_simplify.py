"""Index simplification against brute force."""

import itertools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tgd import UOp, Variable
from tgd.compiler import Op
from tgd.compiler.ir.uop import as_index, toposort
from tgd.compiler.kernel.passes.legalize import LOWER_TYPES
from tgd.compiler.rewrite import graph_rewrite
from tgd.compiler.simplify import simplify

ATOMS = [UOp.range(4, 0), UOp.range(6, 1), UOp.range(16, 2), Variable("v", -3, 5)]
GRID = dict(zip(ATOMS, np.array(list(itertools.product(*(range(a.lo, a.hi + 1) for a in ATOMS)))).T))
FUNCTIONS = {
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.IDIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.QUOTIENT: lambda a, b: np.sign(a) * (abs(a) // b),
    Op.REMAINDER: np.fmod,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}


def values(root):
    """The node's value at every point, checking each node's bounds on the way."""
    found = dict(GRID)
    for node in toposort([root], lambda node: node not in GRID):
        if node not in found:
            found[node] = node.arg if node.op is Op.CONST else FUNCTIONS[node.op](*(found[s] for s in node.src))
        if hasattr(node, "lo"):
            assert node.lo <= np.min(found[node]) and np.max(found[node]) <= node.hi
    return np.broadcast_to(found[root], GRID[ATOMS[0]].shape).tolist()


def grow(parts):
    divisors = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16, 24, 64])
    return st.one_of(
        st.builds(operator.add, parts, parts),
        st.builds(lambda a, k, b: a * k + b, parts, divisors, parts),
        st.builds(operator.mul, parts, st.integers(-6, 6)),
        st.builds(operator.floordiv, parts, divisors),
        st.builds(operator.mod, parts, divisors),
        st.builds(lambda a, k: a // k * k + a % k, parts, divisors),
        st.builds(UOp.apply, parts, st.sampled_from([Op.MIN, Op.MAX, Op.SUB]), parts),
        st.builds(operator.mul, parts, st.sampled_from(ATOMS)),
    )


INDICES = st.recursive(st.sampled_from(ATOMS) | st.integers(-9, 30).map(as_index), grow, max_leaves=8)


@settings(max_examples=1000)
@given(INDICES)
def test_an_index_keeps_its_value_down_to_cs_division(index):
    simple = simplify(index)
    assert values(simple) == values(index) == values(graph_rewrite(simple, LOWER_TYPES))
    assert simplify(simple) is simple


@settings(max_examples=500)
@given(INDICES, st.sampled_from([Op.LT, Op.LE, Op.EQ, Op.NE]), INDICES)
def test_a_condition_keeps_its_value(a, op, b):
    assert values(simplify(a.apply(op, b))) == values(a.apply(op, b))


def test_what_reshapes_leave_goes_away():
    i, j, k, v = ATOMS
    flat = i * 96 + j * 16 + k
    assert simplify(flat // 16 % 6) is j
    assert simplify(flat % 16) is k
    assert simplify(flat // 35 * 35 + flat // 7 % 5 * 7 + flat % 7) is simplify(flat)
    assert k not in simplify(j * 16 + k < 32).ranges
    assert simplify((v + 1) * j - j * v) is j
