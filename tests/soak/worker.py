"""One client of the soak: connects, checks all that it computes, and connects again after a fault.

It prints a line for each round or fault, and ends when its standard input does.
"""

import random
import select
import sys
import warnings

import numpy as np
import psutil
import zmq

import tgd
from tgd import Tensor

TIMEOUT, LEASE = 6, 10


def work(devices, pick):
    """Each round builds on the last, so that a lost or repeated command shows. Integers leave no doubt."""
    size = pick.choice([64, 1 << 20])
    numbers = np.random.default_rng(pick.randrange(1 << 32))
    expected = numbers.integers(0, 1 << 32, size, np.uint32)
    stir = tgd.jit(lambda x, y: (x * 31).to(y.device) + y)
    state = Tensor(expected, devices[0])
    for _ in range(pick.randrange(5, 60)):
        arrays = [numbers.integers(0, 1 << 32, size, np.uint32) for _ in devices]
        totals = tgd.all_reduce([Tensor(array, device) for array, device in zip(arrays, devices)])
        state, expected = stir(state, pick.choice(totals)), expected * 31 + sum(arrays)
        yield np.array_equal(state.numpy(), expected)


def main():
    warnings.filterwarnings("ignore", ".*keeps being captured")  # for each pair of devices
    zmq.Frame(bytes(1 << 20), copy=False)  # which has pyzmq start its one thread now, with its descriptors
    pick, hosts = random.Random(sys.argv[1]), sys.argv[2:]
    while not select.select([sys.stdin], [], [], 0)[0]:
        try:
            with tgd.connect(*pick.sample(hosts, pick.randint(1, len(hosts))), timeout=TIMEOUT, lease=LEASE) as cluster:
                for is_right in work(cluster.devices, pick):
                    print("right" if is_right else "WRONG", flush=True)
        except (tgd.HostLost, tgd.DeviceError) as error:
            print(type(error).__name__, flush=True)
        print("descriptors", psutil.Process().num_fds(), flush=True)


if __name__ == "__main__":
    main()
