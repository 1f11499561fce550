import numpy as np
import pytest
from scipy import stats

from tgd import Tensor, UOp
from tgd.compiler import Op

COUNT = 1 << 16


@pytest.fixture(autouse=True)
def seeded(cluster):
    Tensor.manual_seed(1)


def test_the_generator_gives_the_published_values():
    """The known answers of Random123's Threefry-2x32 with 20 rounds, as (low word, high word)."""
    keys = Tensor(np.uint32([[0, 0], [2**32 - 1] * 2, [0x13198A2E, 0x03707344]]).view(np.uint64))
    counters = Tensor(np.uint32([[0, 0], [2**32 - 1] * 2, [0x243F6A88, 0x85A308D3]]).view(np.uint64))
    bits = Tensor(UOp(Op.THREEFRY, keys.dtype, (keys.uop, counters.uop))).numpy().view(np.uint32)
    assert bits.tolist() == [[0x6B200159, 0x99BA4EFE], [0x1CB996FC, 0xBB002BE7], [0xC4923A9C, 0x483DF7A0]]


def test_a_seed_fixes_the_numbers_on_any_device_and_in_any_pieces(hosts):
    first, second = Tensor.rand(6, 8).numpy(), Tensor.rand(6, 8).numpy()
    assert not np.intersect1d(first, second).size
    Tensor.manual_seed(1)
    again = Tensor.rand(6, 8, device=hosts[1])
    assert np.array_equal(again[3:].to(hosts[2]).numpy(), first[3:])
    assert np.array_equal(again.numpy(), first)


def test_the_distributions():
    uniform, normal = Tensor.uniform(COUNT, low=2, high=5), Tensor.normal(COUNT, mean=1, std=3)
    dice, halves = Tensor.randint(COUNT, low=-2, high=4), Tensor.rand(COUNT, dtype="bfloat16")
    picks = Tensor([1.0, 0.0, 3.0]).multinomial(COUNT, replacement=True)
    uniform.realize(normal, dice, halves, picks)
    assert stats.kstest(uniform.numpy(), stats.uniform(2, 3).cdf).pvalue > 0.01
    assert stats.kstest(normal.numpy(), stats.norm(1, 3).cdf).pvalue > 0.01
    assert stats.chisquare(np.bincount(dice.numpy() + 2, minlength=6)).pvalue > 0.01
    assert 0.99 < halves.numpy().max() < 1
    assert np.bincount(picks.numpy()) / COUNT == pytest.approx([0.25, 0, 0.75], abs=0.01)


def test_drawing_without_replacement():
    order = Tensor.randperm(20).tolist()
    assert sorted(order) == list(range(20)) != order
    assert sorted(Tensor([1.0, 0.0, 3.0, 2.0]).multinomial(3).tolist()) == [0, 2, 3]


def test_dropout_acts_only_in_training_and_its_gradient_has_the_same_mask():
    x = Tensor.ones(COUNT, requires_grad=True)
    assert x.dropout(0.25).min().item() == 1
    with Tensor.train():
        y = x.dropout(0.25)
    values = y.numpy()
    assert np.unique(values) == pytest.approx([0, 4 / 3])
    assert values.mean() == pytest.approx(1, abs=0.01)
    assert np.array_equal(y.sum().gradient(x)[0].numpy(), values)
