"""The type of `self` in a group of Tensor's methods.

A group is a mixin with no base class. Its methods say `self: Self`, and may then call those of any other group.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from tgd.client.lazy.nodes import LazyNode
    from tgd.client.tensor import Tensor

    # A type checker lets `self` be more than the mixin itself only if its type is a protocol.
    class AnyTensor(Tensor, Protocol):  # type: ignore[misc]
        @property
        def _node(self) -> LazyNode: ...
        def __len__(self) -> int: ...


Self = TypeVar("Self", bound="AnyTensor")
