"""The speed of the compiler's kernels against tinygrad's, on whichever of its CPU and OpenCL devices is faster."""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import tgd
from benchmarks.kernels import finished
from benchmarks.support.harness import Result, at_least, by_turns, duration, tcp_cluster
from tgd import Tensor

Function = Callable[..., Any]

KERNELS: dict[str, tuple[Function, list[tuple[int, ...]]]] = {
    "matmul, 1000×777×1031": (lambda a, b: a @ b, [(1000, 777), (777, 1031)]),
    "3×3 convolution, 128×28×28": (lambda x, w: x.conv2d(w, padding=1).relu(), [(1, 128, 28, 28), (128, 128, 3, 3)]),
    "softmax, 4096²": (lambda x: x.softmax(-1), [(4096, 4096)]),
    "attention, 4 heads of 2048": (lambda q, k, v: q.scaled_dot_product_attention(k, v), [(1, 4, 2048, 64)] * 3),
}


def measure() -> Iterator[Result]:
    # The results of an earlier search must not pass for the heuristics'.
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, TGD_HOME=home), tcp_cluster(1) as cluster:
        yield from _against_tinygrad(cluster)


def _against_tinygrad(cluster: tgd.Cluster) -> Iterator[Result]:
    generator = np.random.default_rng(0)
    for work, (function, shapes) in KERNELS.items():
        arrays = [generator.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]
        ours = partial(tgd.jit(function), *map(Tensor, arrays))
        theirs = {name: _in_tinygrad(name, function, arrays, ours().numpy()) for name in ("CPU", "CL")}
        time, *times = by_turns(partial(finished, cluster, ours), *theirs.values(), rounds=3)
        slow, name = min(zip(times, theirs))
        yield at_least(f"{work}, speed", duration(time), f"tinygrad's {name}: {duration(slow)}", slow / time, 1)


def _in_tinygrad(device: str, function: Function, arrays: list[np.ndarray], expected: np.ndarray) -> Function:
    from tinygrad import Device, TinyJit
    from tinygrad import Tensor as Peer

    inputs = [Peer(array, device=device).realize() for array in arrays]
    call = TinyJit(lambda *args: function(*args).realize())
    for _ in range(2):
        np.testing.assert_allclose(call(*inputs).numpy(), expected, rtol=1e-3, atol=1e-3)
    return lambda: (call(*inputs), Device[device].synchronize())
