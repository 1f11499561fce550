"""Memory that the driver owns, as on a GPU. A daemon on a CPU shares host memory, and never takes these paths."""

import itertools

import numpy as np

from tgd.daemon.discovery import discover
from tgd.runtime.opencl.device import Memory, open_devices


def test_data_moves_between_every_kind_of_memory():
    [offer] = discover([], cpu_devices=1).offers
    # Each call makes a context of its own, as another platform would have.
    devices = [
        open_devices([(offer.platform, offer.index, shares)])[0] for shares in (False, False, offer.shares_memory)
    ]
    data = np.random.default_rng(0).bytes(17 << 20)
    for first, second in itertools.product(devices, repeat=2):
        source, target = Memory(first, len(data) + 8), Memory(second, len(data) + 8)
        source.store(3, memoryview(data))
        target.copy_from(5, source, 3, len(data))
        assert bytes(target.load(5, len(data))) == data
