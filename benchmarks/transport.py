"""64 MiB up, down and between hosts, and all-reduce on two hosts: against bare ZeroMQ, Gloo and the rivals.

Each work's first row is encrypted, as by default, and its second is with `--insecure`. Bare ZeroMQ is timed both ways.
Gloo and the rivals have no encryption, so only the second row has a target against them. All ratios are of speeds.
"""

from collections.abc import Callable, Iterator

import numpy as np

import tgd
from benchmarks.support.harness import Elsewhere, Result, at_least, by_turns, duration, peer, tcp_cluster
from benchmarks.support.rivals import rivals
from tgd import ExecItem, Tensor
from tgd.runtime.devices import format_bytes

SIZE = 64 << 20
IN_A_ROW = 20  # all-reduces before one synchronize, as in nccl-tests
# Bytes and how many in a row, with how often that is repeated.
REDUCED = {(4 << 10, IN_A_ROW): 8, (4 << 10, 1): 100, (1 << 20, IN_A_ROW): 2, (1 << 20, 1): 20, (SIZE, 1): 2}


def rate(seconds: float) -> str:
    return f"{SIZE / seconds / 1e9:.2f} GB/s"


def copies(cluster: tgd.Cluster) -> dict[str, Callable[[], object]]:
    data, back = np.arange(SIZE // 4, dtype=np.int32), np.zeros(SIZE // 4, np.int32)
    near, far = (device.alloc(SIZE) for device in cluster.devices)
    across = cluster.capture([ExecItem.copy(far, near)])
    works = {
        "upload": lambda: (near.write(data), near.view(0, 4).read()),
        "host to host": lambda: (across.replay(), far.view(0, 4).read()),
        "download": lambda: far.read_into(back),
    }
    for work in works.values():
        work()
    assert np.array_equal(back, data)
    return works


def against_plain(
    title: str, show: Callable[[float], str], times: tuple[float, float], rival: str, theirs: float, limit: float | None
) -> Iterator[Result]:
    """tgd's times, encrypted and not, against a peer that has no encryption."""
    for suffix, time, target in zip(("", ", `--insecure`"), times, (None, limit)):
        yield at_least(title + suffix, show(time), f"{rival}, unencrypted: {show(theirs)}", theirs / time, target)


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
        return all((total.numpy() == 2**self.count).all() for total in self.totals)


def all_reduces(plain: tgd.Cluster, encrypted: tgd.Cluster, ring: Elsewhere) -> Iterator[Result]:
    with peer("gloo", *(f"{size}x{count}" for size, count in REDUCED)) as gloo:
        for (size, count), repeats in REDUCED.items():
            ours = [AllReduce(cluster, size, count) for cluster in (plain, encrypted)]
            times = by_turns(*ours, gloo(f"{size}x{count}"), *[ring] * (size == SIZE), rounds=5, repeats=repeats)
            assert all(work.is_right() for work in ours)
            time, curve, slow, *floors = (seconds / count for seconds in times)
            title = f"all-reduce, {format_bytes(size)}, {f'each of {count} in a row' if count > 1 else 'one alone'}"
            yield from against_plain(title, duration, (curve, time), "Gloo", slow, 1.5 if size < SIZE else None)
            for floor in floors:
                yield from against_plain(title, duration, (curve, time), "bare ring", floor, 0.8)


def measure() -> Iterator[Result]:
    with (
        tcp_cluster(2, is_encrypted=False) as plain,
        tcp_cluster(2) as encrypted,
        peer("bare_zeromq") as bare,
        peer("bare_zeromq", "curve") as bare_curve,
    ):
        with rivals() as others:
            for (name, work), secret in zip(copies(plain).items(), copies(encrypted).values()):
                theirs = others(name)
                contenders = work, bare("bulk"), secret, bare_curve("bulk"), *theirs.values()
                time, floor, curve, curve_floor, *rest = by_turns(*contenders, rounds=3, repeats=2)
                title = f"{name}, 64 MiB"
                reference = f"bare ZeroMQ, encrypted: {rate(curve_floor)}"
                yield at_least(title, rate(curve), reference, curve_floor / curve, 0.75)
                yield at_least(f"{title}, `--insecure`", rate(time), f"bare ZeroMQ: {rate(floor)}", floor / time, 0.6)
                for rival, slow in zip(theirs, rest):
                    yield from against_plain(title, rate, (curve, time), rival, slow, 1)
        yield from all_reduces(plain, encrypted, bare("ring"))
