"""PyTorch's Gloo all-reduce, between this process and a child. The work is named by its size in bytes."""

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
    tensors = {size: torch.ones(int(size) // 4) for size in sys.argv[1:]}
    for tensor in tensors.values():
        distributed.all_reduce(tensor)
        assert (tensor == 2).all()
        tensor.zero_()  # or the sums would overflow

    def reduce(size: str) -> None:
        os.write(tell, size.rjust(16).encode())
        distributed.all_reduce(tensors[size])

    if child:
        take_turns({size: lambda size=size: reduce(size) for size in tensors})
        os.close(tell)
        os.wait()
    else:
        os.close(tell)
        while size := os.read(told, 16).decode().strip():
            distributed.all_reduce(tensors[size])
        os._exit(0)


with tempfile.TemporaryDirectory() as temporary:
    main(temporary)
