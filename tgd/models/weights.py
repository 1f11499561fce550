"""A model's weights by name, checked against the shapes that its config calls for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec

from tgd.client.cluster import Device
from tgd.client.lazy.values import devices_of
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Op
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard.pieces import even_sizes
from tgd.models.file_views import pick, stacked
from tgd.models.matrices import Matrix, Packed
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

    def __init__(self, tensors: Mapping[str, Matrix], prefix: str) -> None:
        self.prefix = prefix
        self._tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def find(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """In floats, even if it is stored in blocks."""
        stored = self._stored(name, shape)
        return stored.unpack() if isinstance(stored, Packed) else stored

    def take(self, name: str, shape: tuple[int, ...], home: Home, axis: int | None = None, unit: int = 1) -> Tensor:
        return place(self.find(name, shape), home, axis, unit)

    def block_of(self, name: str) -> int:
        """How many of a matrix's inputs have to stay on one device."""
        return packed.format.block if (packed := self._blocks(name)) else 1

    def packed(
        self, name: str, shape: tuple[int, ...], home: Home, axis: int, unit: int = 1, stacked: tuple[int, ...] = ()
    ) -> Packed | None:
        """The quantised form, if there is one, of a matrix whose floats are (inputs, outputs), as GPT-2's are.

        `axis` is one of the Packed's own, which are (outputs, inputs), or with `stacked`, (*stacked, inputs).
        """
        self._stored(name, shape[::-1] if isinstance(self._tensors.get(name), Packed) else shape)
        if not (packed := self._blocks(name)):
            return None
        return _place_blocks(packed.map(lambda part: part.unflatten(0, stacked or (-1,))), home, axis, unit)

    def matrix(
        self, name: str, shape: tuple[int, int], home: Home, axis: int | None, unit: int = 1, rows: range | None = None
    ) -> Matrix:
        """One that is stored as (outputs, inputs), or those rows of it."""
        matrix = _pick(self._matrix(name, shape), 0, rows)
        return (
            _place_blocks(matrix, home, axis, unit) if isinstance(matrix, Packed) else place(matrix, home, axis, unit)
        )

    def stack(
        self,
        names: str | Sequence[str],
        shape: tuple[int, int, int],
        home: Home,
        experts: range | None = None,
        rows: range | None = None,
    ) -> Matrix:
        """Those rows of those experts, which are stored as one tensor of this shape, or each under its own name."""
        if isinstance(names, str):
            stack = _pick(self._matrix(names, shape), 0, experts)
        else:
            stack = _stack([self._matrix(names[number], shape[1:]) for number in experts or range(shape[0])])
        stack = _pick(stack, 1, rows)
        return _place_blocks(stack, home, None, 1) if isinstance(stack, Packed) else place(stack, home)

    def tables(self, name: str, shape: tuple[int, int], home: Home, is_tied: bool) -> tuple[Matrix, Matrix]:
        """The embedding and the output layer. Tied, they are one matrix, which is stored under either name."""
        embedding = self.matrix(HEAD if is_tied and name not in self else name, shape, home, 0)
        return embedding, embedding if is_tied else self.matrix(HEAD, shape, home, 0)

    def _stored(self, name: str, shape: tuple[int, ...]) -> Matrix:
        if (stored := self._tensors.get(name)) is None:
            raise FormatError(f"the model's weights lack {name}")
        if stored.shape != shape or not (isinstance(stored, Packed) or stored.dtype.is_float):
            kind = stored.format.name if isinstance(stored, Packed) else stored.dtype
            raise FormatError(f"the model's {name} is {kind}{list(stored.shape)}, not floats of {list(shape)}")
        return stored

    def _blocks(self, name: str) -> Packed | None:
        """A source's own blocks, or those that were made from its floats."""
        stored, scales, codes = (self._tensors.get(name + field) for field in ("", ".scales", ".codes"))
        if isinstance(scales, Tensor) and isinstance(codes, Tensor):
            return Packed(scales, codes)
        return stored if isinstance(stored, Packed) else None

    def _matrix(self, name: str, shape: tuple[int, ...]) -> Matrix:
        stored = self._stored(name, shape)
        return self._blocks(name) or stored


def _pick(matrix: Matrix, axis: int, indices: range | None) -> Matrix:
    if indices is None:
        return matrix
    return (
        matrix.map(lambda part: pick(part, axis, indices))
        if isinstance(matrix, Packed)
        else pick(matrix, axis, indices)
    )


def _stack(matrices: list[Matrix]) -> Matrix:
    packed = [matrix for matrix in matrices if isinstance(matrix, Packed)]
    if len(packed) < len(matrices) or len({matrix.format for matrix in packed}) > 1:
        return stacked([matrix.unpack() if isinstance(matrix, Packed) else matrix for matrix in matrices])
    scales, codes = [matrix.scales for matrix in packed], [matrix.codes for matrix in packed]
    return Packed(stacked(scales), stacked(codes), packed[0].format_name)


def _place_blocks(matrix: Packed, home: Home, axis: int | None, unit: int) -> Packed:
    if axis == len(matrix.shape) - 1:  # a block cannot be split
        unit = math.gcd(unit // math.gcd(unit, matrix.format.block), int(matrix.codes.shape[-2]))
    return matrix.map(lambda part: place(part, home, axis, unit).requires_grad_(False))


def place(tensor: Tensor, home: Home, axis: int | None = None, unit: int = 1) -> Tensor:
    """On one device, or split over several along an axis in whole units, such as heads."""
    if not isinstance(home, tuple):
        return tensor.to(home)
    counts = None if axis is None else even_sizes(int(tensor.shape[axis]) // unit, len(home))
    return tensor.shard(home, axis, counts and [count * unit for count in counts])


def bytes_by_device(tensor: Tensor) -> dict[Device, int]:
    devices, total = devices_of(tensor._node), int(tensor.nbytes())
    stored = storage_of(tensor._node)
    sizes = stored.arg.split.sizes if stored.op in (Op.BUFFER, Op.JOIN) and stored.arg.split else None
    return {device: total * sizes[at] // max(sum(sizes), 1) if sizes else total for at, device in enumerate(devices)}
