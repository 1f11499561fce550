"""Kernels as the heuristics make them, with no search: matmul against NumPy, and the rest against PyTorch.

All is float32. tgd's time is an eager call and a wait for its encrypted daemon, which holds the inputs and the result.
NumPy and PyTorch are eager too, on all cores, and allocate their results with the settings of our engines.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import threadpoolctl
import torch

import tgd
from benchmarks.support.harness import Result, at_least, by_turns, duration, tcp_cluster
from tgd import Tensor

PRODUCTS = [((1024,) * 3, ""), ((1024,) * 3, "A"), ((1024,) * 3, "B"), ((2048,) * 3, ""), ((1000, 777, 1031), "")]
PRODUCTS += [((1000, 777, 1031), "AB")]
SIDE = 4096  # 64 MiB
STREAMS = {
    "elementwise chain": (lambda x: (x * 2 + 1).relu() * x,) * 2,
    "sum of rows": (lambda x: x.sum(1),) * 2,
    "sum of columns": (lambda x: x.sum(0),) * 2,
    "softmax": (lambda x: x.softmax(1),) * 2,
    "layer norm": (Tensor.layernorm, lambda x: torch.nn.functional.layer_norm(x, (SIDE,))),
}


def finished(cluster: tgd.Cluster, work: Callable[[], Tensor]) -> None:
    work().realize()
    cluster.synchronize()


def product(cluster: tgd.Cluster, sizes: tuple[int, ...], transposed: str) -> Result:
    rows, inner, columns = sizes
    arrays, tensors = [], []
    for name, shape in (("A", (rows, inner)), ("B", (inner, columns))):
        stored = np.random.default_rng(0).standard_normal(shape[::-1] if name in transposed else shape, np.float32)
        arrays.append(stored.T if name in transposed else stored)
        tensors.append(Tensor(stored).T if name in transposed else Tensor(stored))
    ours, theirs = partial(Tensor.matmul, *tensors), partial(np.matmul, *arrays)
    np.testing.assert_allclose(ours().numpy(), theirs(), atol=1e-3 * inner / 1024, rtol=1e-5)
    time, reference = by_turns(partial(finished, cluster, ours), theirs, rounds=5, repeats=3)
    kernels = {pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool}
    title = f"fp32 matmul, {'×'.join(map(str, sizes))}" + f", {' and '.join(transposed)} transposed" * bool(transposed)
    ours_rate, their_rate = (
        f"{2 * rows * inner * columns / seconds / 1e9:.0f} GFLOP/s" for seconds in (time, reference)
    )
    return at_least(title, ours_rate, f"NumPy ({', '.join(kernels)}): {their_rate}", reference / time, 0.9)


def against_torch(
    title: str, cluster: tgd.Cluster, ours: Callable[[], Tensor], theirs: Callable[[], torch.Tensor], limit: float
) -> Result:
    np.testing.assert_allclose(ours().numpy(), theirs().numpy(), atol=1e-3, rtol=1e-4)
    time, reference = by_turns(partial(finished, cluster, ours), theirs, rounds=5, repeats=5)
    return at_least(f"{title}, speed", duration(time), f"PyTorch: {duration(reference)}", reference / time, limit)


def measure() -> Iterator[Result]:
    with tcp_cluster(1) as cluster, torch.inference_mode():
        for sizes, transposed in PRODUCTS:
            yield product(cluster, sizes, transposed)
        values = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
        for name, (ours, theirs) in STREAMS.items():
            works = partial(ours, Tensor(values)), partial(theirs, torch.from_numpy(values))
            yield against_torch(f"{name}, 64 MiB", cluster, *works, 1)
