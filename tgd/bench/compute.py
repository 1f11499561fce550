"""The speed of each device's arithmetic, and of training on more and more of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tgd import nn
from tgd.bench.links import Row
from tgd.bench.timing import check, seconds
from tgd.client.cluster import Cluster, Device
from tgd.client.jit import jit
from tgd.client.tensor import Tensor


def matmul(cluster: Cluster, device: Device, size: int) -> Row:
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    x, y = Tensor(a, device), Tensor(b, device)
    taken = seconds(lambda: (x @ y).realize(), cluster)
    check(f"a matmul on {device}", (x @ y).numpy()[::16], a[::16] @ b, 1e-3)
    return {"device": str(device), "size": size, "gflop_s": 2 * size**3 / taken / 1e9}


def training_step(devices: Sequence[Device], width: int, batch: int) -> Callable[[], float]:
    """A data-parallel step of a three-layer network, which gives its loss. It is the same on any devices."""
    generator = np.random.default_rng(0)
    weights = [
        Tensor(w / np.float32(width**0.5), devices) for w in generator.standard_normal((3, width, width), np.float32)
    ]
    inputs = Tensor(generator.standard_normal((batch, width), np.float32), devices[0]).shard(devices, 0)
    optimizer = nn.optim.SGD(weights, lr=0.1)
    inputs.realize(*weights)

    @jit
    def step(x: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = (((x @ weights[0]).relu() @ weights[1]).relu() @ weights[2]).mse_loss(x).backward()
        optimizer.step()
        return loss

    return lambda: float(step(inputs))


def training_scaling(cluster: Cluster, width: int, batch: int) -> Iterator[Row]:
    total = len(cluster.devices)
    for count in sorted({total, *(1 << power for power in range(total.bit_length()))}):
        step = training_step(cluster.devices[:count], width, batch)
        losses, taken = [step() for _ in range(3)], seconds(step, cluster)
        if count == 1:
            first_losses, first_taken = losses, taken
        check(f"training on {count} devices", losses, first_losses, 1e-4)
        yield {"devices": count, "batch": batch, "step_ms": 1e3 * taken, "speedup": first_taken / taken}
