"""The very kernel that tgd runs, launched straight through its driver with its arguments set beforehand, and a read."""

import ctypes
from collections.abc import Callable

import numpy as np

import tgd


def through_opencl(item: tgd.ExecItem) -> Callable[[], object]:
    import pyopencl as cl

    assert item.program
    driver = item.program.device.info.driver
    devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
    context = cl.Context([next(device for device in devices if driver.endswith(device.driver_version))])
    queue, result = cl.CommandQueue(context), np.zeros(item.writes[0].size, np.uint8)
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=result) for _ in item.args]
    kernel = cl.Kernel(cl.Program(context, item.program.source).build(), item.name)
    kernel.set_args(*buffers)

    def launch() -> None:
        cl.enqueue_nd_range_kernel(queue, kernel, item.global_size, item.local_size)
        cl.enqueue_copy(queue, result, buffers[0])

    return launch


def through_cuda(item: tgd.ExecItem) -> Callable[[], object]:
    from tgd.runtime.backends.cuda import cubins
    from tgd.runtime.backends.cuda.driver import Context, call, cu

    assert item.program
    call(cu.cuInit, 0)
    stream, size = Context(0).new_stream(), item.writes[0].size
    module = call(
        cu.cuModuleLoadData, cubins.build(item.program.source, item.program.device.info.target.architecture).code
    )
    kernel, result = call(cu.cuModuleGetFunction, module, item.name.encode()), call(cu.cuMemHostAlloc, size, 0)
    buffers = [ctypes.c_void_p(int(call(cu.cuMemAlloc, size))) for _ in item.args]
    arguments = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
    [threads], [block] = item.global_size, item.local_size

    def launch() -> None:
        call(cu.cuLaunchKernel, kernel, threads // block, 1, 1, block, 1, 1, 0, stream, ctypes.addressof(arguments), 0)
        call(cu.cuMemcpyDtoHAsync, result, buffers[0].value, size, stream)
        call(cu.cuStreamSynchronize, stream)

    return launch


BY_BACKEND = {"opencl": through_opencl, "cuda": through_cuda}
