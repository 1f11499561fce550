"""Data-parallel training that goes on when hosts are lost, and takes them back when they return.

Start a daemon on each of several machines, and run `python elastic_training.py HOST HOST ...`. Then kill any daemons
but the last, and start them again. The losses are those of a run that nothing has disturbed, and no file is written.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import tgd
from tgd import Tensor, nn

STEPS, BATCH, FEATURES, HIDDEN = 20_000, 96, 16, 64


class Report(NamedTuple):
    step: int
    loss: float
    hosts: int


def make_model() -> list:
    Tensor.manual_seed(0)
    return [nn.Linear(FEATURES, HIDDEN), Tensor.tanh, nn.Linear(HIDDEN, 1)]


def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    """It depends on the step's number alone, so a step that a loss has cut short can be taken again."""
    x = np.random.default_rng(step).standard_normal((BATCH, FEATURES), np.float32)
    return x, np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]


def train(cluster: tgd.Cluster, model: list, steps: int = STEPS) -> Iterator[Report]:
    optimizer = nn.optim.Adam(nn.state.get_parameters(model), lr=0.003)
    # A step that fails may still have counted on some hosts. So the count is kept with the weights.
    taken = Tensor(0)

    @tgd.jit
    def train_step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = x.sequential(model).mse_loss(y).backward()
        optimizer.step()
        taken.assign(taken + 1)
        return loss

    devices: tuple[tgd.Device, ...] = ()
    step = 0
    while step < steps:
        if not (living := cluster.reconnect()):
            raise tgd.HostLost("all hosts are lost")
        try:
            if living != devices:
                nn.replicate([model, taken], living, optimizer)
                step, devices = taken.item(), living
                continue
            loss = train_step(*(Tensor(array, devices[0]).shard(devices, 0) for array in batch(step))).item()
        except tgd.Error:
            if cluster.reconnect() == living:  # no host is lost, so going on would fail in the same way
                raise
            continue
        yield Report(step, loss, len({device.host for device in devices}))
        step += 1


if __name__ == "__main__":
    with tgd.connect(*sys.argv[1:], timeout=3) as cluster:
        hosts = 0
        for report in train(cluster, make_model()):
            if report.step % 200 == 0 or report.hosts != hosts:
                print(f"step {report.step:5}  loss {report.loss:.4f}  hosts {report.hosts}", flush=True)
            hosts = report.hosts
