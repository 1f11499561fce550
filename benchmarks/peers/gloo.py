"""PyTorch's Gloo all-reduce, between this process and a child.

A work is named SIZExCOUNT: so many bytes, reduced so many times in a row.
"""

import os
import sys
import tempfile

from turns import take_turns


def main(folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    (told, tell), child = os.pipe(), os.fork()
    import torch
    from torch import distributed

    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=int(not child), world_size=2)
    counts = {name: int(name.split("x")[1]) for name in sys.argv[1:]}
    tensors = {name: torch.ones(int(name.split("x")[0]) // 4) for name in counts}

    def reduce(name: str) -> None:
        for _ in range(counts[name]):
            distributed.all_reduce(tensors[name])

    def lead(name: str) -> None:
        os.write(tell, name.rjust(16).encode())
        reduce(name)

    for name, tensor in tensors.items():
        reduce(name)
        assert (tensor == 2 ** counts[name]).all()
        tensor.zero_()  # or the sums would overflow
    if child:
        take_turns({name: lambda name=name: lead(name) for name in tensors})
        os.close(tell)
        os.wait()
    else:
        os.close(tell)
        while name := os.read(told, 16).decode().strip():
            reduce(name)
        os._exit(0)


with tempfile.TemporaryDirectory() as temporary:
    main(temporary)
