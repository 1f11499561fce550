"""How many kernels a graph takes, and how much memory. Nothing here is run."""

import pytest

from tgd import Tensor


@pytest.fixture
def new(cluster):
    return lambda *shape: Tensor.empty(*shape).realize()


@pytest.mark.parametrize(
    ("count", "build"),
    [
        (0, lambda new: (new(4, 6) * 1 + 0).reshape(24)),
        (0, lambda new: new(4, 6)[1:3]),
        (1, lambda new: (new(64, 64).T.exp() + new(64)).relu().pad((1, 1))),
        (1, lambda new: (new(64, 64) * 2).sum(1).sqrt()),
        (1, lambda new: (new(64, 32) @ new(32, 16) + new(16)).gelu()),
        (1, lambda new: new(64, 32) @ new(16, 32).bfloat16().realize().T),
        (1, lambda new: new(2, 3, 8, 8).conv2d(new(4, 3, 3, 3), new(4), padding=1).relu()),
        (1, lambda new: new(64, 100).softmax()),
        (1, lambda new: new(64, 100).layernorm() * new(100)),
        (1, lambda new: new(100, 8)[new(5).int()] + new(5, 8)),
        (1, lambda new: ((x := new(8, 32)) @ new(32, 64)).silu() * (x @ new(32, 64))),
        (2, lambda new: new(64, 32).exp() @ new(32, 16)),
        (2, lambda new: (new(64, 32) @ new(32, 16)).softmax()),
        (2, lambda new: new(64, 32) @ new(32, 16) @ new(16, 8)),
        (2, lambda new: new(1 << 20).sum()),
    ],
)
def test_kernel_counts(new, count, build):
    assert sum(item.kind == "kernel" for item in build(new).schedule()) == count


def test_a_matmul_is_estimated_and_vectorised(new):
    [item] = (new(64, 32) @ new(32, 128)).schedule()
    assert item.estimates.operations == 2 * 64 * 32 * 128
    assert item.estimates.bytes == 4 * (64 * 32 + 32 * 128 + 64 * 128)
    assert "vload" in item.program.source and item.program.source.count(" acc") > 8


def test_the_new_kernels_of_a_schedule_are_one_program(new):
    items = (new(13, 17).exp() @ new(17, 19)).softmax().schedule()
    assert len({item.name for item in items}) == 3
    assert len({item.program for item in items}) == 1


def test_layers_share_a_kernel_and_two_temporaries(new):
    x = new(16, 48)
    for _ in range(20):
        x = (x @ new(48, 48)).tanh()
    items = x.schedule()
    assert (len(items), len({item.name for item in items})) == (20, 1)
    assert len({buffer for item in items[:-1] for buffer in item.writes}) == 2


def test_a_value_that_is_still_held_is_not_computed_again(new):
    hidden = (new(16, 48) @ new(48, 48)).relu()
    (hidden @ new(48, 8)).realize()
    assert hidden.schedule() == []
