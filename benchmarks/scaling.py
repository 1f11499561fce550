"""Two hosts against one, with each daemon pinned to a core of its own: two kinds of training step, and a prefill.

It also counts the bytes that a stencil sends between the two.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

import tgd
from benchmarks.support.harness import Result, at_most, by_turns, tcp_cluster
from benchmarks.support.workloads import MODEL
from tgd import Tensor, nn
from tgd.bench.compute import training_step

WIDTH, BATCH = 1024, 4096
LAYERS, MICRO_BATCHES = 8, 16
PROMPT = list(range(100, 612))


def compare(cluster: tgd.Cluster, works: list[Callable[[], float]], rounds: int) -> tuple[list[str], float]:
    def finished(work: Callable[[], float]) -> None:
        work()
        cluster.synchronize()

    np.testing.assert_allclose(*([work() for _ in range(2)] for work in works), rtol=1e-4)
    one, two = by_turns(*(partial(finished, work) for work in works), rounds=rounds)
    return [f"{1e3 * two:.0f} ms", f"1 host: {1e3 * one:.0f} ms", f"{one / two:.2f}×"], one / two


def pipeline_step(devices: Sequence[tgd.Device]) -> Callable[[], float]:
    """One device takes the whole batch through all layers at once, with no pipeline, which is its fastest way."""
    Tensor.manual_seed(0)
    layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), Tensor.relu)]
    x, target = (Tensor.randn(BATCH, WIDTH, device=device).realize() for device in (devices[0], devices[-1]))
    pipeline = nn.Pipeline([layers[:LAYERS], layers[LAYERS:]], devices, MICRO_BATCHES) if len(devices) > 1 else None
    optimizer = nn.optim.SGD(nn.state.get_parameters(layers), lr=0.1)

    @tgd.jit
    def step() -> Tensor:
        optimizer.zero_grad()
        if pipeline:
            loss = pipeline.backward(x, target, Tensor.mse_loss)
        else:
            loss = x.sequential(layers).mse_loss(target).backward()
        optimizer.step()
        return loss

    return lambda: float(step())


def stencil(cluster: tgd.Cluster) -> Result:
    """Heat spreads on a torus, so each host needs two rows of the other's at each step."""
    step = tgd.jit(lambda x: (x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1)) / 4)
    x, steps = Tensor.rand(WIDTH, WIDTH).shard(cluster.devices, 0).realize(), 10
    before = cluster.stats()["peer_bytes"]
    for _ in range(steps):
        x = step(x)
    sent, edges = (cluster.stats()["peer_bytes"] - before) // steps, 4 * WIDTH * x.element_size()
    return at_most("a stencil's bytes between 2 hosts", f"{sent:,}", f"its edges: {edges:,}", sent / edges, 2)


def first_token(generator: tgd.models.Generator) -> int:
    return next(generator.generate(PROMPT, 1))


def measure() -> Iterator[Result]:
    with tcp_cluster(2, is_pinned=True) as cluster:
        groups = cluster.devices[:1], cluster.devices
        figures, ratio = compare(cluster, [training_step(devices, WIDTH, BATCH) for devices in groups], rounds=5)
        yield Result("training step, 2 hosts of a core each", *figures, "≥ 1.7×", ratio >= 1.7)
        figures, ratio = compare(cluster, list(map(pipeline_step, groups)), rounds=5)
        yield Result("pipeline training step, 2 hosts of a core each", *figures, "≥ 1.6×", ratio >= 1.6)
        yield stencil(cluster)
        generators = [tgd.models.Generator(tgd.models.load(MODEL, devices)) for devices in groups]
        figures, _ = compare(cluster, [partial(first_token, generator) for generator in generators], rounds=2)
        yield Result(f"SmolLM2-135M prefill of {len(PROMPT)}, 2 hosts of a core each", *figures, "", True)
