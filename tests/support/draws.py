"""The random numbers of the tests. Each test gets its own, whichever tests ran before it."""

import numpy as np

generator = np.random.default_rng(0)


def reseed(name):
    generator.bit_generator.state = np.random.PCG64(list(name.encode())).state
