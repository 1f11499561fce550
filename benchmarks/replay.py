"""Tiny kernels and a read of 1 KiB: one against a bare ZeroMQ round trip, and 200 against one.

The kernels are tgd's own, under `tgd.jit`. The daemon is on loopback TCP and encrypted, as by default, and so is the
round trip, which is between two Python processes and brings back 1 KiB. One more row has neither encrypted. The other
runtimes have no encryption.
"""

from collections.abc import Callable, Iterator

import numpy as np

import tgd
from benchmarks.support.harness import Result, at_least, at_most, by_turns, duration, peer, tcp_cluster
from benchmarks.support.rivals import rivals
from tgd import Tensor

COUNT = 256
WORKS = {
    "1": ("replay 1 kernel and read", 1),
    "eager": ("eager op and read", 1),
    "200": ("replay 200 kernels and read", 200),
}


@tgd.jit
def chain(x: Tensor, kernels: int) -> Tensor:
    for _ in range(kernels):
        x = (x + 1).contiguous()
    return x


def ours(cluster: tgd.Cluster, name: str) -> Callable[[], np.ndarray]:
    x, kernels = Tensor(np.zeros(COUNT, np.float32), cluster.devices[0]), WORKS[name][1]
    work = (lambda: (x + 1).numpy()) if name == "eager" else (lambda: chain(x, kernels).numpy())
    for _ in range(3):  # the first call captures, and the others replay
        before = cluster.stats()["kernels"]
        assert (work() == kernels).all() and cluster.stats()["kernels"] - before == kernels
    return work


def measure() -> Iterator[Result]:
    with (
        tcp_cluster(1) as cluster,
        tcp_cluster(1, is_encrypted=False) as insecure,
        peer("bare_zeromq", "curve") as bare,
        peer("bare_zeromq") as bare_insecure,
    ):
        works = {name: ours(cluster, name) for name in WORKS}
        contenders = *works.values(), bare("trip"), ours(insecure, "1"), bare_insecure("trip")
        one, eager, many, trip, plain, plain_trip = by_turns(*contenders, rounds=7, repeats=200)
        for title, time, reference, floor, limit in (
            (WORKS["1"][0], one, "bare ZeroMQ, encrypted", trip, 2),
            (f"{WORKS['1'][0]}, `--insecure`", plain, "bare ZeroMQ", plain_trip, None),
            (WORKS["eager"][0], eager, "bare ZeroMQ, encrypted", trip, 4),
            (WORKS["200"][0], many, "replaying one", one, 1.5),
        ):
            yield at_most(title, duration(time), f"{reference}: {duration(floor)}", time / floor, limit)
        with rivals() as others:
            for name, (title, kernels) in WORKS.items():
                if theirs := others(name):
                    time, *rest = by_turns(works[name], *theirs.values(), rounds=3, repeats=5 if kernels > 1 else 100)
                    for rival, slow in zip(theirs, rest):
                        yield at_least(f"{title}, speed", duration(time), f"{rival}: {duration(slow)}", slow / time, 1)
