"""For inference, the work that depends on weights alone is done once, as `jit(precompute=True)` does it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tgd.client.cluster import Device
from tgd.client.jit.splitting import fixed_work
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.schedule.structure import flatten
from tgd.torch.lazy.memory import Memory, memory_of, size_of
from tgd.torch.lazy.recipes import Layout, Recipe
from tgd.torch.lazy.tape import Tape
from tgd.torch.lazy.templates import Slot, Template, placeholder
from tgd.torch.lazy.types import torch_type
from tgd.torch.lazy.windows import Window, dense_strides, window_of

_MOST_OF_MEMORY = 0.25  # that a device's weights may take, as they are then there twice


class Packer:
    """Graphs that need the same work share one, so the weights are packed once for all shapes of input."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._packed: dict[tuple[int, ...], tuple[list[Memory], list[Any]]] = {}

    def packed(self, tape: Tape, weights: Sequence[Memory]) -> list[Memory]:
        """They are kept for as long as the weights have these values."""
        if (found := self._packed.get(key := tuple([id(memory.value) for memory in weights]))) is None:
            memories = list(map(memory_of, tape.record(self._recipe, weights, ())))
            tape.flush()
            packed = self._packed
            watchers = [weakref.ref(memory.value, lambda _: packed.pop(key, None)) for memory in weights]
            found = packed[key] = memories, watchers
        return found[0]


_packers: weakref.WeakValueDictionary[object, Packer] = weakref.WeakValueDictionary()


def split(recipe: Recipe, fixed: Collection[int]) -> tuple[Recipe, Packer, list[int]] | None:
    """The recipe with the packed values as further operands, their packer, and the operands that it takes."""
    template = recipe.template
    fixed = {at for at in fixed if all(cut.start is not None for cut in recipe.windows[at].cuts or ())}
    taken: Counter[Device] = Counter()
    for at in fixed:
        taken[template.inputs[at].device] += int(template.inputs[at].nbytes())
    if not fixed or any(size > device.memory_total * _MOST_OF_MEMORY for device, size in taken.items()):
        return None
    varying = [tensor._node for at, tensor in enumerate(template.inputs) if at not in fixed]
    slots = [node for node in toposort(template.roots) if node.op is Op.SCALAR and isinstance(node.arg, Slot)]
    roots, _, kept = fixed_work(template.roots, [*varying, *slots])
    if not kept:
        return None
    flat = flatten(kept)
    positions: dict[UOp, int] = {tensor._node: at for at, tensor in enumerate(template.inputs)}
    leaves = [node for node in flat.positions if node.op is Op.BUFFER]
    used = [positions[node] for node in leaves if node in positions]
    layouts = [_layout(node) for node in kept]
    ahead = Template([template.inputs[at] for at in used], list(map(Tensor._wrap, kept)), ())
    windows = tuple(recipe.windows[at] for at in used)
    key = flat.entries, *flat.arguments.values(), windows, *(node for node in leaves if node not in positions)
    packer = _packers.setdefault(key, Packer(Recipe(recipe.name, ahead, windows, layouts)))
    results, count = list(map(Tensor._wrap, roots)), len(template.outputs)
    checks = [check._replace(has_failed=flag) for check, flag in zip(template.checks, results[count:])]
    inputs = [*template.inputs, *(placeholder(each.shape, each.dtype, each.device) for each in ahead.outputs)]
    rest = Template([*template.inputs, *ahead.outputs], results[:count], checks)
    rest = Template(inputs, *rest.apply(inputs, lambda slot, dtype: UOp(Op.SCALAR, dtype, (), slot)))
    return replace(recipe, template=rest, windows=[*recipe.windows, *map(_whole, layouts)]), packer, used


def _layout(node: UOp) -> Layout:
    assert isinstance(node.device, Device)
    shape = tuple(map(int, node.shape))
    return Layout(shape, dense_strides(shape, range(len(shape))), torch_type(node.dtype), node.device)


def _whole(layout: Layout) -> Window:
    return window_of(layout.shape, layout.strides, 0, layout.dtype, size_of(layout), False)[0]
