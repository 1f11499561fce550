"""A model's weights by name, checked against the shapes that its config calls for."""

from __future__ import annotations

from typing import Any, TypeVar

import msgspec

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.runtime.errors import FormatError

T = TypeVar("T")


def read_config(settings: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise FormatError(f"the model's config.json is not usable: {error}") from None


class Weights:
    """Hands out tensors that are still in their files, each set to go straight to its device."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str) -> None:
        self.taken: list[Tensor] = []
        self._tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, shape: tuple[int, ...], device: Device) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise FormatError(f"the model's weights lack {name}")
        if tensor.shape != shape or not tensor.dtype.is_float:
            raise FormatError(f"the model's {name} is {tensor.dtype}{list(tensor.shape)}, not floats of {list(shape)}")
        self.taken.append(tensor.to(device))
        return self.taken[-1]
