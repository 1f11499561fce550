"""Tiny kernels and a read of 1 KiB, against their floor: the bare launches, and one ZeroMQ round trip."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyopencl as cl

import tgd
from benchmarks.harness import Result, at_least, at_most, by_turns, duration, peer, tcp_cluster
from benchmarks.rivals import rivals
from tgd import Tensor

COUNT = 256
WORKS = {"1": ("replay 1 kernel and read", 1, 2), "eager": ("eager op and read", 1, 4)}
WORKS["200"] = ("replay 200 kernels and read", 200, 1.5)


@tgd.jit
def chain(x: Tensor, kernels: int) -> Tensor:
    for _ in range(kernels):
        x = (x + 1).contiguous()
    return x


class BareLaunches:
    """The very kernel that tgd runs, on the same driver, with its arguments set beforehand."""

    def __init__(self, item: tgd.ExecItem) -> None:
        assert item.program
        driver = item.program.device.info.driver
        devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
        context = cl.Context([next(device for device in devices if driver.endswith(device.driver_version))])
        self.queue, self.item, self.result = cl.CommandQueue(context), item, np.zeros(COUNT, np.float32)
        self.buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=self.result) for _ in range(2)]
        program = cl.Program(context, item.program.source).build()
        self.kernels = [cl.Kernel(program, item.name) for _ in range(2)]
        self.kernels[0].set_args(*self.buffers[::-1])
        self.kernels[1].set_args(*self.buffers)

    def __call__(self, count: int) -> np.ndarray:
        queue, grid, group = self.queue, self.item.global_size, self.item.local_size
        for kernel in (self.kernels * count)[:count]:
            cl.enqueue_nd_range_kernel(queue, kernel, grid, group)
        cl.enqueue_copy(queue, self.result, self.buffers[count % 2])
        return self.result


def ours(cluster: tgd.Cluster, name: str, kernels: int) -> Callable[[], np.ndarray]:
    x = Tensor(np.zeros(COUNT, np.float32), cluster.devices[0])
    work = (lambda: (x + 1).numpy()) if name == "eager" else (lambda: chain(x, kernels).numpy())
    before = cluster.stats()["kernels"]
    assert (work() == kernels).all() and cluster.stats()["kernels"] - before == kernels
    return work


def measure() -> Iterator[Result]:
    with (
        tcp_cluster(1) as plain,
        tcp_cluster(1, is_encrypted=True) as encrypted,
        peer("bare_zeromq") as bare,
        rivals() as others,
    ):
        launches = BareLaunches((Tensor(np.zeros(COUNT, np.float32)) + 1).schedule()[0])
        assert (launches(200) == 200).all()
        for name, (title, kernels, limit) in WORKS.items():
            theirs = others(name)
            contenders = [ours(plain, name, kernels), ours(encrypted, name, kernels), partial(launches, kernels)]
            time, curve, launch, trip, *rest = by_turns(
                *contenders, bare("trip"), *theirs.values(), rounds=7, repeats=20 if kernels > 1 else 200
            )
            floor = f"floor: {duration(launch)} + {duration(trip)}"
            yield at_most(title, f"{duration(time)}; CURVE {duration(curve)}", floor, time / (launch + trip), limit)
            for rival, slow in zip(theirs, rest):
                yield at_least(f"{title}, speed", duration(time), f"{rival}: {duration(slow)}", slow / time, 1)
