"""The operators that make, resize, view, copy and read tensors, and the registration of all the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tgd.torch.device.dispatch import dispatch, dispatch_lists, keep_backward_on_this_thread
from tgd.torch.device.frames import unseen_by_dynamo
from tgd.torch.lazy.memory import ON_CPU, Memory, Value, memory_of, new_storage, on_storage
from tgd.torch.lazy.tape import current_cluster
from tgd.torch.lazy.transfers import download, upload
from tgd.torch.lazy.types import NAME, tgd_device
from tgd.torch.lazy.windows import span
from tgd.torch.operators import COMPOSITIONS, LOWERINGS, REPLACEMENTS, complex_numbers
from tgd.torch.operators.table import Operator, aten, named, overloads
from tgd.torch.operators.variants import functional_form, takes_lists

_KEY = "PrivateUse1"
# The CPU's kernels for these only change or compare sizes, strides and storages.
_AS_ON_CPU = (
    "view.default as_strided.default _reshape_alias.default unfold.default is_set_to.default view_as_real.default "
    "view_as_complex.default set_.source_Storage set_.source_Tensor set_.source_Storage_storage_offset"
)
# PyTorch has kernels of these for any device, but its decompositions fuse better.
_DECOMPOSED = "native_layer_norm embedding_dense_backward"
_set_storage = aten.set_.source_Storage_storage_offset.redispatch


def _empty_strided(
    shape: Sequence[int], strides: Sequence[int], *, dtype: Any = None, device: Any, **options: Any
) -> torch.Tensor:
    dtype = dtype or torch.get_default_dtype()
    if min((*shape, *strides), default=0) < 0 or len(shape) != len(strides):
        raise RuntimeError(f"cannot make a tensor of sizes {shape} and strides {strides}")
    size = span(shape, strides) * dtype.itemsize
    keep_backward_on_this_thread()
    memory = Memory(Value(tgd_device(device, current_cluster()), size))
    return on_storage(new_storage(memory), tuple(shape), tuple(strides), dtype)


def _empty(shape: Sequence[int], *, memory_format: Any = None, **options: Any) -> torch.Tensor:
    return _empty_strided(shape, _strides(tuple(shape), memory_format), **options)


@functools.lru_cache(maxsize=4096)
def _strides(shape: tuple[int, ...], memory_format: Any) -> Any:
    return torch.empty(shape, dtype=torch.uint8, device="meta", memory_format=memory_format).stride()


def _resize(tensor: torch.Tensor, shape: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    if tensor.shape == tuple(shape) and memory_format is None:
        return tensor
    storage, strides, offset = tensor.untyped_storage(), _strides(tuple(shape), memory_format), tensor.storage_offset()
    memory, needed = memory_of(tensor), (offset + span(shape, strides)) * tensor.itemsize
    if 0 not in shape and needed > memory.value.size:
        larger = torch.empty(needed // tensor.itemsize, dtype=tensor.dtype, device=tensor.device)
        if count := memory.value.size // tensor.itemsize:
            larger[:count] = on_storage(new_storage(memory), (count,), (1,), tensor.dtype)
        # Its other views keep their storage, which now leads to the same memory as the new one.
        storage.memory = memory = memory_of(larger)
    if needed > storage.nbytes():
        storage = new_storage(memory)
    return _set_storage(ON_CPU, tensor, storage, offset, shape, strides)


def _reset(tensor: torch.Tensor) -> torch.Tensor:
    return _set_storage(ON_CPU, tensor, tensor.untyped_storage().new(), 0, (0,), (1,))


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    is_from_us, is_to_us = source.device.type == NAME, target.device.type == NAME
    if is_from_us and source.is_neg() != (is_to_us and target.is_neg()):
        source = (torch._neg_view(source) if source.is_neg() else source).neg()
    if target.is_meta:
        return target
    if source.is_complex() or target.is_complex():
        return complex_numbers.copy(target, source)
    if is_from_us and is_to_us:
        dispatch(aten.copy_.default, target, source)
    elif is_from_us:
        download(target, source)
    else:
        upload(target, -source if target.is_neg() else source)
    return target


def _to_copy(source: torch.Tensor, *, device: Any = None, **options: Any) -> torch.Tensor:
    """Every copy is as good as non-blocking, or has to wait anyway. So none needs pinned memory."""
    keep_backward_on_this_thread()
    kept = {name: options[name] for name in ("dtype", "memory_format") if options.get(name) is not None}
    device = source.device if device is None else device
    if source.device.type == device.type and not source.is_neg():
        return dispatch(aten._to_copy.default, source, device=device, **kept)
    return _copy(torch.empty_like(source, device=device, **kept), source)


def _clone(source: torch.Tensor, **options: Any) -> torch.Tensor:
    """PyTorch resolves a negated view, such as `z.conj().imag`, by cloning it before any other operator sees it."""
    if source.is_neg():
        return _clone(torch._neg_view(source), **options).neg()
    return dispatch(aten.clone.default, source, **options)


def _item(tensor: torch.Tensor) -> Any:
    download(copy := torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), tensor)
    return copy.item()


def _can_share_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """With this, `Module.to` gives each parameter new data and keeps the parameter itself. So tied ones stay tied."""
    is_plain = not any(torch._C._dispatch_keys(each).has(torch._C.DispatchKey.Python) for each in (tensor, other))
    kinds = {tensor.device.type, other.device.type}
    return is_plain and tensor.layout == other.layout and kinds <= {NAME, "cpu", "cuda"}


_OWN: dict[Operator, Callable[..., Any]] = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    aten.resize_.default: _resize,
    aten.set_.default: _reset,
    aten.copy_.default: _copy,
    aten._to_copy.default: _to_copy,
    aten.clone.default: _clone,
    aten._local_scalar_dense.default: _item,
}


def _in_place_forms(op: Operator) -> Iterator[Operator]:
    name = op.overloadpacket.__name__.removesuffix("_functional")
    return (other for other in overloads(f"{name}_") if functional_form(other) is op)


def register() -> list[torch.library.Library]:
    """The registrations last as long as the libraries."""
    library, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallback.fallback(unseen_by_dynamo(dispatch), _KEY)
    for op in named(_AS_ON_CPU):
        library.impl(op, torch.library.get_kernel(op, "CPU").call_boxed, _KEY, with_keyset=True)
    for op, kernel in _OWN.items():
        library.impl(op, unseen_by_dynamo(kernel), _KEY)
    for op, replacement in REPLACEMENTS.items():
        for key in (_KEY, f"Autograd{_KEY}"):
            library.impl(op, unseen_by_dynamo(replacement), key)
    ours = [op for op in (*LOWERINGS, *COMPOSITIONS, *named(_DECOMPOSED)) if not _is_view_or_blank(op)]
    for op in set(ours).union(*map(_in_place_forms, ours)) - _OWN.keys():
        kernel = dispatch_lists if takes_lists(op) else dispatch
        library.impl(op, unseen_by_dynamo(functools.partial(kernel, op)), _KEY)
    for key in (_KEY, f"Autograd{_KEY}"):
        library.impl(aten._has_compatible_shallow_copy_type.default, unseen_by_dynamo(_can_share_data), key)
    # PyTorch would now ask this device for pinned memory, which it has no use for.
    library.impl(aten._pin_memory.default, unseen_by_dynamo(_not_pinned), "CPU")
    return [library, fallback]


def _not_pinned(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    return tensor.clone()


def _is_view_or_blank(op: Operator) -> bool:
    """These have lowerings only for the sake of compiled graphs."""
    name = op.overloadpacket.__name__
    return bool(op.is_view) or "empty" in name or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
