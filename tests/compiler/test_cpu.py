"""Kernels that are large enough for a CPU's heuristics to pack or to block them."""

import re

import numpy as np
import pytest
import scipy.special
import torch
from support.devices import compiling_with, source_of, with_lanes
from support.reference import assert_same, floats

import tgd
from tgd import Tensor
from tgd.compiler.kernel.pipeline import compile_kernel

pytestmark = pytest.mark.cpu


def has_panel(item):
    return bool(re.search(r" local\d+\[", source_of(item)))


def conv(x, w, **options):
    return x.conv2d(w, **options) if isinstance(x, Tensor) else torch.conv2d(x, w, **options)


CASES = {  # the function, its inputs, and whether it packs a panel
    "odd sizes": (lambda a, b: a @ b, [(259, 101), (101, 187)], True),
    "transposed": (lambda a, b: (a.T @ b.T).relu(), [(70, 1024), (250, 70)], True),
    "few rows": (lambda a, b: a @ b, [(60, 200), (200, 192)], False),
    "short rows": (lambda v, a, b: (v @ a.T).relu() * (v @ b.T), [(1, 203), (101, 203), (101, 203)], False),
    "convolution": (lambda x, w: conv(x, w, padding=1, stride=2), [(2, 16, 30, 29), (48, 16, 3, 3)], True),
    "unpadded": (lambda x, w: conv(x, w), [(1, 16, 34, 34), (19, 16, 3, 3)], True),
    "depthwise": (lambda x, w: conv(x, w, padding=1, groups=20), [(1, 20, 30, 29), (20, 1, 3, 3)], False),
    "transposition": (lambda x: x.T + 1, [(300, 77)], False),
}


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_panels_and_blocks(cluster, lanes):
    def policy(ast, info):
        return compile_kernel(ast, with_lanes(info, lanes, cache=32 << 10))

    arrays = {name: [floats(*shape) for shape in case[1]] for name, case in CASES.items()}
    results = {name: case[0](*map(Tensor, arrays[name])) for name, case in CASES.items()}
    with compiling_with(cluster.devices[0], policy):
        items = Tensor.schedule(*results.values())
    has_copy = cluster.devices[0].backend == "cpu"  # of the depthwise convolution's padded input
    expected = [case[2] for case in CASES.values()]
    assert list(map(has_panel, items)) == expected[:6] + [False] * has_copy + expected[6:]
    cluster.run(items)
    for name, case in CASES.items():
        assert_same(
            results[name],
            case[0](*(torch.tensor(each).double() for each in arrays[name])).float(),
            atol=1e-4,
            label=name,
        )


@pytest.fixture
def narrow(cluster, monkeypatch):
    """A device with AVX2's vectors, whatever this machine has."""
    device = cluster.devices[0]
    monkeypatch.setattr(device, "info", with_lanes(device.info, 8))
    return device


def gradient(x, w, scale):
    w.requires_grad = True
    ((x @ w) * scale).sum().backward()
    return w.grad


COPIED = {  # the function, its inputs, and how many kernels it takes
    "both operands": (lambda a, b: a.T @ b, [(1030, 512), (1030, 512)], 3),
    "a sliced operand": (lambda a, b: a[:, 3:300].T @ b.T, [(1024, 512), (257, 1024)], 2),
    "a gradient": (gradient, [(1024, 512), (512, 512), (1024, 512)], 3),
    "panels alone": (lambda a, b: a @ b, [(256, 1024), (1024, 512)], 1),
}


@pytest.mark.parametrize("name", COPIED)
def test_a_cpu_with_few_registers_copies_awkward_operands(narrow, name):
    function, shapes, kernels = COPIED[name]
    arrays = [floats(*shape) for shape in shapes]
    result = function(*(Tensor(array, narrow).realize() for array in arrays))
    items = result.schedule()
    tgd.Cluster.of(narrow).run(items)
    assert len(items) == (min(kernels, 2) if narrow.backend == "cpu" else kernels)  # which never copies the second
    assert_same(result, function(*(torch.tensor(array).double() for array in arrays)).float(), atol=1e-3)


def test_panels_serve_any_number_of_rows(narrow):
    x, w = floats(128, 200), floats(100, 200)
    product, rows = tgd.jit(lambda x, w, count: x[:count] @ w.T), tgd.Variable("rows", 1, 128)
    inputs = Tensor(x, narrow), Tensor(w, narrow)
    for count in (1, 5, 6, 7, 127, 128):
        assert_same(product(*inputs, rows.bind(count)), x[:count] @ w.T, atol=1e-4)


def test_packed_weights_keep_the_lanes_when_a_tile_is_four_pixels_wide(narrow):
    x, w = floats(1, 64, 9, 10), floats(8, 64, 3, 3, 16)
    weights = Tensor(w, narrow).realize().permute(0, 4, 1, 2, 3).reshape(128, 64, 3, 3)
    result = Tensor(x, narrow).realize().conv2d(weights)
    [item] = result.schedule()
    tgd.Cluster.of(narrow).run([item])
    assert "float8 acc" in source_of(item) and not has_panel(item)
    assert_same(result, conv(torch.tensor(x), torch.tensor(np.moveaxis(w, 4, 1).reshape(128, 64, 3, 3))), atol=1e-3)


def test_erf_is_within_8_ulp(cluster):
    x = np.concatenate([np.linspace(-4.5, 4.5, 200_001), np.logspace(-36, 38, 999)]).astype(np.float32)
    exact = scipy.special.erf(x.astype(np.float64))
    assert (np.abs(Tensor(x).erf().numpy() - exact) <= 8 * np.abs(np.spacing(exact.astype(np.float32)))).all()
    assert_same(Tensor([np.inf, -np.inf, np.nan, 5.0]).erf(), np.float32([1, -1, np.nan, 1]), 0, 0)


LARGE = {  # the function, and its inputs
    "transposition": (lambda a, b, c: a.T * b + c.half().T, [(403, 397), (397, 403), (403, 397)]),
    "heads": (lambda x: x.permute(0, 2, 1) > 0, [(9, 200, 77)]),
    "softmax": (lambda x: x.softmax(1), [(131, 1003)]),
    "softmax of a sum": (lambda x, y: (x + y).softmax(-1) * y, [(3, 70, 700), (700,)]),
    "long rows": (lambda a, b: a.T @ b, [(130, 300), (130, 259)]),
    "wide columns": (lambda x: x.sum(0), [(9, 40_003)]),
    "padded pool": (lambda x: conv(x, x[:1, :, :3, :3], padding=(2, 1), stride=(1, 2)), [(2, 8, 61, 67)]),
}


@pytest.mark.parametrize("lanes", [pytest.param(4, marks=pytest.mark.slow), 8, 16])
def test_rewrites_for_large_kernels(cluster, lanes):
    arrays = {name: [floats(*shape) for shape in shapes] for name, (_, shapes) in LARGE.items()}
    results = {name: function(*map(Tensor, arrays[name])) for name, (function, _) in LARGE.items()}
    with compiling_with(device := cluster.devices[0], lambda ast, info: compile_kernel(ast, with_lanes(info, lanes))):
        sources = {name: source_of(result.schedule()[-1]) for name, result in results.items()}
        Tensor.realize(*results.values())
    for name, (function, _) in LARGE.items():
        assert_same(results[name], function(*map(torch.tensor, arrays[name])), atol=1e-4, label=name)
    if device.backend == "cpu":
        assert "shufflevector" in sources["transposition"] and "private0[1003]" in sources["softmax"]
