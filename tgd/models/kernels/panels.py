"""A quantised matrix laid out for its device, and its product with activations of 8 bits.

A panel is as many rows as a vector has lanes. Each vector of it holds four bytes from each row, so a dot product
instruction works on all of them at once, nothing is summed across lanes, and a thread reads one stream of memory.
A GPU has one lane, so its rows stay as they are.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from tgd.client.lazy.values import buffers_of, split_of
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Bytes, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.schedule.structure import storage_of
from tgd.compiler.shard.pieces import part_shapes
from tgd.compiler.sizes import product
from tgd.models.formats import BLOCK, Format
from tgd.models.kernels.activations import Rounded
from tgd.models.kernels.parts import joined
from tgd.models.kernels.products import Choice, times_panels
from tgd.models.kernels.writing import Ranges, as_written, at, private
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

_LOW_NIBBLES = 0x0F0F0F0F


@dataclass
class Panels:
    format: Format
    scales: Tensor  # (panels, blocks, scales in a block, lanes)
    words: Tensor  # (panels, blocks, words in a block, lanes)
    rows: int  # the last panel may have padding

    @staticmethod
    def of(format: Format, scales: Tensor, codes: Tensor, lanes: int) -> Panels:
        """It takes over their memory, and rearranges that in place."""
        rows = int(product(scales.shape[:-2]))
        return Panels(format, _repacked(scales, scales.dtype, lanes), _repacked(codes, dtypes.int32, lanes), rows)

    @property
    def device(self) -> Any:
        return self.words.device

    @property
    def inputs(self) -> int:
        return int(self.words.shape[1]) * self.format.block

    def by_rows(self, code_type: DType) -> tuple[Tensor, Tensor]:
        """Views of the scales and the codes, each as (rows, blocks, numbers in a block)."""
        scales, words = (part.permute(0, 3, 1, 2).flatten(0, 1)[: self.rows] for part in (self.scales, self.words))
        return scales, words.bitcast(code_type)

    @property
    def is_fused(self) -> bool:
        """Whether its product is simple enough for Tensor code, which fuses with what follows. Others need sums."""
        return self.format.name in ("Q8_0", "Q4_0")

    def multiply(self, x: Rounded) -> Tensor:
        """As (..., rows)."""
        padded = self._fused(x) if self.is_fused else self.multiply_chosen(x, None).reshape(*x.codes.shape[:-2], -1)
        return padded if padded.shape[-1] == self.rows else padded.contiguous()[..., : self.rows]

    def multiply_chosen(self, x: Rounded, choice: Choice | None) -> Tensor:
        """As (the choice's rows, outputs). Each matrix of the stack has to be whole panels."""
        rows = Rounded(*(part.reshape(product(part.shape[:-2]), *part.shape[-2:]) for part in x))
        return times_panels(self.format, self.scales, self.words, rows, choice)

    def _fused(self, x: Rounded) -> Tensor:
        """The terms of the sum are (..., panels, lanes, blocks, words)."""
        scales, words = (part.permute(0, 3, 1, 2) for part in (self.scales, self.words))
        codes, factors = (part.reshape(*part.shape[:-2], 1, 1, *part.shape[-2:]) for part in x)
        if (count := words.shape[-1]) == BLOCK // 4:
            sums = _dot(Bytes.SIGNED, words._node, codes._node) * factors[..., :1]
        else:
            low, high = words._node & _LOW_NIBBLES, words._node >> 4 & _LOW_NIBBLES
            dots = _dot(Bytes.NIBBLES, low, codes[..., :count]._node, high, codes[..., count:]._node)
            sums = dots * factors[..., :1] + factors[..., 1:]
        return (sums * scales.float()).sum((-2, -1)).flatten(-2)


@dataclass
class SplitPanels:
    """A matrix over several devices, each of which has panels of its own."""

    parts: list[Panels]
    axis: int  # 0 if each has some of the rows, and 1 if it has some of each row's blocks

    @staticmethod
    def of(format: Format, scales: Tensor, codes: Tensor) -> SplitPanels | None:
        """As `Panels.of`. None unless it is one matrix, of which each device has a part."""
        Tensor.realize(scales, codes)
        layouts = {layout and layout[0] for layout in (split_of(scales._node), split_of(codes._node))}
        if len(layouts) > 1 or not (split := layouts.pop()) or codes.ndim != 3 or split.axis > 1 or 0 in split.sizes:
            return None

        def own(x: Tensor) -> list[Tensor]:
            shapes = part_shapes(x.shape, split, len(x.device))
            return [Tensor.from_buffer(*each, x.dtype) for each in zip(buffers_of(storage_of(x._node)), shapes)]

        pairs = zip(own(scales), own(codes))
        return SplitPanels([Panels.of(format, *pair, pair[0].device.info.target.lanes) for pair in pairs], split.axis)

    @property
    def device(self) -> Any:
        return tuple(part.device for part in self.parts)

    def by_rows(self, code_type: DType) -> tuple[Tensor, Tensor]:
        scales, codes = (joined(each, self.axis) for each in zip(*(part.by_rows(code_type) for part in self.parts)))
        return scales, codes


def _dot(left: Bytes, *pairs: UOp) -> Tensor:
    return Tensor(UOp(Op.DOT, dtypes.int32, pairs, left)).sum(-1, keepdim=True, dtype=dtypes.int32).float()


def _repacked(rows: Tensor, dtype: DType, lanes: int) -> Tensor:
    count, (blocks, size) = int(product(rows.shape[:-2])), map(int, rows.shape[-2:])
    if padding := -count % lanes:
        rows = rows.flatten(0, -3).pad(((0, padding), None, None))
    shape = (count + padding) // lanes, blocks, size * rows.dtype.itemsize // dtype.itemsize, lanes
    panels = Tensor.from_buffer(rows.buffer, (shape[0], product(shape[1:])), dtype)
    if lanes > 1:
        [panels] = panels.custom_kernel(fxn=functools.partial(_transpose, lanes=lanes))
    return panels.reshape(shape).realize().requires_grad_(False)


@functools.lru_cache(64)
def _transpose(panels: UOp, lanes: int) -> UOp:
    new, (count, size) = Ranges(), map(int, panels.shape)
    [panel], each, column, lane = new.grid(count), new.loop(size), new.loop(size // lanes), new.loop(lanes)
    copy = at(private(lanes, size // lanes, dtype=panels.dtype).flatten(), each).set(at(panels, panel, each), each)
    moved = at(panels, panel, column * lanes + lane).store(at(copy, lane * (size // lanes) + column))
    return as_written(moved.end(column, lane).end(panel), "repack")
