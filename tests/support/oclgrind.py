"""Runs launches on Oclgrind, which reports races and accesses out of bounds.

Each gets buffers of exactly the sizes that its kernel declares, which a daemon's pool would round up. It is a process
of its own, since a process looks for drivers only once.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

needs_oclgrind = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind: apt install oclgrind")


def launch_of(item, kernel):
    """As plain data. A buffer has its type and its size, and a scalar its value."""
    from tgd import Buffer
    from tgd.compiler.render.printer import program_source

    args = [
        (node.dtype.dtype.str if node.dtype.name != "bfloat16" else "<u2", node.arg.size)
        if isinstance(arg, Buffer)
        else arg
        for (node, _), arg in zip(kernel.parameters, item.args)
    ]
    return program_source([kernel.function]), item.name, args, item.global_size, item.local_size


def complaints(launches):
    """All that Oclgrind has to say about them."""
    with tempfile.TemporaryDirectory() as folder:
        (jobs := Path(folder, "jobs")).write_bytes(pickle.dumps(launches))
        command = ["oclgrind", "--data-races", "--max-errors", "3", sys.executable, "-P", __file__, jobs]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYOPENCL_NO_CACHE": "1"})
    assert (result.returncode, result.stdout) == (0, f"{len(launches)}\n"), result.stderr
    return result.stderr


def _run(launches):
    import pyopencl as cl

    [platform] = [platform for platform in cl.get_platforms() if platform.name == "Oclgrind"]
    context = cl.Context(platform.get_devices())
    queue, numbers = cl.CommandQueue(context), np.random.default_rng(0)
    for source, name, args, global_size, local_size in launches:
        arrays = [numbers.integers(0, 50, max(arg[1], 1)).astype(arg[0]) if type(arg) is tuple else arg for arg in args]
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        given = [cl.Buffer(context, flags, hostbuf=array) if array.ndim else array for array in arrays]
        # Its optimiser would move and merge the accesses that are to be checked.
        kernel = cl.Kernel(cl.Program(context, source).build(["-cl-opt-disable", "-w"]), name)
        if all(global_size):
            kernel(queue, global_size, local_size, *given).wait()
    print(len(launches))


if __name__ == "__main__":
    _run(pickle.loads(Path(sys.argv[1]).read_bytes()))
