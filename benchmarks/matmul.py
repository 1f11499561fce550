"""A float32 matrix product, against NumPy's."""

from collections.abc import Iterator

import numpy as np
import threadpoolctl

from benchmarks.harness import Result, by_turns, tcp_cluster
from tgd import Tensor

SIZE = 1024


def measure() -> Iterator[Result]:
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    with tcp_cluster(1) as cluster:
        x, y = Tensor(a), Tensor(b)
        np.testing.assert_allclose((x @ y).numpy(), a @ b, atol=1e-3)

        def multiply() -> None:
            (x @ y).realize()
            cluster.synchronize()

        ours, theirs = (
            2 * SIZE**3 / seconds / 1e9 for seconds in by_turns(multiply, lambda: a @ b, rounds=7, repeats=10)
        )
    kernels = {pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool}
    reference = f"NumPy ({', '.join(kernels)}): {theirs:.0f} GFLOP/s"
    yield Result(
        "fp32 matmul, 1024³", f"{ours:.0f} GFLOP/s", reference, f"{ours / theirs:.0%}", "≥ 35%", ours >= 0.35 * theirs
    )
