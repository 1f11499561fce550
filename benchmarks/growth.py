"""Costs that must not grow faster than the work: ten times the graph, tensor or buffers, and memory over many steps."""

import gc
import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import psutil

import tgd
from benchmarks.support.harness import Result, at_most, by_turns, duration, tcp_cluster
from tgd import Tensor, nn

STEPS, SETTLED = 5000, 500
_fresh = itertools.count(1)


def chain(length: int, is_new: bool) -> None:
    """A new chain has a structure that has not been seen, so it is scheduled too."""
    x, expected = Tensor(np.ones(256, np.float32)), np.float32(1)
    for _ in range(length // 2 + (next(_fresh) if is_new else 0)):
        x, expected = x * 0.5 + 3, expected * 0.5 + 3
    assert (x.numpy() == expected).all()


def round_trip(array: np.ndarray) -> None:
    assert (Tensor(array) + 1).numpy()[:: 1 << 10].min() == 2


def crowd(count: int) -> None:
    tensors = [Tensor([number]) for number in range(count)]
    for tensor in tensors:
        tensor.assign(tensor + 1).realize()
    assert (tensors[0].item(), tensors[-1].item()) == (1, count)


def resident(processes: list[psutil.Process]) -> list[int]:
    gc.collect()
    return [process.memory_info().rss for process in processes]


def training_growth(cluster: tgd.Cluster, is_jitted: bool) -> Result:
    layers = [nn.Linear(32, 64), nn.BatchNorm(64), Tensor.relu, nn.Dropout(0.1), nn.Linear(64, 1)]
    optimizer, generator = nn.optim.Adam(nn.state.get_parameters(layers)), np.random.default_rng(0)

    @Tensor.train()
    def plain(x: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = x.sequential(layers).mse_loss(x.sum(1, keepdim=True)).backward()
        optimizer.step()
        return loss

    step, marks, losses = tgd.jit(plain) if is_jitted else plain, [], []
    for number in range(SETTLED + STEPS):
        loss = step(Tensor(generator.standard_normal((32, 32), np.float32))).item()
        if number in (SETTLED - 1, SETTLED + STEPS - 1):
            client, *daemon = resident([psutil.Process(), *psutil.Process().children(recursive=True)])
            marks.append(np.array([client, sum(daemon), cluster.stats()["memory_used"]]))
            losses.append(loss)
    assert losses[-1] < 5  # from about 32
    client, daemon, device = marks[1] - marks[0]
    grown = f"client {client / 1e6:+.1f} MB, daemon {daemon / 1e6:+.1f} MB, device {device:+} B"
    work = f"memory over {STEPS} {'jitted' if is_jitted else 'eager'} training steps"
    return Result(work, grown, "", "", "flat (< 2 MB)", bool(max(client, daemon) < 2e6 and device <= 0))


def measure() -> Iterator[Result]:
    with tcp_cluster(1) as cluster:
        works = {
            "a chain of 10,000 ops, new": [partial(chain, length, True) for length in (10_000, 1000)],
            "a chain of 10,000 ops, seen before": [partial(chain, length, False) for length in (10_000, 1000)],
            "640 MiB up, through a kernel, and down": [
                partial(round_trip, np.ones(n << 20, np.float32)) for n in (160, 16)
            ],
            "10,000 live tensors, made and updated": [partial(crowd, count) for count in (10_000, 1000)],
        }
        for title, pair in works.items():
            # A virtual machine hands idle pages back to its host, which a first call then pays for, in NumPy alone too.
            long, short = by_turns(*pair, rounds=3, repeats=3)
            yield at_most(title, duration(long), f"a tenth: {duration(short)}", long / short, 15)
        for is_jitted in (False, True):
            yield training_growth(cluster, is_jitted)
