"""`--split auto` against the splits that a user could try, on each link: with equal hosts, and with a slow one.

Each host has one core. The slow one, which is listed first, shares its core with two busy processes.
"""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tgd
from benchmarks.support.harness import Result, at_least
from benchmarks.support.random_gguf import Shape, write_random_gguf
from benchmarks.support.shaped import CORES, SHAPES, shaped
from benchmarks.support.workloads import decoding_rates, prose
from tgd.models import Generator
from tgd.models.loading import Loader, Room
from tgd.models.planning.costs import Layout
from tgd.models.planning.planner import layout_of

# Layers as large as an 8B model's, for which a tensor split can pay, and few enough to load over the slow link.
LLAMA = Shape(width=4096, inner=14_336, layers=4, heads=32, key_heads=8)
TITLE = "Llama of 1.3 billion random weights, Q4_K_M"


@contextlib.contextmanager
def slowed(core: int, times: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(times - 1):
            spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
            busy = stack.enter_context(subprocess.Popen(["taskset", "-c", str(core), sys.executable, "-c", spin]))
            stack.callback(busy.kill)
        yield


def by_hand(file: Path, devices: tuple[tgd.Device, ...]) -> list[Generator]:
    first, second = devices
    models = [tgd.models.load(file, [device]) for device in devices]
    for count in sorted({LLAMA.layers // 4, LLAMA.layers // 2}):
        models.append(tgd.models.load(file, [second, first], layers=[LLAMA.layers - count, count]))
    return list(map(Generator, [*models, tgd.models.load(file, devices, split="tensor")]))


def compare(
    where: str, file: Path, cluster: tgd.Cluster, tried: list[Generator], prompt: list[int]
) -> Iterator[Result]:
    def name(layout: Layout) -> str:
        hosts = ("+".join(str(cluster.devices.index(device)) for device in stage.devices) for stage in layout.stages)
        return f"{layout.kind} on {', '.join(hosts)}"

    layout, forecast = Loader(file).plan(cluster.devices, Room(LLAMA.context), again=True).chosen
    auto = Generator(tgd.models.load(file, cluster.devices, split="auto"))
    assert layout_of(auto.model) == layout
    ours, *others = decoding_rates([auto, *tried], prompt, tokens=4)
    best, winner = max(zip(others, tried), key=lambda pair: pair[0])
    work, figure = f"{TITLE}, decode, {where}, auto ({name(layout)})", f"{ours:.1f} tok/s"
    yield at_least(
        work, figure, f"best by trying ({name(layout_of(winner.model))}): {best:.1f} tok/s", ours / best, 0.9
    )
    error = forecast.alone / ours - 1
    yield Result(
        work, figure, f"its forecast: {forecast.alone:.1f} tok/s", f"{error:+.0%}", "± 25%", abs(error) <= 0.25
    )


def measure() -> Iterator[Result]:
    prompt = prose(8)
    with tempfile.TemporaryDirectory(dir="build") as folder:
        file = write_random_gguf(Path(folder, "model.gguf"), LLAMA, "Q4_K_M")
        for shape in SHAPES:
            with shaped(shape, hosts=2) as network, network.cluster([{core} for core in CORES[:2]]) as cluster:
                tried = by_hand(file, cluster.devices)
                yield from compare(f"equal hosts, {shape.title}", file, cluster, tried, prompt)
                with slowed(CORES[0], times=3):
                    yield from compare(f"host 0 three times as slow, {shape.title}", file, cluster, tried, prompt)
