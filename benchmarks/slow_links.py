"""How much of a real link tgd uses: a large all-reduce, and the first load of a model, against a bare socket.

tgd's traffic is encrypted, and the socket's is not. A first load goes to daemons whose weight caches are empty.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import tgd
from benchmarks.support.harness import Result, at_least, by_turns
from benchmarks.support.shaped import GIGABIT, SHAPES, Network, megabits, shaped
from benchmarks.support.workloads import smollm2_folder
from tgd.models.placement import held_by

SIZE = 64 << 20


def against_socket(work: str, rate: float, network: Network) -> Result:
    bare = network.bare.rate
    return at_least(
        f"{work}, {network.shape.title}", megabits(rate), f"a bare socket: {megabits(bare)}", rate / bare, 0.85
    )


def all_reduce(network: Network) -> Result:
    """Each of two hosts has to send as many bytes as the array has."""
    arrays = np.random.default_rng(0).integers(0, 256, (2, SIZE // 4)).astype(np.float32)
    with network.cluster([None, None]) as cluster:
        tensors = [tgd.Tensor(array, device).realize() for array, device in zip(arrays, cluster.devices)]
        reduce = tgd.jit(tgd.all_reduce)
        assert np.array_equal(reduce(tensors)[1].numpy(), arrays.sum(0))
        [seconds] = by_turns(lambda: (reduce(tensors), cluster.synchronize()), rounds=5)
    return against_socket(f"all-reduce of {SIZE >> 20} MiB, 2 hosts", SIZE / seconds, network)


def first_load(network: Network, model: Path) -> Result:
    with (
        tempfile.TemporaryDirectory(dir="build") as home,
        mock.patch.dict(os.environ, TGD_HOME=home),
        network.cluster([None, None]) as cluster,
    ):
        start = time.perf_counter()
        loaded = tgd.models.load(model, cluster.devices)
        cluster.synchronize()
        seconds, sent = time.perf_counter() - start, cluster.stats()["bytes_sent"]
        assert sent > 0.9 * held_by(loaded).total()
    return against_socket("first load of SmolLM2-135M, 2 hosts", sent / seconds, network)


def measure() -> Iterator[Result]:
    model = smollm2_folder()
    for shape in SHAPES:
        with shaped(shape, hosts=2) as network:
            yield network.describe()
            if shape is GIGABIT:
                yield all_reduce(network)
            yield first_load(network, model)
