"""A matrix of quantised blocks, which stays packed on its device, and how it unpacks to floats."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tgd.client.lazy.nodes import Hold
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import Shape, UOp
from tgd.compiler.schedule.structure import storage_of
from tgd.models.file_views import pick, reinterpreted
from tgd.models.formats import WEIGHT_FORMATS, Bits, Format, Integers
from tgd.models.kernels.blocks import scale_of
from tgd.models.kernels.panels import Panels, SplitPanels
from tgd.models.kernels.writing import kernel_target, suits_kernels
from tgd.nn.state import Repacked
from tgd.runtime import dtypes


@dataclass
class Packed(Repacked):
    """A matrix of (outputs, inputs), or a stack of them. It is unpacked by the kernel that uses it.

    Once it is repacked, its scales and codes are views of the panels. If either is changed, the panels go.
    """

    scales: Tensor
    codes: Tensor
    format_name: str = ""  # one of WEIGHT_FORMATS. Without it, the codes' type tells Q8_0 from Q4_0

    @staticmethod
    def of_blocks(blocks: Tensor, format_name: str) -> Packed:
        """From ggml's own bytes, as (..., outputs, blocks, bytes in a block). Those in a file stay there."""
        format = WEIGHT_FORMATS[format_name]
        scales = reinterpreted(pick(blocks, -1, format.scale_bytes), format.scale_type)
        return Packed(scales, reinterpreted(pick(blocks, -1, format.code_bytes), format.code_type), format_name)

    def __post_init__(self) -> None:
        # These are noted, since a captured function that looked at a view would have it computed.
        self._code_type = self.codes.dtype
        self._panels: Panels | SplitPanels | None = None
        self._views: list[tuple[Tensor, Hold]] = []
        self.shape: Shape = *self.codes.shape[:-2], self.codes.shape[-2] * self.format.block

    @property
    def format(self) -> Format:
        code_type = self._code_type if self.panels else self.codes.dtype
        return WEIGHT_FORMATS[self.format_name or ("Q8_0" if code_type is dtypes.int8 else "Q4_0")]

    @property
    def panels(self) -> Panels | SplitPanels | None:
        is_same = all(tensor is known for tensor, (known, _) in zip((self.scales, self.codes), self._views))
        return self._panels if is_same else None

    @property
    def device(self) -> Any:
        return (self.panels or self.codes).device

    @property
    def T(self) -> Tensor:
        return self.unpack().T

    def __getitem__(self, rows: Tensor | int | slice) -> Tensor:
        return unpacked(self.format, *(part[rows] for part in self._parts()))

    def unpack(self) -> Tensor:
        return unpacked(self.format, *self._parts())

    def map(self, change: Callable[[Tensor], Tensor]) -> Packed:
        """With the same change to both tensors, such as a choice of rows or of devices."""
        return Packed(change(self.scales), change(self.codes), self.format_name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of_state, (self.state() | {"format_name": self.format_name},)

    def state(self) -> dict[str, Tensor]:
        return {"scales": self.scales, "codes": self.codes}

    def repack(self) -> None:
        if self.panels or not suits_kernels(self.codes, self.scales):
            return
        self._panels, self._views, self._code_type = None, [], self.codes.dtype
        stored, target = (self.format, self.scales, self.codes), kernel_target(self.codes)
        self._panels = Panels.of(*stored, target.lanes) if target else SplitPanels.of(*stored)
        if self._panels is None:
            return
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
        scales, codes = (part.unflatten(0, self.shape[:-1]) for part in self.panels.by_rows(self._code_type))
        return scales, codes


def unpacked(format: Format, scales: Tensor, codes: Tensor) -> Tensor:
    """In float32. Each product here is exact, so no order of operations can change a bit."""
    both = scales.float() if scales.dtype.is_float else Tensor(scale_of(scales._node))
    steps, weights = both[..., :1], _floats(format.codes, codes)
    if format.factors:
        steps = steps * _floats(format.factors, codes)
    weights = weights.unflatten(-1, (steps.shape[-1], -1)) * steps.unsqueeze(-1)
    if format.minimums:
        weights = weights - (both[..., 1:] * _floats(format.minimums, codes)).unsqueeze(-1)
    elif format.scale_count == 2:
        weights = weights + both[..., 1:].unsqueeze(-1)
    return weights.flatten(-3)


def _floats(integers: Integers, codes: Tensor) -> Tensor:
    """As (..., blocks, numbers in a block)."""
    planes, below = [], 0
    for bits in integers.planes:
        plane = _plane(bits, codes, integers.is_signed)
        planes.append(plane << below if below else plane)
        below += bits.width
    numbers = functools.reduce(operator.or_, planes)
    if integers.table:
        numbers = Tensor(UOp(Op.LOOKUP, dtypes.int32, (numbers._node,), integers.table) << 24 >> 24)
    return numbers.float() - integers.zero if integers.zero else numbers.float()


def _plane(bits: Bits, codes: Tensor, is_signed: bool) -> Tensor:
    """In int32. A stride's whole bytes make a view, and the bits that are left over make a shift."""
    axes = [(size, *divmod(stride, 8)) for size, stride in zip(bits.shape, bits.strides)]
    span = 1 + sum((size - 1) * step for size, step, _ in axes)
    view = codes[..., bits.start // 8 : bits.start // 8 + span]
    for size, step, _ in axes:
        span -= (size - 1) * step
        if step == span:
            view = view.unflatten(-1, (size, span))
        else:
            view = view.unfold(-1, span, step) if step else view.unsqueeze(-2)
    numbers = view.squeeze(-1).bitcast(dtypes.int8 if is_signed else dtypes.uint8).int()
    for axis, (size, _, shift) in enumerate(axes, 1):
        if shift:
            shifts = shift * Tensor.arange(size, dtype=dtypes.int32, device=codes.device)
            numbers = numbers >> shifts.reshape(size, *[1] * (len(axes) - axis))
    if bits.width < 8:
        numbers = Tensor((numbers._node >> bits.start % 8 if bits.start % 8 else numbers._node) & (1 << bits.width) - 1)
    return numbers.flatten(-len(axes))
