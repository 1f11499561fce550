"""Tensor, assembled from a file for each topic. Each builds on the one before:

base, storage, exchange, movement, arithmetic, functions, creation, reductions, joining, indexing, ordering,
random, products, spatial, networks, custom, autograd.
"""

# The deep trees of imports come first. From the end of that chain, CPython would keep remapping its stack for them.
import numpy  # noqa: F401

import tgd.client.cluster
import tgd.client.kernels.choices  # noqa: F401
from tgd.client.tensor.autograd import Autograd
from tgd.client.tensor.synonyms import with_synonyms

__all__ = ["Tensor"]


@with_synonyms
class Tensor(Autograd):
    """An array on a device. Operations are lazy: they run, fused, when a value is read or `realize()` is called."""

    __slots__ = ()
