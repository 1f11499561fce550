"""Random programs with assignments give the same eagerly, jitted and in NumPy."""

import random

import numpy as np
import pytest
from support.reference import assert_same

import tgd
from tgd import Tensor

SIDE = 6
KEYS = [np.s_[1], np.s_[:, 2], np.s_[1:4], np.s_[::2, 1::3], np.s_[::-1], np.s_[[4, 1]], np.s_[...]]
# Whole numbers stay exact in floats, so every result has to match to the bit.
EXPRESSIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b * 2,
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a.reshape(4, 9).T.reshape(SIDE, SIDE),
    lambda a, b: (a % 3) @ (b % 3),
    lambda a, b: a - b.max(1).reshape(SIDE, 1),
    lambda a, b: a % 5 + (b % 2).sum(0),
    lambda a, b: (a > b) * a,
    lambda a, b: a[[5, 0, 0, 2, 3, 1]],
    lambda a, b: a[:],
]


def make_program(seed):
    pick = random.Random(seed)
    kinds = ["let", "let", "let", "assign", "set", "set", "realize", "hop"]
    return [
        (pick.choice(kinds), pick.choice(EXPRESSIONS), pick.choice(KEYS), pick.choices(range(99), k=3))
        for _ in range(9)
    ]


def run(program, state, other_device=None):
    """Changes the tensors or the arrays in `state`, and returns the last value that it made, and the first of those."""
    values = list(state)
    for kind, expression, key, numbers in program:
        target, a, b = (values[number % len(values)] for number in numbers)
        new = expression(a, b)
        is_array = isinstance(new, np.ndarray)
        new = new.copy() if is_array else new
        if kind == "assign":
            target[...] = new
        elif kind == "set":
            target[key] = new[key]
        elif is_array or kind == "let":
            values.append(new)
        else:
            values.append(new.realize() if kind == "realize" else new.to(other_device).to(new.device))
    return [value * 1 for value in (values[-1], state[0])]


def check(seed, hosts):
    program = make_program(seed)
    arrays = [np.random.default_rng([seed, n]).integers(-4, 5, (SIDE, SIDE)).astype(np.float32) for n in range(3)]
    eager, captured = ([Tensor(array) for array in arrays] for _ in range(2))
    jitted = tgd.jit(lambda first: run(program, [first, *captured[1:]], hosts[1]))
    got, expected = [], []
    for _ in range(3):
        expected += [array.copy() for array in arrays] + 2 * run(program, arrays)
        got += [tensor.clone() for tensor in captured]
        got += [*run(program, eager, hosts[1]), *jitted(captured[0])]
        Tensor.realize(*eager[seed % 3 :], got[-3])
    for ours, theirs in zip([*got, *eager, *captured], [*expected, *arrays, *arrays]):
        assert_same(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(hosts, seed):
    check(seed, hosts)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 200))
def test_many_random_programs(hosts, seed):
    check(seed, hosts)
