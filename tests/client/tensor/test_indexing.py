import numpy as np
import pytest
import torch
from numpy import s_
from support.reference import Case, agrees_with_torch, assert_same, floats, integers

import tgd
from tgd import Tensor

X = floats(4, 5, 6)
KEYS = [
    s_[1],
    s_[-1, 2, -3],
    s_[()],
    s_[..., 1],
    s_[None, 1:3, None, ::2],
    s_[::-1, 4:0:-3, -100:100],
    s_[2:1],
    s_[[3, 0, -1]],
    s_[:, np.array([[0, 1], [4, 2]])],
    s_[[0, 2], :, [1, -1]],
    s_[:, [[0], [3]], [1, 5]],
    s_[0, :, [1, 2]],
    s_[[1, 2], ..., None, 3],
    s_[1:, [4, 0], ::-2],
    s_[X[:, 0, 0] > 0],
    s_[:, X[0] > 0],
    s_[X > 0],
    s_[[]],
]


def on_device(key):
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(Tensor(part) if isinstance(part, list | np.ndarray) and len(part) else part for part in parts)


def test_reading_is_numpys(cluster):
    x = Tensor(X)
    got = [(x[key], x[on_device(key)]) for key in KEYS]
    Tensor.realize(*(tensor for pair in got for tensor in pair))
    for key, pair in zip(KEYS, got):
        for tensor in pair:
            assert_same(tensor, X[key], label=repr(key))


def test_assignment_is_numpys(cluster):
    got, expected = [], []
    for key in KEYS:
        got.append(Tensor(X))
        expected.append(X.copy())
        expected[-1][key] = value = floats(*X[key].shape[-1:])
        got[-1][on_device(key)] = Tensor(value)
    Tensor.realize(*got)
    for key, ours, theirs in zip(KEYS, got, expected):
        assert_same(ours, theirs, label=repr(key))


def test_the_last_of_repeated_indices_wins(cluster):
    x = Tensor.zeros(3)
    x[[1, 1, 1]] = Tensor([1.0, 2.0, 3.0])
    x[x == 0] = 7
    assert x.tolist() == [7, 3, 7]


def test_an_index_out_of_range_in_a_tensor_reads_zero_and_writes_nothing(cluster):
    x, far = Tensor([1.0, 2.0, 3.0]), Tensor(np.int64([3, -4, 2**40, -1]))
    assert x[far].tolist() == [0, 0, 0, 3]
    assert Tensor(X)[Tensor([0, 0]), Tensor([5, 1]), 0].tolist() == [0, X[0, 1, 0]]
    x[far] = 9
    assert x.tolist() == [1, 2, 9]


def assigned(x, key, value):
    x = x * 2
    x[key] = value
    return x


INDEX = integers(3, 4, 6, low=0, high=4, dtype=np.int64)
SOURCE = floats(3, 5, 6)

test_gradients = agrees_with_torch(
    {
        "slices": Case([X], lambda x: x[1:, None, ::2, -1]),
        "repeated rows": Case([X], lambda x: x[[1, 1, 3]]),
        "two arrays": Case([X], lambda x: x[[0, 0], :, [1, 1]]),
        "slice assignment": Case([X, floats(6)], lambda x, v: assigned(x, s_[1:3, ::2], v)),
        "array assignment": Case([X, floats(2, 5)], lambda x, v: assigned(x, s_[[0, 2], :, [1, 3]], v)),
        "gather": Case([X, INDEX], lambda x, i: x.gather(1, i)),
        "scatter": Case([X, np.argsort(X, 1)[:3, :2], SOURCE[:, :2]], lambda x, i, s: x.scatter(1, i, s)),
        "scatter a number": Case([X, INDEX], lambda x, i: x.scatter(0, i, 5.0)),
        **{
            f"scatter {how}": Case(
                [X, INDEX, SOURCE[:, :4].copy()], lambda x, i, s, how=how: x.scatter_reduce(2, i, s, how)
            )
            for how in ("sum", "prod", "amax")
        },
        "scatter mean": Case(
            [X, INDEX, SOURCE[:, :4].copy()], lambda x, i, s: x.scatter_reduce(2, i, s, "mean", include_self=False)
        ),
        "masked_select": Case([X], lambda x: x.masked_select(x[0] > 0)),
        "masked_select broadcasts both": Case([X[0, :, :1], X[0, 0] > 0], lambda x, mask: x.masked_select(mask)),
        "masked_select of a size": Case(
            [X[0]],
            lambda x: (x.masked_select(x > 0, size=30, fill_value=-1), x.masked_select(x > 0, size=3)),
            lambda x: (torch.cat([x[x > 0], -torch.ones(30)])[:30], x[x > 0][:3]),
        ),
    }
)


@pytest.mark.parametrize("array", [np.float32([[[0, np.nan, 2]], [[-0.0, 0, 1]]]), X[:0], np.int32(3), np.False_])
def test_nonzero_is_pytorchs_in_int32(cluster, array):
    ours, theirs = Tensor(array), torch.tensor(array)
    assert_same(ours.nonzero(), theirs.nonzero().int())
    for axis, reference in zip(ours.nonzero(as_tuple=True), theirs.nonzero(as_tuple=True), strict=True):
        assert_same(axis, reference.int())
    assert_same(ours.nonzero(size=4, fill_value=-1), theirs.nonzero_static(size=4, fill_value=-1).int())


def test_a_selection_of_a_given_size_can_be_jitted(cluster):
    select = tgd.jit(lambda x: (x.masked_select(x > 1, size=2), x.nonzero(size=2)))
    assert [part.tolist() for part in select(Tensor([0, 5, 0]))] == [[5, 0], [[1], [0]]]
    assert [part.tolist() for part in select(Tensor([2, 3, 4]))] == [[2, 3], [[0], [1]]]


def test_a_mask_fits_a_size_that_varies(cluster):
    x = Tensor([1, 0, 2, 3])[: tgd.Variable("n", 1, 4).bind(3)]
    assert x[x > 0].tolist() == x.masked_select(x > 0).tolist() == [1, 2]


def test_a_mask_may_be_an_array_and_a_scattered_sum_wraps(cluster):
    x = Tensor(np.uint8([1, 2]))
    assert x.masked_select(np.array([False, True])).tolist() == [2]
    assert x.scatter(0, x - 1, 300, "add").tolist() == (x + 300).tolist() == [45, 46]


def test_a_source_or_a_mask_of_another_type_is_refused(cluster):
    x, index = Tensor([1, 2]), Tensor([0, 1])
    for mistake in (
        lambda: x.scatter(0, index, x / 2),
        lambda: x.scatter_reduce(0, index, x.long(), "sum"),
        lambda: x.masked_select(index),
    ):
        with pytest.raises(TypeError, match="int32"):
            mistake()


def test_an_embedding_costs_the_rows_that_it_reads(cluster):
    [item] = Tensor.empty(100_000, 64).realize()[Tensor([5, 7])].schedule()
    assert item.estimates.bytes < 2000


def test_slices_in_a_loop_share_a_kernel(cluster):
    x = Tensor(X)
    (x[1, 1] * 3).realize()
    before = cluster.stats()["compiles"]
    for row in range(2, 4):
        assert_same(x[row, 1] * 3, X[row, 1] * 3)
    # CUDA has a kernel for each of three alignments.
    assert cluster.stats()["compiles"] - before == 2 * (cluster.devices[0].backend == "cuda")


@pytest.mark.parametrize(
    "key",
    [s_[4], s_[0, -6], s_[0, 0, 0, 0], s_[..., ...], s_[1.5], s_[[4]], s_[[0, 1], [0, 1, 2]], s_[[True, False]], "a"],
)
def test_a_wrong_index_raises(cluster, key):
    with pytest.raises(IndexError):
        Tensor(X)[key]
