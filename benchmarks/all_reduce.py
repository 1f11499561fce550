"""All-reduce on two and on four hosts, against Gloo and a bare ring of ZeroMQ sockets.

Each work's first row is encrypted, as by default, and its second is with `--insecure`. The references have no
encryption, so only the second row has a target. All ratios are of speeds.
"""

from collections.abc import Iterator

import numpy as np

import tgd
from benchmarks.support.harness import Elsewhere, Result, by_turns, duration, peer, tcp_cluster
from benchmarks.transport import SIZE, against_plain
from tgd import Tensor
from tgd.runtime.devices import format_bytes

IN_A_ROW = 20  # all-reduces before one synchronize, as in nccl-tests
# Bytes and how many in a row, with how often that is repeated.
REDUCED = {(4 << 10, IN_A_ROW): 8, (4 << 10, 1): 100, (1 << 20, IN_A_ROW): 2, (1 << 20, 1): 20, (SIZE, 1): 2}
TARGETS = {4 << 10: 1, 1 << 20: 1.5, SIZE: 1}  # for one alone


class AllReduce:
    """Each of a row takes the results of the last, as Gloo's do in place. So the final ones show that all have run."""

    def __init__(self, cluster: tgd.Cluster, size: int, count: int) -> None:
        self.cluster, self.count, self.reduce = cluster, count, tgd.jit(tgd.all_reduce)
        self.ones = self.totals = [Tensor(np.ones(size // 4, np.float32), device) for device in cluster.devices]

    def __call__(self) -> None:
        self.totals = self.ones
        for _ in range(self.count):
            self.totals = self.reduce(self.totals)
        self.cluster.synchronize()

    def is_right(self) -> bool:
        return all((total.numpy() == float(len(self.ones) ** self.count)).all() for total in self.totals)


def all_reduces(plain: tgd.Cluster, encrypted: tgd.Cluster, ring: Elsewhere) -> Iterator[Result]:
    hosts = len(plain.devices)
    works = {work: repeats for work, repeats in REDUCED.items() if hosts == 2 or work[1] == 1}
    with peer("gloo", str(hosts), *(f"{size}x{count}" for size, count in works)) as gloo:
        for (size, count), repeats in works.items():
            ours = [AllReduce(cluster, size, count) for cluster in (plain, encrypted)]
            times = by_turns(
                *ours, gloo(f"{size}x{count}"), *[ring] * (size == SIZE and hosts == 2), rounds=5, repeats=repeats
            )
            assert all(work.is_right() for work in ours)
            time, curve, slow, *floors = (seconds / count for seconds in times)
            how = f"each of {count} in a row" if count > 1 else "one alone"
            title = f"all-reduce on {hosts} hosts, {format_bytes(size)}, {how}"
            yield from against_plain(title, duration, (curve, time), "Gloo", slow, TARGETS[size] if count == 1 else 1.5)
            for floor in floors:
                yield from against_plain(title, duration, (curve, time), "bare ring", floor, 0.8)


def measure() -> Iterator[Result]:
    for hosts in (2, 4):
        with (
            tcp_cluster(hosts, is_encrypted=False) as plain,
            tcp_cluster(hosts) as encrypted,
            peer("bare_zeromq") as bare,
        ):
            yield from all_reduces(plain, encrypted, bare("ring"))
