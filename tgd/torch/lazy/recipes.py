"""What an operation does to memory, worked out once for each kind of call, and how such steps join into one graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.compiler.ir.uop import Size
from tgd.torch.lazy.templates import Check, Numbers, Template
from tgd.torch.lazy.windows import Ints, Window, outermost_first, read, write

# A step's operand is a leaf's number, or an earlier step's and that of its result, or None for memory that is not set.
Ref: TypeAlias = int | tuple[int, int] | None
Step: TypeAlias = tuple["Recipe", tuple[Ref, ...]]


class Layout(NamedTuple):
    """Of a new tensor, which fills its memory."""

    shape: Ints
    strides: Ints
    dtype: torch.dtype
    device: Device


@dataclass(frozen=True, eq=False)
class Recipe:
    """The template takes what lies in the windows. It gives the new tensors, and then what is written to operands."""

    name: str
    template: Template
    windows: Sequence[Window]
    made: Sequence[Layout]
    written: Sequence[int] = ()  # positions of operands
    floats: int = 0  # a call's numbers are so many floats, then its windows' starts, and last any random key
    is_random: bool = False
    returns: Any = None  # nested lists and tuples of positions: among the new tensors, or `~at` among the operands


def run_step(
    recipe: Recipe, memories: Sequence[Tensor | None], numbers: Numbers, start: Callable[[int, int], Size]
) -> tuple[list[Tensor], list[Check]]:
    """The memory of each result. `start` gives a start by its position among the numbers, and its greatest value."""
    positions = itertools.count(recipe.floats)
    operands = []
    for window, memory, mine in zip(recipe.windows, memories, recipe.template.inputs):
        if memory is None or not window.elements:
            memory = Tensor.zeros(window.elements, dtype=window.dtype, device=mine.device)
        starts = [start(next(positions), cut.last_start) for cut in window.cuts or () if cut.start is None]
        operands.append((window, memory, starts))
    inputs = [_contents(window, memory, iter(starts)) for window, memory, starts in operands]
    outputs, checks = recipe.template.apply(inputs, numbers)
    results = [value.permute(outermost_first(layout.strides)) for layout, value in zip(recipe.made, outputs)]
    for at, value in zip(recipe.written, outputs[len(results) :]):
        window, memory, starts = operands[at]
        results.append(write(window, memory, iter(starts), value))
    return results, checks


def _contents(window: Window, memory: Tensor, starts: Iterator[Size]) -> Tensor:
    return read(window, memory, starts) if window.elements else memory.reshape(window.shape)
