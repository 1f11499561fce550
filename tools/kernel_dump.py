"""Prints the kernels of some models as JSON, for kernel_diff.py: `kernel_dump.py cpu|gpu MODEL ...`.

It runs on old commits of tgd too. The device's description is fixed, so any machine prints the same.
"""

import json
import re
import runpy
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

import tgd
from tgd import Tensor, Variable

DEVICES = {
    "cpu": {"compute_units": 8, "vector_width": 16, "max_work_group": 4096, "local_memory": 1 << 20},
    "gpu": {"compute_units": 64, "vector_width": 1, "max_work_group": 1024, "local_memory": 48 << 10},
}


def new(*shape: int, dtype: str = "float32") -> Tensor:
    return Tensor.empty(*shape, dtype=dtype).realize()


def example(name: str, model: str) -> Any:
    return runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / f"{name}.py"))[model]()


def matmul() -> Iterator[Tensor]:
    for rows, inner, columns in ((1024, 1024, 1024), (1000, 777, 1031), (1, 4096, 4096)):
        yield new(rows, inner) @ new(inner, columns)
        yield new(rows, inner) @ new(columns, inner).T


def training() -> Iterator[Tensor]:
    filters, weights = new(32, 3, 3, 3).requires_grad_(), new(32 * 16 * 16, 10).requires_grad_()
    features = new(64, 3, 32, 32).conv2d(filters, padding=1).relu().max_pool2d().flatten(1).layernorm()
    yield from (features @ weights).cross_entropy(new(64, dtype="int32")).gradient(filters, weights)


def _language(name: str) -> Iterator[Tensor]:
    model = tgd.models.load(name)
    start, length = Variable("start", 0, 1023).bind(7), Variable("length", 1, 128).bind(9)
    yield model(new(1, 1, dtype="int32"), start, model.new_caches(1024)).argmax(-1)
    yield model.hidden(new(1, 128, dtype="int32")[:, :length], start, model.new_caches(1024))


def smollm2() -> Iterator[Tensor]:
    return _language("HuggingFaceTB/SmolLM2-135M-Instruct")


def gpt2() -> Iterator[Tensor]:
    return _language("gpt2")


def resnet() -> Iterator[Tensor]:
    yield example("resnet", "ResNet50")(new(1, 3, 224, 224))


def bert() -> Iterator[Tensor]:
    yield example("bert", "Bert")(new(8, 128, dtype="int32"), new(8, 128, dtype="bool"))


def kernels_of(model: str) -> Iterator[tuple[str, str]]:
    items = [item for result in globals()[model]() for item in result.schedule() if item.program]
    launches, namesakes = Counter(item.name for item in items), Counter[str]()
    for item in {item.name: item for item in items}.values():
        namesakes[shape := item.name.rpartition("_")[0]] += 1
        [source] = re.findall(rf"\w+ void {item.name}\(.*?\n}}", item.program.source, re.DOTALL)
        heading = f"// {launches[item.name]} launches of {item.global_size} in groups of {item.local_size}"
        yield f"{model}/{shape}#{namesakes[shape]}", f"{heading}\n{source}"


if __name__ == "__main__":
    kind, *models = sys.argv[1:]
    with tgd.local() as cluster:
        [device] = cluster.devices
        limits = {"max_work_items": (1024, 1024, 64), "max_argument_bytes": 1024, "alignment": 128}
        if native := getattr(device.info, "native", None):
            avx512 = {"features": ("avx2", "avx512", "f16c"), "lanes": 16, "registers": 32, "cache": 1 << 20}
            limits["native"] = msgspec.structs.replace(native, **avx512) if kind == "cpu" else None
        device.info = msgspec.structs.replace(device.info, kind=kind, **limits, **DEVICES[kind])
        json.dump({name: text for model in models for name, text in kernels_of(model)}, sys.stdout)
