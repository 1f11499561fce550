"""The device's copies of a model's weights, while the model itself is on the CPU."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from tgd.client.cluster import Device
from tgd.torch.lazy.transfers import bytes_of, uploaded

_COMPARED_WHOLE = 1 << 16  # bytes
_SAMPLES = 256  # of a larger weight, of 8 bytes each


class _Copy:
    """PyTorch counts most changes of a tensor, so samples of the contents serve for the rest.

    It counts none of a tensor of inference mode, and not the steps of a fused optimizer or of one that writes through
    `.data`. Those may change only a row of an embedding. So such a weight also has a checksum of all its bytes.
    """

    def __init__(self, weight: torch.Tensor, device: Device) -> None:
        self.tensor, self._identity = uploaded(weight, device), _identity(weight, device)
        self._data = self._watched = data = bytes_of(weight)
        if len(data) > _COMPARED_WHOLE:
            words = data[: len(data) // 8 * 8].view(np.uint64)
            self._watched = words[:: len(words) // _SAMPLES | 1]
        self._seen = self._watched.tobytes()
        self._checksum: int | None = None

    def watch_all(self) -> None:
        if self._checksum is None and self._watched is not self._data:
            self._checksum = zlib.crc32(self._data.data)

    def is_current(self, weight: torch.Tensor, device: Device) -> bool:
        if self._identity != _identity(weight, device) or self._watched.tobytes() != self._seen:
            return False
        return self._checksum is None or self._checksum == zlib.crc32(self._data.data)


_copies: dict[torch.Tensor, _Copy] = WeakIdKeyDictionary()


def _identity(weight: torch.Tensor, device: Device) -> tuple[Any, ...]:
    version = 0 if weight.is_inference() else weight._version
    return device, version, weight.data_ptr(), weight.shape, weight.stride(), weight.dtype


def copy_of(weight: torch.Tensor, device: Device, is_training: bool) -> torch.Tensor:
    """It is sent only if it has changed."""
    if (copy := _copies.get(weight)) is None or not copy.is_current(weight, device):
        copy = _copies[weight] = _Copy(weight, device)
    if weight.is_inference() or (is_training and weight.requires_grad):
        copy.watch_all()
    return copy.tensor
