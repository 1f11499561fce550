"""How many kernels a graph takes, what is in them, and how much memory they need."""

import re

import numpy as np
import pytest
import torch
from support.devices import compiling_with, gpu_shaped, source_of
from support.reference import assert_same, floats

import tgd
from tgd import Tensor
from tgd.compiler.schedule.rewrites import blockwise


def kernels(tensor):
    return [item for item in tensor.schedule() if item.program]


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
        (1, lambda new: ((new(64, 64).exp() * new(64)).relu().max(0) * 2 + new(64)).tanh()),
        (1, lambda new: new(1, 64, 28, 28).conv2d(new(64, 64, 3, 3), new(64), padding=1, stride=2).relu()),
        (1, lambda new: new(50_000, 64)[new(4, 128).int()]),
        (1, lambda new: new(512, 4096).log_softmax()),
        (1, lambda new: new(512, 4096).rmsnorm() * new(4096)),
        (1, lambda new: new(8, 4, 16, 16).layernorm((1, 2, 3))),
        (1, lambda new: (new(64, 100) + new(100)).softmax().sqrt()),
        (2, lambda new: new(1 << 20).sum()),
        (2, lambda new: new(4, 1 << 18).max(1)),
        (2, lambda new: (a := new(64, 32)) @ (b := new(32, 64)) + (a @ b).T),
        (3, lambda new: new(2, 4, 64, 16).scaled_dot_product_attention(new(2, 4, 64, 16), new(2, 4, 64, 16))),
    ],
)
def test_kernel_counts(new, count, build):
    assert len(kernels(build(new))) == count


@pytest.mark.cpu
def test_a_matmul_is_estimated_and_vectorised(new):
    [item] = (new(64, 32) @ new(32, 128)).schedule()
    assert item.estimates.operations == 2 * 64 * 32 * 128
    assert item.estimates.bytes == 4 * (64 * 32 + 32 * 128 + 64 * 128)
    assert len(re.findall(r"float\d+ acc", source_of(item))) > 4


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


def test_a_common_subexpression_is_computed_once(new):
    x, w = new(64, 64), new(64, 64)
    [item] = kernels((x * 3).exp() + (x * 3).exp().sqrt())
    assert len(re.findall(r"exp\d*\(", source_of(item))) == len(re.findall(r"sqrt\d*\(", source_of(item))) > 0
    [item] = kernels((x @ w).relu() - (x @ w).tanh())
    assert item.estimates.operations < 2.1 * 64**3


SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, 2.5, -1])
FOLDED = {
    "ones and zeros": lambda m, x: (x * m.ones(6) + m.zeros(6) - m.zeros(1)) / m.ones(6),
    "worked out": lambda m, x: x * (m.ones(6) + m.ones(6) - m.ones(6).sqrt()),
    "negated twice": lambda m, x: -(-x),  # noqa: B002
    "there and back": lambda m, x: x.reshape(2, 3).T.T.flip(0).flip(0),
    "chosen": lambda m, x: (m.ones(6) > 0).where(x, x * 2) if m is Tensor else x,
    "power": lambda m, x: x**1,
    "with itself": lambda m, x: x.maximum(x),
    "constant": lambda m, x: (m.full((4, 6), 2.5) * 3 + 1).T[1:].sum(0).sqrt(),
    "constant NaN": lambda m, x: m.full((6,), np.inf) * 0,
    "sum of a constant": lambda m, x: m.full((3,), 0.5).expand(1 << 22, 3).sum(),
}


@pytest.mark.parametrize("name", FOLDED)
def test_constants_and_identities_take_no_kernel(cluster, name):
    result = FOLDED[name](Tensor, Tensor(SPECIAL))
    assert not kernels(result)
    assert_same(result, FOLDED[name](torch, torch.tensor(SPECIAL)))


def test_folding_keeps_what_nan_and_infinity_give(cluster):
    x, zeros, whole = Tensor(SPECIAL), Tensor.zeros(6), Tensor([1, -2, 3])
    results = [
        x * zeros,
        x - x,
        x / x,
        x.eq(x),
        x <= x,
        zeros / x,
        x.maximum(zeros - np.inf),
        whole * 0 + (whole ^ whole),
    ]
    assert "data1" not in source_of(kernels(results[-1])[0])
    Tensor.realize(*results)
    with np.errstate(all="ignore"):
        a = SPECIAL
        for result, expected in zip(results, [a * 0, a - a, a / a, a == a, a <= a, 0 / a, a, np.zeros(3, np.int32)]):
            assert_same(result, expected)


def test_arange_and_sums_along_an_expanded_axis_have_no_loop(cluster):
    x, n = Tensor(np.float32([1, np.nan, -2])), tgd.Variable("n", 1, 1 << 20).bind(10)
    wide = x.expand(1 << 20, 3)
    cases = [
        (Tensor.arange(3, 4000, 7), np.arange(3, 4000, 7, np.int32)),
        (wide.sum(0), x.numpy() * (1 << 20)),
        (wide[:n].T.mean(1) + wide.max(0), x.numpy() * 2),
        (x + Tensor.full((1 << 20,), 0.5).sum(), x.numpy() + (1 << 19)),
    ]
    with compiling_with(cluster.devices[0], gpu_shaped):  # on a CPU, a work-item loops over its share of any kernel
        for result, _ in cases:
            [item] = kernels(result)
            assert "for (" not in source_of(item)
        Tensor.realize(*(result for result, _ in cases))
    for result, expected in cases:
        assert_same(result, expected)


@pytest.mark.parametrize(
    "options", [{}, {"padding": 1}, {"padding": 1, "stride": 2}, {"dilation": 2, "groups": 2}], ids=str
)
@pytest.mark.cpu
def test_the_indices_of_a_convolution_do_not_divide(new, options):
    [item] = kernels(new(1, 8, 18, 18).conv2d(new(16, 8 // options.get("groups", 1), 3, 3), **options).relu())
    assert not re.search("[/%]", source_of(item))


def test_indices_widen_where_a_tensor_is_large(new):
    wide, narrow = (
        source_of(kernels((new(size, 1) * new(size)).flatten()[::3].sum())[0]) for size in (1 << 17, 1 << 10)
    )
    assert "long r" in wide and "long" not in narrow.partition("\n")[2]


def test_kernels_split_before_they_pass_the_limit_on_arguments(cluster):
    limit, values = cluster.devices[0].info.max_argument_bytes, floats(300, 4)
    total = sum(Tensor(row) for row in values)
    items = kernels(total)
    assert 1 < len(items) < 10 and max(len(item.args) for item in items) * 8 <= limit
    assert_same(total, values.sum(0), atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1, 16384, 64), (2, 16, 2048, 64)], ids=str)
@pytest.mark.cpu
def test_attention_on_a_long_sequence_stores_few_of_its_scores(new, shape):
    q, k, v = (new(*shape) for _ in "qkv")
    scores = 4 * np.prod(shape[:3]) * shape[2]
    for result in (q.scaled_dot_product_attention(k, v, is_causal=True), (q @ k.transpose(-1, -2) / 8).softmax() @ v):
        items = result.schedule()
        assert sum(buffer.size for buffer in {buffer for item in items for buffer in item.writes}) < scores / 8
        assert len({item.name for item in items}) <= 6


def test_attention_in_blocks_gives_the_same(cluster, monkeypatch):
    monkeypatch.setattr(blockwise, "_HUGE", 1 << 14)
    monkeypatch.setattr(blockwise, "_BLOCK", 1 << 14)
    monkeypatch.setattr(blockwise, "_scale", lambda _: 1)
    arrays = [floats(1, 2, 150, 16), floats(1, 1, 170, 16), floats(1, 1, 170, 8)]
    ours, theirs = ([make(array, requires_grad=True) for array in arrays] for make in (Tensor, torch.tensor))
    result = Tensor.scaled_dot_product_attention(*ours, is_causal=True, enable_gqa=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=True, enable_gqa=True)
    assert len(kernels(result)) == 3 * 4
    assert_same(result, expected)
    assert_same(result.sum().gradient(ours[0])[0], torch.autograd.grad(expected.sum(), theirs[0])[0], atol=1e-4)
