"""PoCL-Remote, from the conda environment that is given. It listens on every interface, so run it in a namespace."""

import os
import subprocess
import sys
import time

import numpy as np
from turns import take_turns

prefix = sys.argv[1]
drivers = {"OCL_ICD_VENDORS": f"{prefix}/etc/OpenCL/vendors", "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
server = subprocess.Popen(
    [f"{prefix}/bin/pocld", "-a", "127.0.0.1", "-p", "7777"],
    env=os.environ | drivers | {"POCL_DEVICES": "cpu"},
    stdin=subprocess.DEVNULL,
    stdout=subprocess.DEVNULL,
)
# Its driver's threads may start before their own pipes exist, and then wait to be woken through descriptor 0.
sys.stdin, (sleeper, waker) = os.fdopen(os.dup(0)), os.pipe()
os.dup2(sleeper, 0)
nudger = subprocess.Popen(["sh", "-c", "while printf wake; do sleep 0.2; done"], stdout=waker)
try:
    time.sleep(3)
    os.environ |= drivers | {"POCL_DEVICES": "remote", "POCL_REMOTE0_PARAMETERS": "127.0.0.1:7777/0"}
    import pyopencl as cl

    [platform] = [platform for platform in cl.get_platforms() if "PoCL 3" not in platform.version]
    context = cl.Context(platform.get_devices())
    queue, small, large = cl.CommandQueue(context), np.zeros(256, np.float32), np.arange(16 << 20, dtype=np.int32)
    source = "__kernel void add(__global float *x) { x[get_global_id(0)] += 1; }"
    kernel = cl.Kernel(cl.Program(context, source).build(), "add")
    near, far = (cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for array in (small, large))
    kernel.set_args(near)
    back = np.empty_like(large)

    def run(count: int) -> None:
        before = small[-1]
        for _ in range(count):
            cl.enqueue_nd_range_kernel(queue, kernel, (256,), (64,))
        cl.enqueue_copy(queue, small, near)
        assert small[-1] == before + count

    def upload() -> None:
        cl.enqueue_copy(queue, far, large)

    def download() -> None:
        cl.enqueue_copy(queue, back, far)

    upload(), download()
    nudger.kill()
    assert np.array_equal(back, large)
    take_turns({"1": lambda: run(1), "200": lambda: run(200), "upload": upload, "download": download})
finally:
    server.kill()
    nudger.kill()
    sys.stdout.flush()
    if sys.exception() is None:
        os._exit(0)  # its driver would wait for the server to come back
