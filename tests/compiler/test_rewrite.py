import math

import pytest

from tgd import UOp, dtypes
from tgd.compiler import Op, PatternMatcher, UPat, graph_rewrite

X = UOp(Op.SCALAR, dtypes.int32, (), 0)
FOLD = PatternMatcher(
    [
        (UPat(Op.ADD, src=(UPat.cvar("a"), UPat.cvar("b"))), lambda a, b: a.like(a.arg + b.arg)),
        (UPat(Op.MUL, src=(UPat.var("x"), UPat(Op.CONST, arg=1))), lambda x: x),
        (UPat(Op.SUB, dtypes.int32, (UPat.var("x"), UPat.var("x"))), lambda x: x.like(0)),
    ]
)
both_ways = pytest.mark.parametrize("bottom_up", [True, False])


def test_equal_nodes_are_one_object():
    assert X + 1 is X + 1
    assert UOp.const(dtypes.float32, math.nan) is UOp.const(dtypes.float32, math.nan)
    assert UOp.const(dtypes.float32, 0.0) is not UOp.const(dtypes.float32, -0.0)


@both_ways
def test_rules_apply_until_none_fits(bottom_up):
    assert graph_rewrite(X * ((X * 1 - X) + 1), FOLD, bottom_up=bottom_up) is X
    assert graph_rewrite(X - (X + 1), FOLD, bottom_up=bottom_up) is X - (X + 1)


@both_ways
def test_the_direction_is_the_order_in_which_rules_see_nodes(bottom_up):
    seen, upward = [], [X, -X, X + -X]
    note = PatternMatcher([(UPat.var("node"), lambda node: seen.append(node))])
    graph_rewrite(X + -X, note, bottom_up=bottom_up)
    assert seen == (upward if bottom_up else [X + -X, X, -X])


def test_a_rule_gets_the_context_and_sees_a_shared_node_once():
    seen = []
    graph_rewrite(
        (X + 2) * (X + 2), PatternMatcher([(UPat(Op.ADD, name="node"), lambda ctx, node: ctx.append(node))]), seen
    )
    assert seen == [X + 2]


@both_ways
def test_a_deep_graph_needs_no_recursion(bottom_up):
    node = X.like(0)
    for _ in range(20_000):
        node += 1
    assert graph_rewrite(node, FOLD, bottom_up=bottom_up).arg == 20_000


@both_ways
@pytest.mark.parametrize("replace", [lambda a, b: b + a, lambda a, b: (a + b) * 2])
def test_rules_that_never_stop_are_an_error(replace, bottom_up):
    endless = PatternMatcher([(UPat(Op.ADD, src=(UPat.var("a"), UPat.var("b"))), replace)])
    with pytest.raises(RecursionError, match="never stop"):
        graph_rewrite(X + 1, endless, bottom_up=bottom_up)
