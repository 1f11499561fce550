"""Most tensors that a graph closes over are as they were at its last replay, and need not be looked at one by one.

After a model's kernels have run, no tensor is in a cache of the CPU. So each tells its graphs when it changes.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from tgd.client.cluster.host_graph import UnchangingBindings
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Lineage
from tgd.runtime.buffer import Buffer


class StaticInputs:
    """Computed tensors as they are now, and their buffers. It keeps no memory from being freed, or overwritten."""

    def __init__(self, tensors: Sequence[Tensor], bindings: dict[Buffer, Buffer]) -> None:
        self.ids = frozenset(map(id, tensors))
        self._unchanging: UnchangingBindings | None = UnchangingBindings(bindings)
        expire = weakref.WeakMethod(self._expire)
        self._tensors = [weakref.ref(tensor, lambda _: (method := expire()) and method()) for tensor in tensors]
        # A backward pass changes this under a tensor, which is not told.
        self._lineages = [
            (weakref.ref(t._own_node), t._own_node.lineage) for t in tensors if t._own_node.lineage > Lineage.NONE
        ]
        for tensor in tensors:
            tensor._tell_of_change(self._expire)

    @property
    def unchanging(self) -> UnchangingBindings | None:
        """The tensors' buffers, unless a tensor has changed or is gone."""
        is_changed = any((node := ref()) is None or node.lineage is not lineage for ref, lineage in self._lineages)
        return None if is_changed else self._unchanging

    def _expire(self) -> None:
        self._unchanging = None
