import math

import numpy as np
import pytest
import torch
from support.reference import Case, agrees_with_torch, assert_same, floats, integers

from tgd import Tensor, Variable

X = floats(3, 5, 19)
TIES = integers(6, 21, low=0, high=3).astype(np.float32)
ODD = np.float32([[1, math.nan, 3, math.nan], [-math.inf] * 4, [math.inf, 0, math.inf, -0.0], [2, -math.inf, 2, 1]])
EMPTY = floats(3, 0)


def values_only(inputs, ours, theirs=None, int32=()):
    return Case(inputs, ours, theirs, has_gradient=False, int32=int32)


pytestmark = pytest.mark.filterwarnings("ignore:var.*degrees of freedom")

test_reductions = agrees_with_torch(
    {
        "sum": Case([X], lambda x: (x.sum(), x.sum(0), x.sum((0, 2), keepdim=True), x.sum(-1))),
        "sum of integers is wide": Case([np.int32([2**31 - 1] * 3), X > 0], lambda a, b: (a.sum(), b.sum(1))),
        "prod": Case([TIES[:, :4].copy()], lambda x: x.prod(1)),
        "max shares ties": Case([TIES], lambda x: x.max(1), lambda x: x.amax(1)),
        "min": Case([X], lambda x: x.min((0, 1), keepdim=True), lambda x: x.amin((0, 1), keepdim=True)),
        "extremes": values_only(
            [ODD], lambda x: (x.max(1), x.min(0), x.sum(1)), lambda x: (x.amax(1), x.amin(0), x.sum(1))
        ),
        "integer extremes": Case([np.int64([-(2**63)] * 3), np.uint8([255] * 3)], lambda a, b: (a.max(), b.min())),
        "mean": Case([X], lambda x: x.mean(1)),
        "mean in another type": Case(
            [X], lambda x: x.mean(1, dtype="float64"), lambda x: x.mean(1, dtype=torch.float64)
        ),
        "var": Case([X + 100], lambda x: (x.var(-1), x.var(correction=0)), rtol=1e-4),
        "std": Case([np.stack([X[0, 0], np.ones(19, np.float32)])], lambda x: x.std(1)),
        "var of one": values_only([floats(3, 1)], lambda x: x.var(1)),
        "norm": Case([X], lambda x: (x.norm(2, 1), x.norm(1), x.norm(math.inf, 0))),
        "norms of zeros": Case(
            [TIES[:, :2].copy()], lambda x: (x.norm(3, 1), x.norm(0, 1), x.norm(-math.inf, 1), x.norm(-1, 1))
        ),
        "argmax takes the first": values_only(
            [TIES], lambda x: (x.argmax(1), x.argmin(0, keepdim=True), x.argmax()), int32=(0, 1, 2)
        ),
        "argmax finds nan": values_only([ODD], lambda x: (x.argmax(1), x.argmin(1)), int32=(0, 1)),
        "any and all": values_only([TIES], lambda x: (x.any(0), x.all(0), (x < 5).all())),
        "logsumexp": Case([X * 50], lambda x: x.logsumexp(1)),
        "logsumexp's edges": values_only([ODD], lambda x: x.logsumexp(1)),
        "softmax": Case([X * 30], lambda x: (x.softmax(-1), x.softmax(0))),
        "softmin": Case([X * 30], lambda x: x.softmin(1), lambda x: torch.nn.functional.softmin(x, 1)),
        "log_softmax": Case([X], lambda x: x.log_softmax(1)),
        "softmax's edges": values_only([ODD], lambda x: x.softmax(1)),
        "empty axes": values_only([EMPTY], lambda x: (x.sum(1), x.prod(1), x.mean(1), x.any(1), x.all(1), x.sum(0))),
        "empty gradient": Case([EMPTY], lambda x: x.logsumexp(1)),
        "no axes": Case([floats()], lambda x: (x.sum(), x.sum(0), x.softmax(0), x.cumsum(0), x.argmax()), int32=(4,)),
        "halves add up wide": values_only([np.ones(5000, np.float16)], lambda x: (x.sum(), x.mean())),
    }
)

test_scans_and_sorts = agrees_with_torch(
    {
        "cumsum": Case([floats(3, 37)], lambda x: (x.cumsum(1), x.cumsum(0))),
        "cumsum of integers": Case([integers(300, dtype=np.int8)], lambda x: x.cumsum(0)),
        "cumprod with zeros": Case([TIES[:, :5].copy()], lambda x: x.cumprod(1)),
        "cummax": Case([TIES], lambda x: tuple(x.cummax(1)), int32=(1,)),
        "cummin's edges": values_only([ODD], lambda x: (*x.cummin(1), x.cumsum(1)), int32=(1,)),
        "logcumsumexp": Case([floats(2, 4) * 100], lambda x: x.logcumsumexp(1)),
        "sort is stable": Case([TIES], lambda x: x.sort(1), lambda x: tuple(x.sort(dim=1, stable=True)), int32=(1,)),
        "sort descending": values_only(
            [ODD],
            lambda x: x.sort(1, descending=True),
            lambda x: tuple(x.sort(dim=1, descending=True, stable=True)),
            int32=(1,),
        ),
        "sort 64 bits": Case([np.int64([2**40, -(2**63), 5, 2**63 - 1, -5])], lambda x: tuple(x.sort(0)), int32=(1,)),
        "topk": Case([floats(21, 6)], lambda x: (*x.topk(3, 0), *x.topk(2, 0, largest=False)), int32=(1, 3)),
        "empty": values_only([EMPTY], lambda x: (x.cumsum(1), *x.sort(1)), int32=(2,)),
    }
)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "logcumsumexp", "argmax", "argsort", "sort", "sum"])
def test_a_scalar_has_only_one_axis_to_name(cluster, name):
    for axis in (1, -2):
        with pytest.raises(IndexError, match="out of range"):
            getattr(Tensor(1.0), name)(axis)


def test_long_sums_stay_accurate(cluster):
    array = np.full((3_000_001, 2), 0.1, np.float32)
    exact = array.sum(0, dtype=np.float64)
    np.testing.assert_allclose(Tensor(array).sum(0).numpy(), exact, rtol=1e-5)
    np.testing.assert_allclose(Tensor(array).sum().numpy(), exact.sum(), rtol=1e-5)
    np.testing.assert_allclose(Tensor(array[:, 0]).cumsum().numpy(), array[:, 0].cumsum(dtype=np.float64), rtol=1e-5)


def test_a_long_sum_of_a_size_that_varies_stays_accurate(cluster):
    x, n = Tensor(np.full(1 << 22, 0.1, np.float32)), Variable("n", 1, 1 << 22)
    for count in (1 << 22, 1001):
        assert x[: n.bind(count)].mean().item() == pytest.approx(0.1, rel=2e-5)


def test_a_long_sort(cluster):
    array = floats(50_000)
    assert_same(Tensor(array).argsort(), torch.tensor(array).argsort(stable=True).int())  # positions are int32


@pytest.mark.parametrize("operation", [Tensor.cumsum, Tensor.argsort])
def test_scans_and_sorts_are_not_quadratic(cluster, operation):
    def work(size):
        return sum(item.estimates.operations for item in operation(Tensor.empty(size).realize()).schedule())

    assert work(1 << 16) < 40 * work(1 << 12)


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (IndexError, lambda x: x.sum(2)),
        (ValueError, lambda x: x.sum((0, -2))),
        (ValueError, lambda x: x[:0].max(0)),
        (ValueError, lambda x: x[:0].argmax()),
        (ValueError, lambda x: x.topk(4)),
    ],
)
def test_a_mistake_raises_at_its_line(cluster, error, mistake):
    with pytest.raises(error):
        mistake(Tensor.ones(2, 3))
