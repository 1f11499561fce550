"""The memory behind PyTorch's tensors on the device, and the values that it holds.

A tensor here is an ordinary `torch.Tensor`. Its storage has an address that no process can have, and carries a Memory.
So PyTorch itself makes views and keeps track of aliases, and a write through any of them gives the Memory a new Value.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import Number
from tgd.torch.lazy.recipes import Layout, Recipe, Ref, Step
from tgd.torch.lazy.types import torch_device
from tgd.torch.lazy.windows import Ints, Window, window_of

# These kernels change sizes and strides, and never look at the data. So the CPU's serve here too.
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset.redispatch

_calls = itertools.count()
_addresses = itertools.count(1 << 62, 1 << 6)  # libraries tell shared storages by their addresses


class Call:
    """An operation that has yet to run."""

    __slots__ = ("number", "numbers", "operands", "recipe")

    def __init__(self, recipe: Recipe, operands: Sequence[Value], numbers: Sequence[Number]) -> None:
        self.recipe, self.operands, self.numbers, self.number = recipe, operands, numbers, next(_calls)


class Value:
    """Bytes that never change.

    Their `source` is the Call that will give them, as its result at `position`, and later the Buffer that holds them,
    or the error that came instead. It is None if they were never set, and a Tensor while an operation is traced.
    """

    __slots__ = ("__weakref__", "device", "position", "size", "source")

    def __init__(
        self, device: Device, size: int, source: Call | Buffer | Tensor | Exception | None = None, position: int = 0
    ) -> None:
        self.device, self.size, self.source, self.position = device, size, source if size else None, position


class Memory:
    __slots__ = ("__weakref__", "replaced", "value")

    def __init__(self, value: Value) -> None:
        self.value = value
        self.replaced: Value | None = None  # its latest computed value, whose buffer the next may take over


def new_storage(memory: Memory) -> torch.UntypedStorage:
    value = memory.value
    storage = torch._C._construct_storage_from_data_pointer(next(_addresses), torch_device(value.device), value.size)
    storage.memory = memory
    return storage


def on_storage(storage: torch.UntypedStorage, shape: Ints, strides: Ints, dtype: torch.dtype) -> torch.Tensor:
    tensor = _blank(storage.device, dtype, torch.is_inference_mode_enabled()).data
    return _set_storage(ON_CPU, tensor, storage, 0, shape, strides)


def new_tensor(layout: Layout, memory: Memory) -> torch.Tensor:
    return on_storage(new_storage(memory), layout.shape, layout.strides, layout.dtype)


def size_of(layout: Layout) -> int:
    return math.prod(layout.shape) * int(layout.dtype.itemsize)


class _Wrapper(torch.Tensor):  # type: ignore[misc]
    """Only a subclass that handles dispatch can be made on any device from Python."""

    @classmethod
    def __torch_dispatch__(cls, *call: object) -> Any:
        return NotImplemented


@functools.cache
def _blank(device: torch.device, dtype: torch.dtype, is_for_inference: bool) -> torch.Tensor:
    """A view of a wrapper is a plain tensor. One that is made in inference mode stays marked as such."""
    wrapper = torch.Tensor._make_wrapper_subclass(_Wrapper, (0,), device=device, dtype=dtype)
    return torch.library.get_kernel("aten::as_strided", "CPU").call_boxed(ON_CPU, wrapper, (0,), (1,), 0)


def memory_of(tensor: torch.Tensor) -> Memory:
    memory: Memory = tensor.untyped_storage().memory
    return memory


def window_on(tensor: torch.Tensor, value: Value, can_move: bool = False) -> tuple[Window, Ints]:
    return window_of(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, value.size, can_move)


class Work(NamedTuple):
    """The calls that some values need. Its steps and roots name no buffer and no number, so they identify a graph."""

    steps: tuple[Step, ...]
    roots: tuple[Ref, ...]
    calls: list[Call]
    leaves: dict[Value, int]


def work_for(values: Iterable[Value]) -> Work:
    values = list(values)
    positions: dict[Call, int] = {}
    stack = [value.source for value in values]
    while stack:
        if type(source := stack.pop()) is Call and source not in positions:
            positions[source] = 0
            stack += [operand.source for operand in source.operands]
    calls = sorted(positions, key=operator.attrgetter("number"))
    positions = {call: at for at, call in enumerate(calls)}
    leaves: dict[Value, int] = {}

    def ref(value: Value) -> Ref:
        if type(source := value.source) is Call:
            return positions[source], value.position
        return None if source is None else leaves.setdefault(value, len(leaves))

    steps = tuple([(call.recipe, tuple([ref(value) for value in call.operands])) for call in calls])
    return Work(steps, tuple(map(ref, values)), calls, leaves)
