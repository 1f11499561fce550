"""ResNet-50 and Whisper-tiny's encoder from ONNX files, in float32 with a batch of one, against onnxruntime.

Both sides take a NumPy array and give one back, so tgd's time includes the copies to and from its encrypted daemon.
onnxruntime has all of its graph optimisations, a thread for each core, and the huge pages of our engines. PyTorch
exports each file once, into .peers/onnx.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

import tgd
from benchmarks.support.harness import Result, at_least, by_turns, duration, tcp_cluster
from benchmarks.support.machine import CORES
from benchmarks.support.workloads import PEERS


class Network(NamedTuple):
    title: str
    name: str
    input_shape: tuple[int, ...]
    repeats: int
    target: float


NETWORKS = (
    Network("ResNet-50", "microsoft/resnet-50", (1, 3, 224, 224), 5, 0.8),
    Network("Whisper-tiny's encoder", "openai/whisper-tiny", (1, 80, 3000), 2, 0.67),
)


def exported(network: Network) -> Path:
    if not (path := PEERS / "onnx" / f"{network.name.partition('/')[2]}.onnx").exists():
        import torch  # only an export needs these two, which are slow to load
        import transformers

        transformers.logging.disable_progress_bar()
        if "whisper" in network.name:
            model = transformers.WhisperModel.from_pretrained(network.name).encoder
        else:
            model = transformers.ResNetForImageClassification.from_pretrained(network.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft, example = path.with_suffix(".draft"), (torch.zeros(network.input_shape),)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                model, example, draft, input_names=["x"], output_names=["y"], opset_version=17, dynamo=False
            )
        draft.rename(path)
    return path


def compared(network: Network) -> Result:
    path, options = exported(network), onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    model, session = tgd.onnx.load(path), onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    inputs = {"x": np.random.default_rng(0).uniform(-1, 1, network.input_shape).astype(np.float32)}
    ours, theirs = lambda: model(inputs)["y"].numpy(), lambda: session.run(["y"], inputs)[0]
    time, reference = by_turns(ours, theirs, rounds=5, repeats=network.repeats)
    expected = theirs()
    assert np.linalg.norm(ours() - expected) <= 1e-3 * np.linalg.norm(expected)
    figures = duration(time), f"onnxruntime: {duration(reference)}"
    return at_least(f"{network.title} from ONNX, speed", *figures, reference / time, network.target)


def measure() -> Iterator[Result]:
    with tcp_cluster(1):
        yield from map(compared, NETWORKS)
