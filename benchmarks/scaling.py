"""A compute-bound training step on two hosts against one, with each daemon pinned to a core of its own."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Result, by_turns, tcp_cluster
from tgd.bench.compute import training_step

WIDTH, BATCH = 1024, 4096


def measure() -> Iterator[Result]:
    with tcp_cluster(2, is_pinned=True) as cluster:
        steps = [training_step(cluster.devices[:count], WIDTH, BATCH) for count in (1, 2)]
        np.testing.assert_allclose(*([step() for _ in range(2)] for step in steps), rtol=1e-4)

        def whole(step):
            return lambda: (step(), cluster.synchronize())

        one, two = by_turns(*map(whole, steps), rounds=7)
    figures = f"{1e3 * two:.0f} ms", f"1 host: {1e3 * one:.0f} ms", f"{one / two:.2f}×"
    yield Result("training step, 2 hosts of a core each", *figures, "≥ 1.7×", one >= 1.7 * two)
