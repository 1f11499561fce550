"""tinygrad 0.11, its last release with a remote device, served on the loopback by a child.

Its CPU device is faster at all of this than its OpenCL device.
"""

import asyncio
import os
import socket
import sys

import numpy as np
from turns import take_turns

listener = socket.create_server(("127.0.0.1", 0))
if not (child := os.fork()):
    from tinygrad.runtime.ops_remote import RemoteHandler

    async def serve() -> None:
        await (await asyncio.start_server(RemoteHandler("CPU"), sock=listener)).serve_forever()

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    asyncio.run(serve())

try:
    os.environ |= {"REMOTE": "1", "HOST": f"127.0.0.1:{listener.getsockname()[1]}"}
    from tinygrad import Tensor, TinyJit

    x, large = Tensor(np.zeros(256, np.float32)).realize(), np.arange(16 << 20, dtype=np.int32)
    stored = Tensor(large).realize()

    def chain(count: int) -> TinyJit:
        def add(x: Tensor) -> Tensor:
            for _ in range(count):
                x = (x + 1).contiguous()
            return x.realize()

        return TinyJit(add)

    one, many = chain(1), chain(200)
    for _ in range(3):
        assert (one(x).numpy() == 1).all() and (many(x).numpy() == 200).all()
    assert np.array_equal(stored.numpy(), large)
    take_turns(
        {
            "1": lambda: one(x).numpy(),
            "eager": lambda: (x + 1).numpy(),
            "200": lambda: many(x).numpy(),
            "upload": lambda: (Tensor(large).realize(), x.numpy()),  # only a read waits for it
            "download": stored.numpy,
        }
    )
finally:
    os.kill(child, 9)
    os.wait()
    if sys.exception() is None:
        os._exit(0)  # it would try to free its buffers
