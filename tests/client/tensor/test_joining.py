"""`cat` in a loop costs what one `cat` of all the parts does."""

import numpy as np
import pytest
from support.reference import assert_same, floats

from tgd import Tensor
from tgd.compiler.ir.uop import toposort


@pytest.mark.parametrize(("dim", "reads", "kernels"), [(0, False, 2), (1, False, 3), (0, True, 2)])
def test_a_loop_builds_few_kernels(cluster, dim, reads, kernels):
    rows, before = floats(60, 1, 3) if dim == 0 else floats(60, 3, 1), cluster.stats()["compiles"]
    x = Tensor(rows[0])
    for row in rows[1:]:
        x = x.cat(Tensor(row), dim=dim)
        if reads:
            x.realize()
    assert_same(x, np.concatenate(rows, dim), 0, 0)
    assert cluster.stats()["compiles"] - before <= kernels


def test_a_loop_makes_nodes_in_proportion_to_its_parts(cluster):
    row, seen = Tensor([1]), set()
    x = row
    for turn in range(600):
        x = x.cat(row) if turn % 2 else row.cat(x)
        node = x._node
        while node.src and node not in seen:
            seen.add(node)
            node = node.src[0]
    assert len(seen) < 10 * 600 and len(toposort([x._node])) < 2 * 600


def test_earlier_results_keep_their_values_and_can_grow_apart(cluster):
    pick, made = np.random.default_rng(0), [(Tensor([0] * 2), [0] * 2)]
    for number in range(1, 150):
        (x, expected), new = made[-pick.integers(1, min(len(made), 3) + 1)], [number] * int(pick.integers(1, 3))
        made.append(
            (x.cat(Tensor(new)), expected + new) if pick.random() < 0.7 else (Tensor(new).cat(x), new + expected)
        )
        if number % 60 == 0:
            made[-3][0].realize()
    for x, expected in made[:20:-7]:
        assert x.tolist() == expected


def test_gradients_reach_each_part(cluster):
    rows, weights = [Tensor([1.0], requires_grad=True) for _ in range(20)], floats(20)
    x = rows[0]
    for row in rows[1:]:
        x = x.cat(row)
    assert_same(Tensor.cat((x * Tensor(weights)).sum().gradient(*rows)), weights)
