"""The speed of each path: from the client to a device, between devices, and over all of them in a collective."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tgd.bench.timing import check, seconds
from tgd.client import collectives
from tgd.client.cluster import Cluster, Device
from tgd.client.jit import jit
from tgd.client.tensor import Tensor
from tgd.runtime.items import ExecItem

Row = dict[str, Any]


def latency(device: Device) -> Row:
    """One kernel on 256 floats, replayed and read."""

    @jit
    def step(x: Tensor) -> Tensor:
        return x + 1

    x = Tensor(np.zeros(256, np.float32), device)
    check(f"a kernel on {device}", step(x).numpy(), np.ones(256))
    return {"device": str(device), "time_us": 1e6 * seconds(lambda: step(x).numpy())}


def client_copies(cluster: Cluster, device: Device, size: int) -> Row:
    data, buffer, back = _noise(size), device.alloc(size), np.empty(size, np.uint8)
    up, down = seconds(lambda: buffer.write(data), cluster), seconds(lambda: buffer.read_into(back))
    check(f"a copy to {device} and back", np.array_equal(back, data), True)
    return {"device": str(device), "bytes": size, "upload_gb_s": size / up / 1e9, "download_gb_s": size / down / 1e9}


def device_copies(cluster: Cluster, source: Device, size: int) -> Iterator[Row]:
    data, buffer = _noise(size), source.alloc(size)
    buffer.write(data)
    for target in cluster.devices:
        copy = target.alloc(size)
        taken = seconds(cluster.capture([ExecItem.copy(copy, buffer)]).replay, cluster)
        check(f"a copy from {source} to {target}", copy.read() == data.data, True)
        yield {"from": str(source), "to": str(target), "bytes": size, "gb_s": size / taken / 1e9}


def collective_sweep(cluster: Cluster, size: int) -> Iterator[Row]:
    """As in nccl-tests, `size` is that of the whole array, algbw is that over the time, and busbw is a link's load."""
    devices, count = cluster.devices, len(cluster.devices)
    share = max(size // 4 // count, 1)
    # Small whole numbers, whose sums are exact in any order.
    arrays = np.random.default_rng(0).integers(0, 256, (count, count, share), np.uint8).astype(np.float32)
    wholes, total = arrays.reshape(count, -1), arrays.sum(0)
    cases: dict[str, tuple[Callable[[list[Tensor]], list[Tensor]], Any, Sequence[Any] | Any, float]] = {
        "all_reduce": (collectives.all_reduce, wholes, [total] * count, 2 * (count - 1) / count),
        "all_gather": (collectives.all_gather, arrays[0], [wholes[0]] * count, (count - 1) / count),
        "reduce_scatter": (collectives.reduce_scatter, wholes, total, (count - 1) / count),
        "broadcast": (lambda ts: collectives.broadcast(ts[0], devices), wholes[:1], [wholes[0]] * count, 1),
        "all_to_all": (collectives.all_to_all, wholes, arrays.swapaxes(0, 1), (count - 1) / count),
    }
    for name, (collective, inputs, expected, load) in cases.items():
        run = partial(jit(collective), [Tensor(array, device) for array, device in zip(inputs, devices)])
        taken = seconds(run, cluster)
        for got, right in zip(run(), expected):
            check(name, np.array_equal(got.numpy(), right.ravel()), True)
        rate = wholes[0].nbytes / taken / 1e9
        yield {
            "name": name,
            "bytes": wholes[0].nbytes,
            "time_us": 1e6 * taken,
            "algbw_gb_s": rate,
            "busbw_gb_s": rate * load,
        }


def _noise(size: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).integers(0, 256, size, np.uint8)
