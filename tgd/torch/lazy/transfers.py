"""Copies between the client's tensors and the device's. Neither needs a kernel, as a rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from tgd.client.cluster import Device
from tgd.runtime.wire.base import INLINE
from tgd.torch.lazy.memory import Call, Memory, Value, memory_of, new_tensor
from tgd.torch.lazy.recipes import Layout
from tgd.torch.lazy.tape import THREAD, Tape, buffer_of
from tgd.torch.lazy.tracing import NeedsValue, compact_strides
from tgd.torch.lazy.windows import is_dense, span


def uploaded(source: torch.Tensor, device: Device) -> torch.Tensor:
    layout = Layout(tuple(source.shape), compact_strides(source.shape, source.stride()), source.dtype, device)
    return new_tensor(layout, Memory(_sent(source, layout)))


def upload(target: torch.Tensor, source: torch.Tensor) -> None:
    if not (target.numel() or source.numel()):  # a lazy module's weight will not even tell its shape
        return
    memory = memory_of(target)
    device = memory.value.device
    if target.nbytes == memory.value.size and is_dense(target.shape, target.stride()):
        memory.value = _sent(source, Layout(tuple(target.shape), target.stride(), target.dtype, device))
    else:
        target.copy_(uploaded(source.to(target.dtype), device))


def _sent(source: torch.Tensor, layout: Layout) -> Value:
    if not _lies_as(source, layout):
        source = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu").copy_(source)
    if not source.nbytes:
        return Value(layout.device, 0)
    buffer = layout.device.alloc(source.nbytes, "to")
    buffer.write(bytes_of(source))
    return Value(layout.device, buffer.size, buffer)


def download(target: torch.Tensor, source: torch.Tensor) -> None:
    """Waits for the source's value."""
    if THREAD.tracing_on:
        raise NeedsValue
    size = span(source.shape, source.stride()) * source.itemsize
    if size > max(INLINE, 2 * source.nbytes):  # most of what it spans is not its own
        return download(target, source.contiguous())
    value = memory_of(source).value
    tape = Tape.of(value.device)
    if type(value.source) is Call:
        tape.flush(value)
    if not size or value.source is None:
        target.copy_(torch.zeros((), dtype=source.dtype, device="cpu").expand(source.shape))
        return None
    layout = Layout(tuple(source.shape), source.stride(), source.dtype, value.device)
    is_direct = _lies_as(target, layout) and is_dense(layout.shape, layout.strides)
    landing = target if is_direct else torch.empty(size // source.itemsize, dtype=source.dtype, device="cpu")
    buffer, start = buffer_of(value), source.storage_offset() * source.itemsize
    if size == buffer.size:
        buffer.read_into(bytes_of(landing))
    elif buffer.size <= INLINE:  # all of it may be on its way already
        memoryview(bytes_of(landing))[:] = buffer.read()[start : start + size]  # type: ignore[arg-type]
    else:
        buffer.view(start, size).read_into(bytes_of(landing))
    tape.raise_failures()
    if not is_direct:
        target.copy_(landing.as_strided(layout.shape, layout.strides))
    return None


def downloaded(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies on the CPU. Those that fill their memory travel together."""
    copies = [torch.empty_like(tensor, device="cpu") for tensor in tensors]
    reads: dict[Device, list[tuple[Value, memoryview]]] = {}
    for tensor, copy in zip(tensors, copies):
        value = memory_of(tensor).value
        if value.source is not None and value.size == copy.nbytes and copy.stride() == tensor.stride():
            reads.setdefault(value.device, []).append((value, bytes_of(copy).data))
        else:
            download(copy, tensor)
    for device, own in reads.items():
        (tape := Tape.of(device)).flush()
        device._read_all([(buffer_of(value), into) for value, into in own])
        tape.raise_failures()
    return copies


def _lies_as(tensor: torch.Tensor, layout: Layout) -> bool:
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_neg() or tensor.is_conj())
    return is_plain and (tensor.dtype, tensor.shape, tensor.stride()) == (layout.dtype, layout.shape, layout.strides)


def bytes_of(tensor: torch.Tensor) -> npt.NDArray[Any]:
    """The memory that a tensor of the CPU spans."""
    flat = tensor.detach().as_strided((span(tensor.shape, tensor.stride()),), (1,))
    # Unlike `numpy()`, DLPack leaves the storage resizable.
    return np.from_dlpack(flat.view(torch.uint8))
