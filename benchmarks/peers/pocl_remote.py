"""`pocl_remote.py PREFIX`: PoCL's remote driver and `pocld`, from that conda environment."""

import os
import sys

import numpy as np
import pyopencl as cl
from servers import start_server
from turns import take_turns

PORT, SOURCE = 7777, "__kernel void add(__global float *x) { x[get_global_id(0)] += 1; }"

prefix = sys.argv[1]
os.environ |= {"OCL_ICD_VENDORS": f"{prefix}/etc/OpenCL/vendors", "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
# Commands go to one port, and data to the next, which it opens last.
start_server(["pocld", "-a", "127.0.0.1", "-p", str(PORT)], PORT + 1, POCL_DEVICES="cpu")
os.environ |= {"POCL_DEVICES": "remote", "POCL_REMOTE0_PARAMETERS": f"127.0.0.1:{PORT}/0"}
[platform] = [platform for platform in cl.get_platforms() if "REMOTE" in platform.version]
context = cl.Context(platform.get_devices())
queue, kernel = cl.CommandQueue(context), cl.Kernel(cl.Program(context, SOURCE).build(), "add")
small, large = np.zeros(256, np.float32), np.arange(16 << 20, dtype=np.int32)
back = np.zeros_like(large)
counts, stored = (cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for array in (small, back))
kernel.set_args(counts)


def run(kernels: int) -> None:
    before = small[-1]
    for _ in range(kernels):
        cl.enqueue_nd_range_kernel(queue, kernel, small.shape, small.shape)
    cl.enqueue_copy(queue, small, counts)
    assert small[-1] == before + kernels


works = {
    "1": lambda: run(1),
    "200": lambda: run(200),
    "upload": lambda: cl.enqueue_copy(queue, stored, large),
    "download": lambda: cl.enqueue_copy(queue, back, stored),
}
for work in works.values():
    work()
assert (small == 201).all() and np.array_equal(back, large)
take_turns(works)
os._exit(0)  # its driver's threads would keep it alive
