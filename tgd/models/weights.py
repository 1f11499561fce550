"""A model's weights by name, checked against the shapes that its config calls for."""

from __future__ import annotations

import math
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.compiler.shard.pieces import even_sizes
from tgd.models.matrices import BLOCK, Matrix, Packed
from tgd.runtime.errors import FormatError

T = TypeVar("T")
Home: TypeAlias = Device | tuple[Device, ...]
Count: TypeAlias = Annotated[int, msgspec.Meta(gt=0)]

HEAD = "lm_head.weight"


def unusable(reason: object) -> FormatError:
    return FormatError(f"the model's config.json is not usable: {reason}")


def read_config(settings: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise unusable(error) from None


class Weights:
    """Hands out tensors that are still in their files, each set to go straight to its devices."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str) -> None:
        self.prefix = prefix
        self._tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def find(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise FormatError(f"the model's weights lack {name}")
        if tensor.shape != shape or not tensor.dtype.is_float:
            raise FormatError(f"the model's {name} is {tensor.dtype}{list(tensor.shape)}, not floats of {list(shape)}")
        return tensor

    def take(self, name: str, shape: tuple[int, ...], home: Home, axis: int | None = None, unit: int = 1) -> Tensor:
        return place(self.find(name, shape), home, axis, unit)

    def packed(
        self, name: str, shape: tuple[int, ...], home: Home, axis: int, unit: int = 1, stacked: tuple[int, ...] = ()
    ) -> Packed | None:
        """The quantised form of a matrix that is stored in this shape, if it has one.

        `axis` is one of the Packed's own, which are (outputs, inputs), or with `stacked`, (*stacked, inputs).
        """
        self.find(name, shape)
        if f"{name}.codes" not in self:
            return None
        parts = [self._tensors[f"{name}.{field}"] for field in ("scales", "codes")]
        parts = [part.unflatten(0, stacked) if stacked else part for part in parts]
        if axis == parts[0].ndim - 2:  # a block cannot be split
            unit = math.gcd(unit // math.gcd(unit, BLOCK), int(parts[0].shape[axis]))
        return Packed(*(place(part, home, axis, unit).requires_grad_(False) for part in parts))

    def matrix(self, name: str, shape: tuple[int, int], home: Home, axis: int, unit: int = 1) -> Matrix:
        """One that is stored as (outputs, inputs)."""
        return self.packed(name, shape, home, axis, unit) or self.take(name, shape, home, axis, unit)

    def tables(self, name: str, shape: tuple[int, int], home: Home, is_tied: bool) -> tuple[Matrix, Matrix]:
        """The embedding and the output layer. Tied, they are one matrix, which is stored under either name."""
        embedding = self.matrix(HEAD if is_tied and name not in self else name, shape, home, 0)
        return embedding, embedding if is_tied else self.matrix(HEAD, shape, home, 0)


def place(tensor: Tensor, home: Home, axis: int | None = None, unit: int = 1) -> Tensor:
    """On one device, or split over several along an axis in whole units, such as heads."""
    if not isinstance(home, tuple):
        return tensor.to(home)
    counts = None if axis is None else even_sizes(int(tensor.shape[axis]) // unit, len(home))
    return tensor.shard(home, axis, counts and [count * unit for count in counts])
