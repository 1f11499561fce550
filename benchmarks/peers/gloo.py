"""PyTorch's Gloo all-reduce, between this process and its children.

The first argument is the number of ranks. A work is named SIZExCOUNT: so many bytes, reduced so many times in a row.
"""

import os
import sys
import tempfile

from turns import take_turns


def main(folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks, rank, tells = int(sys.argv[1]), 0, []
    while not rank and len(tells) < ranks - 1:
        told, tell = os.pipe()
        tells.append(tell)
        rank = 0 if os.fork() else len(tells)
    import torch
    from torch import distributed

    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks)
    counts = {name: int(name.split("x")[1]) for name in sys.argv[2:]}
    tensors = {name: torch.ones(int(name.split("x")[0]) // 4) for name in counts}

    def reduce(name: str) -> None:
        for _ in range(counts[name]):
            distributed.all_reduce(tensors[name])

    def lead(name: str) -> None:
        for tell in tells:
            os.write(tell, name.rjust(16).encode())
        reduce(name)

    for name, tensor in tensors.items():
        reduce(name)
        assert (tensor == float(ranks ** counts[name])).all()
        tensor.zero_()  # or the sums would overflow
    if not rank:
        take_turns({name: lambda name=name: lead(name) for name in tensors})
    for tell in tells:
        os.close(tell)
    if rank:
        while name := os.read(told, 16).decode().strip():
            reduce(name)
        os._exit(0)
    for _ in tells:
        os.wait()


with tempfile.TemporaryDirectory() as temporary:
    main(temporary)
