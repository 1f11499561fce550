"""The speed of the compiler's kernels against tinygrad's, on the same OpenCL driver."""

import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

import tgd
from benchmarks.harness import Result, at_least, by_turns, duration, tcp_cluster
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
    from tinygrad import Device, TinyJit
    from tinygrad import Tensor as Peer

    peer, generator = Device["CL"], np.random.default_rng(0)
    for work, (function, shapes) in KERNELS.items():
        arrays = [generator.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]
        ours, theirs = [Tensor(array) for array in arrays], [Peer(array, device="CL").realize() for array in arrays]
        our_call, their_call = tgd.jit(function), TinyJit(lambda *args, function=function: function(*args).realize())
        for _ in range(2):
            np.testing.assert_allclose(our_call(*ours).numpy(), their_call(*theirs).numpy(), rtol=1e-3, atol=1e-3)

        def run_ours(call: Function = our_call, args: list[Tensor] = ours) -> None:
            call(*args)
            cluster.synchronize()

        def run_theirs(call: Function = their_call, args: list[Any] = theirs) -> None:
            call(*args)
            peer.synchronize()

        time, slow = by_turns(run_ours, run_theirs, rounds=3)
        yield at_least(f"{work}, speed", duration(time), f"tinygrad: {duration(slow)}", slow / time, 1)
