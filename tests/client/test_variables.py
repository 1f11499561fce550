import numpy as np
import pytest
import torch
from support.reference import assert_same, floats

import tgd
from tgd import Tensor, Variable
from tgd.runtime.expr import Var
from tgd.runtime.items import Symbol

X, W = floats(40, 24), floats(24, 20)
N, START = Variable("n", 0, 40), Variable("start", 0, 39)


def pipeline(x, w, start, n, library):
    part = x[start : start + n]
    scores = (part @ part.T).softmax(-1)
    ramp = library.arange(start, start + n).reshape(-1, 1)
    return scores @ part @ w, (part * ramp).flatten().sum(), part.T.reshape(2, 12, n).sum(1), x[start].flip(0)


def test_one_set_of_kernels_serves_every_value(cluster):
    x, w = Tensor(X), Tensor(W)
    compiles = []
    for start, n in [(3, 1), (0, 40), (5, 17), (39, 0), (8, 32), (1, 3)]:
        got = pipeline(x, w, START.bind(start), N.bind(n), Tensor)
        Tensor.realize(*got)
        for ours, theirs in zip(got, pipeline(torch.tensor(X), torch.tensor(W), start, n, torch)):
            assert_same(ours, theirs, rtol=1e-4, atol=1e-3)
        compiles.append(cluster.stats()["compiles"])
    assert len(set(compiles)) == 1


def test_one_variable_can_have_two_values_in_a_graph(cluster):
    x = Tensor(X)
    assert_same(x[: N.bind(3)].sum(0) + x[: N.bind(9)].sum(0) * N.bind(2), X[:3].sum(0) + X[:9].sum(0) * 2)


def test_sizes_that_vary_join_pad_and_differentiate(cluster):
    x = Tensor(X, requires_grad=True)
    joined = x[: N.bind(5)].cat(x[:2]).pad((1, 0, 0, 1))
    assert_same(joined, np.pad(np.concatenate([X[:5], X[:2]]), ((0, 1), (1, 0))))
    expected = np.zeros_like(X)
    expected[:5] += 1
    expected[:2] += 1
    assert_same(joined.sum().gradient(x)[0], expected)


def test_a_transfer_carries_only_the_rows_in_use(cluster, hosts):
    before = cluster.stats()["peer_bytes"]
    assert_same((Tensor(X)[: N.bind(3)] * 2).to(hosts[1]), X[:3] * 2)
    assert cluster.stats()["peer_bytes"] - before == X[:3].nbytes


def test_a_write_touches_only_its_rows(cluster):
    x, expected = Tensor(X), X.copy()
    for start, n in [(2, 3), (20, 17), (0, 0)]:
        at, count = START.bind(start), N.bind(n)
        x[at : at + count] = x[:count] @ Tensor.eye(24) + 1
        expected[start : start + n] = expected[:n] + 1
        assert_same(x, expected)


def test_a_slice_out_of_range_raises_eagerly_and_in_a_replay(cluster):
    x = Tensor(X)

    def window(start):
        return x[start : start + 10].sum()

    jitted = tgd.jit(window)
    assert_same(jitted(START.bind(30)), X[30:].sum(), atol=1e-4)
    for function in (window, jitted):
        with pytest.raises(IndexError, match="out of range"):
            function(START.bind(31))


def test_mistakes_with_variables(cluster):
    for mistake in (lambda: N.bind(41), lambda: Variable("v", 2, 1), lambda: Tensor(X)[:N].numpy()):
        with pytest.raises(ValueError, match="variable"):
            mistake()
    with pytest.raises(TypeError, match="truth value"):
        bool(N.bind(1) > 0)


def test_a_variable_that_does_not_fit_the_type_is_an_error(cluster):
    wide, x = Variable("wide", -(1 << 40), 1 << 40), Tensor([1])
    for use in (Tensor, x.add, x.__lt__, tgd.jit(lambda n: x + n)):
        assert use(wide.bind(0)).numpy().max() <= 1
        for value in (1 << 31, -(1 << 31) - 1):
            with pytest.raises(ValueError, match="for int32"):
                use(wide.bind(value))
    assert (x.long() + wide.bind(1 << 35)).item() == (1 << 35) + 1


@pytest.mark.parametrize(("value", "dtype"), [(2.5, "int32"), (-1, "uint8"), (1e39, "float32"), (np.nan, "int64")])
def test_a_kernel_is_given_no_argument_that_does_not_fit(value, dtype):
    with pytest.raises(ValueError, match="does not fit"):
        Symbol(Var("a"), dtype).resolve({"a": value})
