"""64 MiB up, down and between hosts: against bare ZeroMQ and the rivals.

Each work's first row is encrypted, as by default, and its second is with `--insecure`. Bare ZeroMQ is timed both ways.
The rivals have no encryption, so only the second row has a target against them. All ratios are of speeds.
"""

from collections.abc import Callable, Iterator

import numpy as np

import tgd
from benchmarks.support.harness import Result, at_least, by_turns, peer, tcp_cluster
from benchmarks.support.rivals import rivals
from tgd import ExecItem

SIZE = 64 << 20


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


def measure() -> Iterator[Result]:
    with (
        tcp_cluster(2, is_encrypted=False) as plain,
        tcp_cluster(2) as encrypted,
        peer("bare_zeromq") as bare,
        peer("bare_zeromq", "curve") as bare_curve,
        rivals() as others,
    ):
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
