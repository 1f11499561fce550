"""The C renderer's own functions and integer arithmetic, on scalars and on vectors."""

import numpy as np
import pytest
from support.devices import compiling_with
from support.reference import assert_same

import tgd
from tgd import Tensor
from tgd.compiler.kernel.pipeline import compile_kernel

ULPS = {"exp": 2, "exp2": 2, "expm1": 3, "log": 2, "log2": 3, "log1p": 3, "sin": 2, "cos": 2, "tanh": 2, "sqrt": 0.5}


@pytest.fixture(scope="module")
def devices():
    with tgd.local(backend="cpu") as native, tgd.local(backend="opencl") as opencl:
        yield native.devices[0], opencl.devices[0]


@pytest.fixture(params=["vectors", "scalars"])
def device(request, devices):
    with compiling_with(
        devices[0], lambda ast, info: compile_kernel(ast, info, [] if request.param == "scalars" else None)
    ):
        yield devices[0]


def test_functions_are_within_a_few_ulps_everywhere(device):
    random = np.random.default_rng(0)
    edges = np.float32([0, np.inf, np.nan, 1, 88.72284, 103.972, 128, 149, 150, 2**20, 2**-149, 2**-126, 3.4028235e38])
    with np.errstate(all="ignore"):
        x = np.concatenate(
            [
                np.arange(0, 1 << 31, 9973, dtype=np.uint32).view(np.float32),  # every binade, and subnormals
                *(random.uniform(0, top, 50_000).astype(np.float32) for top in (2, 20, 160, 1e6)),
                np.float32(np.arange(1, 50_000) * np.pi / 2),
                *(np.nextafter(edges, np.float32(toward)) for toward in (0, edges, np.inf)),
            ]
        )
        x = np.concatenate([x, -x])
        results = {name: getattr(Tensor(x, device), name)() for name in ULPS}
        Tensor.realize(*results.values())
        for name, result in results.items():
            exact, found = getattr(np, name)(np.float64(x)), result.numpy()
            is_special = ~np.isfinite(nearest := np.float32(exact)) | (exact == 0)
            assert_same(found[is_special], nearest[is_special], 0, 0, name)
            assert (np.signbit(found) == np.signbit(exact))[~np.isnan(exact)].all(), name
            steps = np.float64(np.spacing(np.minimum(np.abs(nearest), np.float32(3e38))))
            assert (np.abs(found - exact) / steps)[~is_special].max() <= ULPS[name], name


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64])
def test_integers_wrap_divide_and_shift_as_through_opencl(devices, dtype):
    limits = np.iinfo(dtype)
    values = np.array([0, 1, 2, 7, 8, 15, 16, 31, 32, 33, 63, 64, -1, -2, -64]).astype(dtype)
    a, b = (each.ravel() for each in np.meshgrid(*[np.array([*values, limits.min, limits.max], dtype)] * 2))
    found = []
    for device in devices:
        x, y = Tensor(a, device), Tensor(b, device)
        results = [x // y, x % y, x * y + -x - y, x << y, x >> y, (x * y)[:256].sum(dtype=dtype)]
        Tensor.realize(*results)
        found.append([result.numpy() for result in results])
    with np.errstate(all="ignore"):
        expected = [a // b, a % b, a * b - a - b, *found[1][3:5], (a * b)[:256].sum(dtype=dtype)]
    is_in_range = (b >= 0) & (b < limits.bits)
    for number, (ours, theirs) in enumerate(zip(found[0], expected)):
        if number in (3, 4) and limits.bits < 32:  # OpenCL wraps a count otherwise for a vector than for a scalar
            ours, theirs = ours[is_in_range], theirs[is_in_range]
        assert_same(ours, theirs, label=f"result {number}")
