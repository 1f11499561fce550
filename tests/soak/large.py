"""A tensor of 3 GiB goes up, across and down. How much does each process buffer on the way?"""

import contextlib
import os
import re
from pathlib import Path

import numpy as np
from support.daemons import secure
from support.proxy import Proxy

import tgd

SIZE, LIMIT = 3 << 30, 256 << 20


def memory(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def check(folder):
    """The first host is reached only through its relay, and the second directly. Yields what is amiss."""
    with contextlib.ExitStack() as stack:
        a, b = (stack.enter_context(secure(folder / name)) for name in ("large-a", "large-b"))
        tunnel = stack.enter_context(Proxy(a.address))
        first, second = stack.enter_context(tgd.connect(a.by(tunnel.address), b.invited)).devices
        tgd.Tensor([1], first).to(second).item()
        # Each with what it holds by right: the client has the array twice.
        holders = {"client": (os.getpid(), 2 * SIZE)}
        for name, daemon in (("first", a), ("second", b)):
            holders[f"{name} supervisor"] = daemon.process.pid, 0
            holders[f"{name} engine"] = daemon.status().clients[0].engine, SIZE
        before = {name: memory(pid, "VmRSS") for name, (pid, _) in holders.items()}
        sent = np.arange(SIZE // 4, dtype=np.uint32)
        start = tgd.Tensor(sent, first)
        received = start.to(second).numpy()
        for name, (pid, held) in holders.items():
            buffered = memory(pid, "VmHWM") - before[name] - held
            print(f"3 GiB: the {name} buffered {max(buffered, 0) / (1 << 20):.0f} MiB at most")
            if buffered >= LIMIT:
                yield f"the {name} buffered too much"
        if not all(np.array_equal(*parts) for parts in zip(np.split(sent, 96), np.split(received, 96))):
            yield "the large tensor was damaged"
