"""What an encrypted daemon takes of its host: memory with a model loaded and its cache filled, and CPU time at rest.

Both are summed over all of its processes, the spare engine too. Memory is their resident pages, with those that they
share counted once. It is set against the weights at their format's size, and the cache at the size that tgd gives it.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
import safetensors
from huggingface_hub import hf_hub_download

import tgd
from benchmarks.support.harness import SPARE_SECONDS, Result, daemons
from benchmarks.support.workloads import FORMATS, MODEL, billion, prose

BYTES_A_WEIGHT = {"bf16": 2, "q4_0": 18 / 32}
POSITIONS, FACTOR, ALLOWANCE = 2048, 1.15, 100e6
RESTING_SECONDS = 10


def family(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def resident(pid: int) -> int:
    """The proportional set size would leave out the part of each library that it charges to the benchmark itself."""
    private, shared = 0, Counter[str]()
    for process in family(pid):
        maps = process.memory_maps()
        private += sum(each.private_clean + each.private_dirty for each in maps)
        shared |= Counter({each.path: each.shared_clean + each.shared_dirty for each in maps})
    return private + shared.total()


def weight_bytes(file: str | Path, format: str) -> float:
    with safetensors.safe_open(file, "numpy") as stored:
        shapes = [stored.get_slice(name).get_shape() for name in stored.keys()]  # noqa: SIM118 (it is no dict)
    return sum(math.prod(shape) * BYTES_A_WEIGHT[format if len(shape) == 2 else "bf16"] for shape in shapes)


def memory(title: str, source: str | Path, file: str | Path, format: str) -> Result:
    with daemons(1) as started, tgd.connect(*started):
        model = tgd.models.load(source, quantize=FORMATS[format])
        generator, positions = tgd.models.Generator(model), min(POSITIONS, model.context)
        assert len(list(generator.generate(prose(positions - 8), 9))) == 9
        time.sleep(SPARE_SECONDS)
        used = resident(*started.values())
        tensors = [tensor for cache in model.new_caches(positions) for tensor in (cache.keys, cache.values)]
        weights, cache = weight_bytes(file, format), sum(each.numel() * each.dtype.itemsize for each in tensors)
    assert used > weights + cache, "the process that holds the model was not counted"
    limit = FACTOR * (weights + cache) + ALLOWANCE
    work = f"a daemon's memory: {title}, {format}, {positions:,} tokens"
    reference = f"weights and KV cache: {weights / 1e6:.0f} + {cache / 1e6:.0f} MB"
    target = f"≤ {FACTOR}× + {ALLOWANCE / 1e6:.0f} MB = {limit / 1e6:.0f} MB"
    ratio = f"{used / (weights + cache):.2f}×"
    return Result(work, f"{used / 1e6:.0f} MB", reference, ratio, target, used <= limit, limit / used)


def cpu_seconds(pid: int) -> float:
    """With the time of children that have ended."""
    return sum(sum(process.cpu_times()[:4]) for process in family(pid))


def resting() -> Result:
    with daemons(1) as started, tgd.connect(*started):
        # It is large enough to wake every thread of the engine.
        assert (tgd.Tensor.ones(1 << 22).contiguous() * 2).sum().item() == 1 << 23
        time.sleep(SPARE_SECONDS + 1)
        before = cpu_seconds(*started.values())
        time.sleep(RESTING_SECONDS)
        share = (cpu_seconds(*started.values()) - before) / RESTING_SECONDS
    return Result("an idle daemon with a client", f"{share:.1%} of a core", "", "", "< 1%", share < 0.01)


def measure() -> Iterator[Result]:
    yield resting()
    for format in BYTES_A_WEIGHT:
        yield memory("SmolLM2-135M", MODEL, hf_hub_download(MODEL, "model.safetensors"), format)
    yield memory("Llama of 1.08 billion weights", billion(), billion() / "model.safetensors", "q4_0")
