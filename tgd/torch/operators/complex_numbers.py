"""As much of complex numbers as rotary embeddings use: making, copying, indexing and multiplying them.

tgd has no such type, so each works on the real view of its operands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tgd.torch.operators.table import Operator, aten, replaces


def _parts(z: Tensor | complex) -> tuple[Any, Any]:
    if not isinstance(z, Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, 0
    real, imaginary = torch.view_as_real(z.conj() if z.is_conj() else z).unbind(-1)
    return real, -imaginary if z.is_conj() else imaginary


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1).contiguous())


def _multiply(z: Any, w: Any) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    exact = torch.result_type(z, w).to_real()
    return _joined((a * c - b * d).to(exact), (a * d + b * c).to(exact))


def copy(target: Tensor, source: Tensor) -> Tensor:
    """Either may be on the CPU."""
    real, imaginary = _parts(source)
    if not target.is_complex():
        return target.copy_((real != 0) | (imaginary != 0) if target.dtype is torch.bool else real)
    imaginary = imaginary if source.is_complex() else torch.zeros_like(real)
    pairs = torch.stack([real, -imaginary if target.is_conj() else imaginary], -1)
    torch.view_as_real(target.conj() if target.is_conj() else target).copy_(pairs)
    return target


def _convert(source: Tensor, **options: Any) -> Tensor:
    return copy(torch.empty_like(source, **options), source)


def _index(z: Tensor, indices: list[Tensor | None]) -> Tensor:
    return _joined(*(aten.index(part, indices) for part in _parts(z)))


replaces("complex.default")(_joined)
replaces("polar.default")(lambda length, angle: _joined(length * angle.cos(), length * angle.sin()))

# These are tried for a call that has been refused for its complex type.
ON_PARTS: dict[Operator, Callable[..., Tensor]] = {
    aten.mul.Tensor: _multiply,
    aten.mul.Scalar: _multiply,
    aten.index.Tensor: _index,
    aten.clone.default: _convert,
    aten._to_copy.default: _convert,
}
