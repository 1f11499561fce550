"""Shifts and windows along a split axis: PyTorch's values and gradients, for the price of the edges."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.reference import floats

import tgd
from tgd import Tensor
from tgd.client.lazy.values import split_of

ROWS, COLUMNS = 60, 16
SHAPE = (1, 2, ROWS, COLUMNS)
ROW = 2 * COLUMNS * 4  # bytes
KERNEL = np.random.default_rng(0).uniform(-1, 1, (2, 2, 3, 3)).astype(np.float32)


def pad(x, *args, **options):
    return x.pad(*args, **options) if isinstance(x, Tensor) else F.pad(x, *args, **options)


def call(name, x, *args, **options):
    if isinstance(x, Tensor):
        args = [Tensor(arg).shard(x.device).realize() if isinstance(arg, np.ndarray) else arg for arg in args]
        return getattr(x, name)(*args, **options)
    return getattr(F, name)(x, *(torch.tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args), **options)


def three_points(x):
    return x[:, :, 2:] + x[:, :, :-2] - 2 * x[:, :, 1:-1]


def box(x, width):
    shifts = [(i, j) for i in range(width) for j in range(width)]
    rows, columns = x.shape[2] - width + 1, x.shape[3] - width + 1
    return sum((i - j + 0.5) * x[:, :, i : i + rows, j : j + columns] for i, j in shifts)


def ghost_cells(x):
    return three_points((Tensor if isinstance(x, Tensor) else torch).cat([x[:, :, -1:], x, x[:, :, :1]], dim=2))


# Each with the rows that have to cross between three hosts: so many at each of two borders, and around the ends.
STENCILS = {
    "roll": (lambda x: x.roll(1, 2) + x.roll(-1, 2) - 2 * x, 6),
    "roll far": (lambda x: x.roll((-3, 2), (2, 3)), 9),
    "three points": (three_points, 4),
    "padded three points": (lambda x: x + 0.1 * three_points(pad(x, (0, 0, 1, 1))), 4),
    "three points, padded": (lambda x: pad(three_points(x), (0, 0, 1, 1), value=2.0), 4),
    "upwind": (lambda x: pad(x[:, :, 1:] - x[:, :, :-1], (0, 0, 1, 0)), 2),
    "shift": (lambda x: pad(x, (0, 0, 2, -2)), 4),
    "nine points": (lambda x: box(pad(x, (1, 1, 1, 1)), 3), 4),
    "25 points": (lambda x: box(x, 5), 8),
    "ghost cells": (ghost_cells, 6),
    "circular": (lambda x: three_points(pad(x, (1, 1, 1, 1), "circular")), 6),
    "reflect": (lambda x: pad(x, (1, 0, 2, 2), "reflect"), 0),
    "replicate": (lambda x: pad(x, (0, 1, 3, 3), "replicate"), 0),
    "reflect and crop": (lambda x: pad(x, (0, 0, -1, 2), "reflect"), 2),
    "convolution": (lambda x: call("conv2d", x, KERNEL, padding=1), 4),
    "dilated convolution": (lambda x: call("conv2d", x, KERNEL, dilation=2), 8),
    "strided convolution": (lambda x: call("conv2d", x, KERNEL, stride=2, padding=1), 2),
    "pointwise convolution": (lambda x: call("conv2d", x, KERNEL[:, :, :1, :1]), 0),
    "transposed convolution": (lambda x: call("conv_transpose2d", x, KERNEL, stride=2, padding=1), 8),  # twice as wide
    "max pool": (lambda x: call("max_pool2d", x, 3, 1, padding=1), 4),
    "max pool of two": (lambda x: call("max_pool2d", x, 2), 0),
    "average pool": (lambda x: call("avg_pool2d", x, 3, 2, padding=1, ceil_mode=True), 2),
}
QUICK = {"roll", "nine points", "reflect", "convolution"}
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in STENCILS]


def sent_for(cluster, *tensors):
    before = cluster.stats()["peer_bytes"]
    Tensor.realize(*tensors)
    return cluster.stats()["peer_bytes"] - before


def sizes_of(tensor):
    return split_of(tensor._node)[0].sizes


def compare(cluster, function, x, array):
    """Checks the value and the gradient, and gives the bytes that the two take together."""
    reference = torch.tensor(array, requires_grad=True)
    (expected := function(reference)).sin().sum().backward()
    result = function(x.realize().requires_grad_())
    [gradient] = result.sin().sum().gradient(x)
    sent = sent_for(cluster, result := result.detach(), gradient := gradient.detach())
    np.testing.assert_allclose(result.numpy(), expected.detach(), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(gradient.numpy(), reference.grad, rtol=1e-3, atol=1e-3)
    return sent


@pytest.mark.parametrize("name", NAMES)
def test_only_edges_move(cluster, hosts, name):
    (function, rows), array = STENCILS[name], floats(*SHAPE)
    x = Tensor(array).shard(hosts, 2, [24, 16, 20]).realize()
    forward = sent_for(cluster, result := function(x))
    assert forward <= 2 * rows * ROW
    assert "split along axis 2" in repr(result)
    assert compare(cluster, function, x, array) - forward <= 2 * rows * ROW


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        pytest.param(
            name, sizes, marks=[] if (name, sizes[0]) in [("convolution", 0), ("roll", 1)] else pytest.mark.slow
        )
        for name in STENCILS
        for sizes in ([0, 1, 0, 58, 1], [1, 1, 29, 29, 0])
    ],
)
def test_parts_may_be_empty_or_thinner_than_an_edge(cluster, name, sizes):
    array = floats(*SHAPE)
    compare(cluster, STENCILS[name][0], Tensor(array).shard(cluster.devices[:5], 2, sizes), array)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_chains_of_stencils_on_random_splits(cluster, seed):
    pick, array = random.Random(seed), floats(*SHAPE)
    first, second = (STENCILS[name][0] for name in pick.sample(sorted(STENCILS), 2))
    devices, axis = pick.sample(cluster.devices, pick.randint(1, 4)), pick.choice([2, 2, 3])
    sizes = np.diff([0, *sorted(pick.choices(range(SHAPE[axis] + 1), k=len(devices) - 1)), SHAPE[axis]]).tolist()
    compare(cluster, lambda x: second(first(x) / 8), Tensor(array).shard(devices, axis, sizes), array)


@pytest.mark.parametrize("name", ["three points, padded", "upwind", "shift", "convolution"])
def test_a_loop_keeps_its_layout_and_is_captured_once(hosts, name):
    function, array, captures = STENCILS[name][0], floats(*SHAPE), []
    kernel = Tensor(KERNEL).shard(hosts).realize()

    @tgd.jit
    def step(x):
        captures.append(x.shape)
        return (x.conv2d(kernel, padding=1) if name == "convolution" else function(x)) / 2

    x, expected = Tensor(array).shard(hosts, 2, [24, 16, 20]), torch.tensor(array)
    for _ in range(4):
        x, expected = step(x), function(expected) / 2
    assert (sizes_of(x), len(captures)) == ((24, 16, 20), 1)
    np.testing.assert_allclose(x.numpy(), expected, rtol=1e-4, atol=1e-4)


def test_an_update_of_the_interior_sends_its_edges_once(cluster, hosts):
    array = floats(*SHAPE)
    x = Tensor(array).shard(hosts, 2).realize()
    x[:, :, 1:-1] += 0.25 * three_points(x)
    array[:, :, 1:-1] += 0.25 * three_points(array)
    assert (sent_for(cluster, x), sizes_of(x)) == (4 * ROW, (20, 20, 20))
    np.testing.assert_allclose(x.numpy(), array, atol=1e-5)


def test_a_shift_keeps_every_bit(hosts):
    for array in (np.float32([-0.0, np.inf, 0.0, np.nan, -0.0, -0.0]), np.arange(6) % 3 == 0):
        x = Tensor(array).shard(hosts, 0)
        assert x.roll(1, 0).numpy().tobytes() == np.roll(array, 1).tobytes()
        assert x.flip(0).numpy().tobytes() == array[::-1].tobytes()


def test_the_gradient_of_a_convolutions_weights_spans_the_parts(hosts):
    array = floats(*SHAPE)
    weight, reference = Tensor(KERNEL).shard(hosts).requires_grad_(), torch.tensor(KERNEL, requires_grad=True)
    Tensor(array).shard(hosts, 3, [9, 0, 7]).conv2d(weight, padding=1).square().mean().backward()
    F.conv2d(torch.tensor(array), reference, padding=1).square().mean().backward()
    np.testing.assert_allclose(weight.grad.numpy(), reference.grad, rtol=1e-4, atol=1e-4)
