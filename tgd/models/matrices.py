"""Matrices of quantised blocks, and products with matrices of either kind."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from tgd.client.lazy.nodes import Hold
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Home
from tgd.compiler.ir.uop import Shape
from tgd.compiler.kernel.matmuls import FEW_ROWS, LEAST_TERMS, library_types
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.sizes import capacity
from tgd.models.formats import BLOCK, FORMATS, NIBBLE_ZERO, pack
from tgd.models.kernels.activations import Rounded, rounded
from tgd.models.kernels.panels import Panels
from tgd.models.kernels.writing import kernel_target
from tgd.nn.state import Repacked
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

__all__ = ["BLOCK", "FORMATS", "Matrix", "Packed", "Rows", "pack"]


@dataclass
class Packed(Repacked):
    """A matrix of (outputs, inputs), or a stack of them. It is unpacked by the kernel that uses it.

    Once it is repacked, its scales and codes are views of the panels. If either is changed, the panels go.
    """

    scales: Tensor
    codes: Tensor

    def __post_init__(self) -> None:
        # These are noted, since a captured function that looked at a view would have it computed.
        self.shape: Shape = *self.codes.shape[:-2], self.codes.shape[-2] * BLOCK
        self._code_type = self.codes.dtype
        self._panels: Panels | None = None
        self._views: list[tuple[Tensor, Hold]] = []

    @property
    def panels(self) -> Panels | None:
        is_same = all(tensor is known for tensor, (known, _) in zip((self.scales, self.codes), self._views))
        return self._panels if is_same else None

    @property
    def device(self) -> Any:
        return (self.panels.words if self.panels else self.codes).device

    @property
    def T(self) -> Tensor:
        return self.unpack().T

    def __getitem__(self, rows: Tensor | int) -> Tensor:
        return _unpacked(*(part[rows] for part in self._parts()))

    def unpack(self) -> Tensor:
        return _unpacked(*self._parts())

    def state(self) -> dict[str, Tensor]:
        return {"scales": self.scales, "codes": self.codes}

    def repack(self) -> None:
        if self.panels or not (target := kernel_target(self.codes, self.scales)):
            return
        self._views, self._code_type = [], self.codes.dtype
        self._panels = Panels.of(self.scales, self.codes, target.lanes)
        views = zip((self.scales, self.codes), self._parts())
        self._views = [(tensor.replace(view), Hold(view._node)) for tensor, view in views]
        self._check_views()

    def _check_views(self) -> None:
        """A function that was captured with the panels is captured again once they are gone."""
        for tensor, view in self._views:
            if tensor.requires_grad or storage_of(tensor._node) is not storage_of(view.node):
                self._panels, self._views = None, []
                return
            tensor._tell_of_change(self._check_views)

    def _parts(self) -> tuple[Tensor, Tensor]:
        if self.panels is None:
            return self.scales, self.codes
        scales, words = (part.unflatten(0, self.shape[:-1]) for part in self.panels.by_rows())
        return scales, words.bitcast(self._code_type)


Matrix: TypeAlias = Tensor | Packed


class Rows:
    """Activations, after an RMS norm if that has `gains`. Each form of them is made once for all its products."""

    def __init__(self, x: Tensor, gains: Tensor | None = None, eps: float = 0.0) -> None:
        self._x, self._gains, self._eps = x, gains, eps

    @cached_property
    def floats(self) -> Tensor:
        return self._x if self._gains is None else self._x.rmsnorm(eps=self._eps) * self._gains

    @cached_property
    def _rounded(self) -> Rounded | None:
        target = kernel_target(self._x, *([] if self._gains is None else [self._gains]))
        return rounded(self._x, self._gains, self._eps, target) if target else None

    def times(self, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """For a matrix of (outputs, inputs)."""
        product = self.times_packed(matrix) if isinstance(matrix, Packed) else self._in_halves(matrix)
        if product is None:
            return self.floats.linear(matrix.T, bias)
        return product if bias is None else product + bias

    def _in_halves(self, matrix: Matrix) -> Tensor | None:
        """Many rows go to the tensor cores, rounded to 16 bits."""
        rows, half = capacity(self._x.shape[:-1]), prompt_type(matrix, matrix.device)
        if not half or rows <= FEW_ROWS or rows * capacity(matrix.shape) < LEAST_TERMS:
            return None
        weights = matrix.unpack() if isinstance(matrix, Packed) else matrix
        if self._x.requires_grad or weights.requires_grad:
            return None
        return self.floats.cast(half).dot(weights.cast(half).flatten(0, -2).T, dtypes.float32)

    def times_packed(self, matrix: Packed) -> Tensor | None:
        """The product in 8 or 16 bits, with all of a stack's outputs side by side. None if it has to be in float32."""
        if (product := self._in_halves(matrix)) is not None:
            return product
        if not ((panels := matrix.panels) and self._rounded):
            return None
        eps, inputs = self._eps, [self._x] if self._gains is None else [self._x, self._gains]

        def in_floats(x: Tensor, gains: Tensor | None = None) -> Tensor:
            return Rows(x, gains, eps).floats @ matrix.unpack().flatten(0, -2).T

        return panels.multiply(self._rounded)._standing_for(in_floats, *inputs)


def prompt_type(matrix: Matrix, home: Home) -> DType | None:
    """The 16-bit float in which many rows are multiplied by such a matrix, if these devices' library has one."""
    devices = home if isinstance(home, tuple) else (home,)
    choices = (dtypes.bfloat16, dtypes.float16) if isinstance(matrix, Packed) else (matrix.dtype,)
    taken = (dtype for dtype in choices if all(dtype in library_types(device.info.target) for device in devices))
    return next((dtype for dtype in taken if dtype.is_half), None)


def _unpacked(scales: Tensor, codes: Tensor) -> Tensor:
    if codes.dtype is dtypes.int8:
        return (codes.float() * scales.float()).flatten(-2)
    shifts = 4 * Tensor.arange(2, dtype=dtypes.uint32, device=codes.device).unsqueeze(1)
    nibbles = codes.cast(dtypes.uint32).unsqueeze(-2) >> shifts & 15
    return ((nibbles.int().float() - NIBBLE_ZERO) * scales.float().unsqueeze(-1)).flatten(-3)
