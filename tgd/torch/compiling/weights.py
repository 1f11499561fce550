"""The device's copies of a model's weights, while the model itself is on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from tgd.client.cluster import Device
from tgd.torch.lazy.transfers import bytes_of, uploaded

_COMPARED_WHOLE = 1 << 16  # bytes
_SAMPLES = 256  # of a larger weight, of 8 bytes each


class _Copy:
    """PyTorch counts the changes of a tensor, but not those through `.data` or NumPy. So contents are compared too."""

    def __init__(self, weight: torch.Tensor, device: Device) -> None:
        self.tensor, self._identity = uploaded(weight, device), _identity(weight, device)
        data = bytes_of(weight)
        if len(data) > _COMPARED_WHOLE:
            words = data[: len(data) // 8 * 8].view(np.uint64)
            data = words[:: len(words) // _SAMPLES | 1]
        self._watched, self._seen = data, data.tobytes()

    def is_current(self, weight: torch.Tensor, device: Device) -> bool:
        return self._identity == _identity(weight, device) and self._watched.tobytes() == self._seen


_copies: dict[torch.Tensor, _Copy] = WeakIdKeyDictionary()


def _identity(weight: torch.Tensor, device: Device) -> tuple[Any, ...]:
    version = 0 if weight.is_inference() else weight._version
    return device, version, weight.data_ptr(), weight.shape, weight.stride(), weight.dtype


def copy_of(weight: torch.Tensor, device: Device) -> torch.Tensor:
    """It is sent only if it has changed."""
    if (copy := _copies.get(weight)) is None or not copy.is_current(weight, device):
        copy = _copies[weight] = _Copy(weight, device)
    return copy.tensor
