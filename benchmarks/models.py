"""ResNet-50 and BERT: the time to compile them, against tinygrad's, and their kernels by heuristic and by search.

ResNet-50 also runs against PyTorch's eager mode, both in float32. The tables of kernels go to build/kernels.md.
"""

import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

import tgd
from benchmarks.kernels import against_torch
from benchmarks.support.harness import Result, at_least, at_most, by_turns, duration, tcp_cluster
from examples import resnet
from tgd import Tensor

ROOT = Path(__file__).parents[1]
SEARCH_SECONDS, RUNS = 15, 9
_random = np.random.default_rng(0)
MODELS = {
    "ResNet-50": ("resnet", "ResNet50", [_random.standard_normal((1, 3, 224, 224), np.float32)]),
    "BERT of 128 tokens": ("bert", "Bert", [_random.integers(999, 9999, (1, 128)), np.ones((1, 128), bool)]),
}


def compiling(title: str, example: str) -> Result:
    def run(library: str) -> list[float]:
        command = [sys.executable, str(ROOT / "benchmarks" / "peers" / "compiling.py"), library, example]
        with tempfile.TemporaryDirectory() as home:  # with no compiler's cache in it
            environment = os.environ | {"DEV": "CL", "CACHELEVEL": "0", "TGD_HOSTS": "", "TGD_HOME": home}
            return list(map(float, subprocess.check_output(command, env=environment).split()))

    (ours, our_count), (theirs, their_count) = run("tgd"), run("tinygrad")
    figures = f"{duration(ours)}, {our_count:.0f} kernels", f"tinygrad: {duration(theirs)}, {their_count:.0f} kernels"
    return at_most(f"schedule and render {title}, cold", *figures, ours / theirs, 0.5)


@torch.inference_mode()
def classifying(cluster: tgd.Cluster) -> Result:
    transformers.logging.disable_progress_bar()
    reference, [image] = transformers.ResNetForImageClassification.from_pretrained(resnet.MODEL), MODELS["ResNet-50"][2]
    ours = partial(tgd.jit(resnet.ResNet50(), precompute=True), Tensor(image))
    return against_torch("ResNet-50, one image", cluster, ours, lambda: reference(torch.from_numpy(image)).logits, 0.6)


def launches(graph: tgd.Graph, folder: str) -> list[tuple[str, float, int]]:
    """The name, the median microseconds and the operations of each of a graph's kernels, in order."""
    with tgd.profile(path := Path(folder, "trace.json"), summary=False):
        for _ in range(RUNS):
            graph.replay()
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "kernel"]
    count = len(events) // RUNS
    times = [statistics.median(event["dur"] for event in events[at::count]) for at in range(count)]
    return [(event["name"], time, event["args"]["operations"]) for event, time in zip(events, times)]


def table(title: str, graphs: list[tgd.Graph], folder: str) -> str:
    totals: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for (name, usual, operations), (_, searched, _) in zip(*(launches(g, folder) for g in graphs), strict=True):
        totals[name] += 1, operations, usual, searched
    lines = [
        f"## {title}\n",
        "| Kernel | Launches | By heuristic, µs | GFLOP/s | By search, µs | GFLOP/s |",
        "|---" * 6 + "|",
    ]
    for name, (count, operations, *times) in sorted(totals.items(), key=lambda entry: -entry[1][2]):
        figures = " | ".join(f"{time:,.0f} | {operations / max(time, 0.1) / 1e3:.1f}" for time in times)
        lines.append(f"| `{name}` | {count:.0f} | {figures} |")
    return "\n".join(lines) + "\n"


def measure() -> Iterator[Result]:
    tables = []
    # The results of an earlier search must not pass for the heuristics'.
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, TGD_HOME=home):
        for title, (example, *_) in MODELS.items():
            yield compiling(title, example)
        with tcp_cluster(1) as cluster:
            yield classifying(cluster)
            for title, (example, name, arrays) in MODELS.items():
                model = runpy.run_path(str(ROOT / "examples" / f"{example}.py"))[name]()
                inputs = [Tensor(array) for array in arrays]
                # Items keep the kernels that they were scheduled with, so the two versions can take turns.
                graphs = [cluster.capture(model(*inputs).schedule())]
                with tgd.tune(SEARCH_SECONDS):
                    expected = model(*inputs).numpy()
                np.testing.assert_allclose(model(*inputs).numpy(), expected, atol=1e-3)
                graphs.append(cluster.capture(model(*inputs).schedule()))
                runs = (lambda graph=graph: (graph.replay(), cluster.synchronize()) for graph in graphs)
                before, after = by_turns(*runs, rounds=7, repeats=3)
                work = f"{title} after {SEARCH_SECONDS} s of search, speed"
                yield at_least(work, duration(after), f"heuristics: {duration(before)}", before / after, None)
                tables.append(table(title, graphs, home))
    (ROOT / "build").mkdir(exist_ok=True)
    (ROOT / "build" / "kernels.md").write_text("\n".join(tables))
