"""Most tensors that a graph closes over are as they were at its last replay, and need not be looked at one by one."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import attrgetter, call

from tgd.client.tensor import Tensor
from tgd.runtime.buffer import Buffer

_NODE = attrgetter("_uop")
_FLAGS = attrgetter("_requires_grad", "_uop.lineage")  # all of a computed tensor's kind that can change under one node


class Snapshot:
    """Computed tensors as they are now, and their buffers. It keeps no memory from being freed, or overwritten."""

    def __init__(self, tensors: Sequence[Tensor], bindings: dict[Buffer, Buffer]) -> None:
        def let_go(_: object) -> None:
            bindings.clear()

        self.bindings = bindings
        self._nodes = [weakref.ref(tensor._uop, let_go) for tensor in tensors]
        self._flags = list(map(_FLAGS, tensors))

    def shows(self, tensors: Sequence[Tensor]) -> bool:
        is_same = list(map(_NODE, tensors)) == list(map(call, self._nodes))
        return is_same and list(map(_FLAGS, tensors)) == self._flags
