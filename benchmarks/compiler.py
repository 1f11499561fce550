"""The compiler against tinygrad's, on the same OpenCL driver: kernels' speed, and time to compile. And the search."""

import importlib.util
import os
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tgd
from benchmarks.harness import Result, by_turns, tcp_cluster
from tgd import Tensor

Function = Callable[..., Any]

KERNELS: dict[str, tuple[Function, list[tuple[int, ...]]]] = {
    "matmul, 1000×777×1031": (lambda a, b: a @ b, [(1000, 777), (777, 1031)]),
    "3×3 convolution, 128×28×28": (lambda x, w: x.conv2d(w, padding=1).relu(), [(1, 128, 28, 28), (128, 128, 3, 3)]),
    "softmax, 4096²": (lambda x: x.softmax(-1), [(4096, 4096)]),
    "attention, 4 heads of 2048": (lambda q, k, v: q.scaled_dot_product_attention(k, v), [(1, 4, 2048, 64)] * 3),
}
SEARCH_SECONDS = 30


def measure() -> Iterator[Result]:
    # The results of an earlier search must not pass for the heuristics'.
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, TGD_HOME=home), tcp_cluster(1) as cluster:
        if importlib.util.find_spec("tinygrad"):
            yield from _against_tinygrad(cluster)
        yield from _models(cluster)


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

        ms, peer_ms = (seconds * 1e3 for seconds in by_turns(run_ours, run_theirs, rounds=3))
        yield Result(work, f"{ms:.1f} ms", f"tinygrad: {peer_ms:.1f} ms", f"{peer_ms / ms:.1f}×", "≥ 1×", ms <= peer_ms)


def _models(cluster: tgd.Cluster) -> Iterator[Result]:
    examples = Path(__file__).parents[1] / "examples"
    generator = np.random.default_rng(0)
    cases = {
        "ResNet-50, one image": ("resnet", "ResNet50", [generator.standard_normal((1, 3, 224, 224), np.float32)]),
        "BERT, 128 tokens": ("bert", "Bert", [generator.integers(999, 9999, (1, 128)), np.ones((1, 128), bool)]),
    }
    for work, (file, name, arrays) in cases.items():
        model, inputs = runpy.run_path(str(examples / f"{file}.py"))[name](), [Tensor(array) for array in arrays]
        start = time.process_time()
        items = model(*inputs).schedule()
        compiling, kinds = time.process_time() - start, len({item.name for item in items})
        yield Result(f"compiling {work}", f"{compiling:.1f} s, {len(items)} items of {kinds} kinds", "", "", "", True)

        # Items keep the kernels that they were scheduled with, so the two versions can take turns.
        usual = cluster.capture(items)
        with tgd.tune(SEARCH_SECONDS):
            expected = model(*inputs).numpy()
        np.testing.assert_allclose(model(*inputs).numpy(), expected, atol=1e-3)
        graphs = usual, cluster.capture(model(*inputs).schedule())
        runs = (lambda graph=graph: (graph.replay(), cluster.synchronize()) for graph in graphs)
        before, after = (seconds * 1e3 for seconds in by_turns(*runs, rounds=7, repeats=3))
        searched = f"{work}, after {SEARCH_SECONDS} s of search"
        yield Result(searched, f"{after:.1f} ms", f"heuristics: {before:.1f} ms", f"{before / after:.2f}×", "", True)
