"""Kernels that are large enough for a CPU's heuristics to pack or to block them."""

import msgspec
import numpy as np
import pytest
import scipy.special
import torch
from support.devices import compiling_with, source_of
from support.reference import assert_same, floats

from tgd import Tensor
from tgd.compiler.kernel.pipeline import compile_kernel


def conv(x, w, **options):
    return x.conv2d(w, **options) if isinstance(x, Tensor) else torch.conv2d(x, w, **options)


CASES = {  # the function, its inputs, and whether it packs a panel
    "odd sizes": (lambda a, b: a @ b, [(259, 101), (101, 187)], True),
    "transposed": (lambda a, b: (a.T @ b.T).relu(), [(70, 1024), (250, 70)], True),
    "few rows": (lambda a, b: a @ b, [(60, 200), (200, 192)], False),
    "short rows": (lambda v, a, b: (v @ a.T).relu() * (v @ b.T), [(1, 203), (101, 203), (101, 203)], False),
    "convolution": (lambda x, w: conv(x, w, padding=1, stride=2), [(2, 16, 30, 29), (48, 16, 3, 3)], True),
    "depthwise": (lambda x, w: conv(x, w, padding=1, groups=20), [(1, 20, 30, 29), (20, 1, 3, 3)], False),
    "transposition": (lambda x: x.T + 1, [(300, 77)], False),
}


@pytest.mark.parametrize("lanes", [4, 8])
def test_panels_and_blocks(cluster, lanes):
    def policy(ast, info):
        return compile_kernel(ast, msgspec.structs.replace(info, vector_width=lanes, local_memory=32 << 10))

    arrays = {name: [floats(*shape) for shape in case[1]] for name, case in CASES.items()}
    results = {name: case[0](*map(Tensor, arrays[name])) for name, case in CASES.items()}
    with compiling_with(cluster.devices[0], policy):
        items = Tensor.schedule(*results.values())
    assert ["__local" in source_of(item) for item in items] == [case[2] for case in CASES.values()]
    cluster.run(items)
    for name, case in CASES.items():
        assert_same(results[name], case[0](*map(torch.tensor, arrays[name])), atol=1e-4, label=name)


def test_erf_is_within_8_ulp(cluster):
    x = np.concatenate([np.linspace(-4.5, 4.5, 200_001), np.logspace(-36, 38, 999)]).astype(np.float32)
    exact = scipy.special.erf(x.astype(np.float64))
    assert (np.abs(Tensor(x).erf().numpy() - exact) <= 8 * np.abs(np.spacing(exact.astype(np.float32)))).all()
    assert_same(Tensor([np.inf, -np.inf, np.nan, 5.0]).erf(), np.float32([1, -1, np.nan, 1]), 0, 0)
