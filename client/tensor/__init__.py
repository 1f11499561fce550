"""Tensor: the core in `base.py`, which holds all of its state, and groups of methods, which hold none.

No group inherits from another or shares a name with it, so their order means nothing. `mixin.py` says how one is typed.
"""

# The deep trees of imports come first. From within a group's imports, CPython would keep remapping its stack for them.
import numpy  # noqa: F401

import tgd.client.cluster
import tgd.client.kernels.choices  # noqa: F401
from tgd.client.tensor.assignment import Assignment
from tgd.client.tensor.autograd import Autograd
from tgd.client.tensor.base import TensorBase
from tgd.client.tensor.exchange import Exchange
from tgd.client.tensor.operations.activations import Activations
from tgd.client.tensor.operations.arithmetic import Arithmetic
from tgd.client.tensor.operations.casting import Casting
from tgd.client.tensor.operations.creation import Creation
from tgd.client.tensor.operations.custom import CustomKernels
from tgd.client.tensor.operations.functions import Functions
from tgd.client.tensor.operations.indexing import Indexing
from tgd.client.tensor.operations.joining import Joining
from tgd.client.tensor.operations.movement import Movement
from tgd.client.tensor.operations.networks import Networks
from tgd.client.tensor.operations.operators import Operators
from tgd.client.tensor.operations.ordering import Ordering
from tgd.client.tensor.operations.products import Products
from tgd.client.tensor.operations.random import Random
from tgd.client.tensor.operations.reductions import Reductions
from tgd.client.tensor.operations.spatial import Spatial
from tgd.client.tensor.storage import Storage
from tgd.client.tensor.synonyms import with_synonyms

__all__ = ["Tensor"]


@with_synonyms
class Tensor(
    TensorBase,
    Activations,
    Arithmetic,
    Assignment,
    Autograd,
    Casting,
    Creation,
    CustomKernels,
    Exchange,
    Functions,
    Indexing,
    Joining,
    Movement,
    Networks,
    Operators,
    Ordering,
    Products,
    Random,
    Reductions,
    Spatial,
    Storage,
):
    """An array on a device. Operations are lazy: they run, fused, when a value is read or `realize()` is called."""

    __slots__ = ()
