"""64 MiB up, down and between hosts, and all-reduce on two hosts: against bare ZeroMQ, Gloo and the rivals."""

from collections.abc import Callable, Iterator

import numpy as np

import tgd
from benchmarks.harness import Result, at_least, at_most, by_turns, duration, peer, tcp_cluster
from benchmarks.rivals import rivals
from tgd import ExecItem, Tensor
from tgd.runtime.devices import format_bytes

SIZE = 64 << 20
REDUCED = {4 << 10: 100, 1 << 20: 20, SIZE: 2}  # with how often each is repeated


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


def all_reduce(cluster: tgd.Cluster, size: int) -> Callable[[], object]:
    parts = [Tensor(np.ones(size // 4, np.float32), device) for device in cluster.devices]
    reduce = tgd.jit(tgd.all_reduce)
    assert all((total.numpy() == 2).all() for total in reduce(parts))
    return lambda: (reduce(parts), cluster.synchronize())


def measure() -> Iterator[Result]:
    with (
        tcp_cluster(2) as plain,
        tcp_cluster(2, is_encrypted=True) as encrypted,
        peer("bare_zeromq") as bare,
        peer("bare_zeromq", "curve") as bare_curve,
    ):
        with rivals() as others:
            for (name, work), secret in zip(copies(plain).items(), copies(encrypted).values()):
                theirs = others(name)
                contenders = work, bare("bulk"), secret, bare_curve("bulk"), *theirs.values()
                time, floor, curve, curve_floor, *rest = by_turns(*contenders, rounds=5, repeats=2)
                title = f"{name}, 64 MiB"
                yield at_least(title, rate(time), f"bare ZeroMQ: {rate(floor)}", floor / time, 0.6)
                yield at_least(f"{title}, CURVE", rate(curve), f"bare: {rate(curve_floor)}", curve_floor / curve, 0.75)
                for rival, slow in zip(theirs, rest):
                    yield at_least(title, rate(time), f"{rival}: {rate(slow)}", slow / time, 1)
        with peer("gloo", *map(str, REDUCED)) as gloo:
            for size, repeats in REDUCED.items():
                contenders = all_reduce(plain, size), all_reduce(encrypted, size), gloo(str(size))
                time, curve, slow, *ring = by_turns(
                    *contenders, *[bare("ring")] * (size == SIZE), rounds=7, repeats=repeats
                )
                title, figures = f"all-reduce, {format_bytes(size)}", f"{duration(time)}; CURVE {duration(curve)}"
                yield at_least(
                    f"{title}, speed", figures, f"Gloo: {duration(slow)}", slow / time, None if ring else 1.5
                )
                for floor in ring:
                    yield at_most(title, duration(time), f"bare ring: {duration(floor)}", time / floor, 1.25)
