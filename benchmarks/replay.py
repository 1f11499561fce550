"""Replaying 200 tiny kernels and reading 1 KiB, against its floor: the bare launches, and one ZeroMQ round trip."""

import subprocess
import sys
from collections.abc import Iterator

import numpy as np
import pyopencl as cl
import zmq

import tgd
from benchmarks.harness import Result, by_turns, tcp_cluster
from tgd import Tensor

KERNELS, COUNT = 200, 256
ECHO = """
import sys, zmq
socket = zmq.Context().socket(zmq.DEALER)
socket.connect(sys.argv[1])
while socket.recv():
    socket.send(bytes(1024))
"""


@tgd.jit
def chain(x: Tensor) -> Tensor:
    for _ in range(KERNELS):
        x = (x + 1).contiguous()
    return x


class BareLaunches:
    """The very kernel that tgd runs, on the same driver, with its arguments set beforehand."""

    def __init__(self, item: tgd.ExecItem) -> None:
        assert item.program
        driver = item.program.device.info.driver
        devices = (device for platform in cl.get_platforms() for device in platform.get_devices(cl.device_type.CPU))
        context = cl.Context([next(device for device in devices if driver.endswith(device.driver_version))])
        self.queue, self.item, self.result = cl.CommandQueue(context), item, np.zeros(COUNT, np.float32)
        self.buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=self.result) for _ in range(2)]
        program = cl.Program(context, item.program.source).build()
        self.kernels = [cl.Kernel(program, item.name) for _ in range(2)] * (KERNELS // 2)
        self.kernels[0].set_args(*self.buffers[::-1])
        self.kernels[1].set_args(*self.buffers)

    def __call__(self) -> None:
        queue, grid, group = self.queue, self.item.global_size, self.item.local_size
        for kernel in self.kernels:
            cl.enqueue_nd_range_kernel(queue, kernel, grid, group)
        cl.enqueue_copy(queue, self.result, self.buffers[0])


def measure() -> Iterator[Result]:
    with tcp_cluster(1) as cluster, zmq.Context.instance().socket(zmq.DEALER) as socket:
        x = Tensor(np.zeros(COUNT, np.float32))
        launches = BareLaunches((x + 1).schedule()[0])
        launches()
        assert (chain(x).numpy() == KERNELS).all() and (launches.result == KERNELS).all()
        assert cluster.stats()["kernels"] == KERNELS
        with subprocess.Popen(
            [sys.executable, "-c", ECHO, f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"]
        ):

            def round_trip() -> None:
                socket.send(b"go")
                socket.recv()

            try:
                ours, *parts = by_turns(lambda: chain(x).numpy(), launches, round_trip, rounds=7, repeats=100)
            finally:
                socket.send(b"")
    floor = f"floor: {1e6 * parts[0]:.0f} + {1e6 * parts[1]:.0f} µs"
    ratio = ours / sum(parts)
    yield Result(
        f"replay {KERNELS} kernels and read", f"{1e6 * ours:.0f} µs", floor, f"{ratio:.2f}×", "≤ 3×", ratio <= 3
    )
