"""Recorded steps as one compiled plan, which is replayed with the buffers and the numbers of each later recording."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tgd.client.cluster import Device
from tgd.client.lazy.nodes import LazyNode
from tgd.client.lazy.plans import Planner, bound_to, value_of
from tgd.client.lazy.values import buffers_of, reshaped
from tgd.client.tensor import Tensor
from tgd.compiler.ir.arguments import Place
from tgd.compiler.ir.ops import OVERWRITES, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.schedule.structure import flatten, storage_of
from tgd.compiler.sizes import Variable
from tgd.runtime import dtypes
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import DType, Number
from tgd.torch.lazy.memory import Call
from tgd.torch.lazy.recipes import Ref, Step, run_step
from tgd.torch.lazy.templates import Check, Slot, placeholder

_SLOT = "slot"


class Outcome(NamedTuple):
    """Whether a replay's checks on one device have passed. The buffer holds 0, or a failure's number from 1."""

    buffer: Buffer
    failures: Sequence[tuple[type[Exception], str]]

    @property
    def has_arrived(self) -> bool:
        return bool((ahead := self.buffer._prefetched) and ahead[1].answer is not None)


def size_in(slot: Slot, lo: int, hi: int) -> UOp:
    """A size that each call gives anew."""
    return Variable(f"{_SLOT} {slot.position} {slot.step}", lo, hi)


class Program:
    """`donors` has, for each root, the leaf whose buffer it may take over, or None."""

    def __init__(self, planner: Planner, steps: Sequence[Step], roots: Sequence[Ref], donors: Sequence[Ref]) -> None:
        graph = _Graph(steps, dict(zip(roots, donors)))
        flags, self._failures = _flags(graph.checks)
        nodes = _apart([*(graph.memories[root]._node for root in roots), *flags])
        flat = flatten(nodes)
        flat.origins = [""] * len(flat.entries)
        for node, position in flat.positions.items():
            flat.origins[position] = graph.origins.get(node, "")
        leaves: dict[UOp, int] = {graph.memories[ref]._node: ref for ref in graph.memories if isinstance(ref, int)}
        stored = [node for node in flat.positions if node.op is Op.BUFFER]
        given_up = set(donors) - {None}
        self._plan = planner.plan(flat.structure(nodes, [n for n in stored if leaves.get(n) not in given_up]))
        inputs, results, at = self._plan.schedule.inputs, self._plan.schedule.results, flat.positions
        self._inputs = [(inputs[at[node]].buffers[0], leaves[node]) for node in stored if node in leaves]
        self._constants = {inputs[at[node]].buffers[0]: buffers_of(node)[0] for node in stored if node not in leaves}
        self._results = [results[at[storage_of(node)]].buffers[0] for node in nodes]
        self._slots: dict[tuple[Slot, DType], list[str]] = {}  # the names that the schedule has for each
        self._fixed: dict[str, Number] = {}
        for name, node in flat.arguments.items():
            if slot := _slot_of(node):
                self._slots.setdefault((slot, node.dtype), []).append(name)
            else:
                self._fixed[name] = value_of(node)

    def run(
        self, leaves: Sequence[Buffer], calls: Sequence[Call], wanted: int | None
    ) -> tuple[Sequence[Buffer], list[Outcome]]:
        """The roots' buffers. If that of `wanted` is small, it is on its way back."""
        bindings = self._constants | {slot: leaves[leaf] for slot, leaf in self._inputs}
        results = bound_to(self._results, bindings)
        bound_to(self._plan.schedule.temporaries, bindings)
        values = self._fixed.copy()
        for (slot, dtype), names in self._slots.items():
            values |= dict.fromkeys(names, dtype.convert(calls[slot.step].numbers[slot.position]))
        count = len(results) - len(self._failures)
        self._plan.replay(bindings, values, [*results[count:], *([] if wanted is None else [results[wanted]])])
        return results[:count], list(map(Outcome, results[count:], self._failures))


class _Graph:
    """The steps as tensor code, on a placeholder for each leaf."""

    def __init__(self, steps: Sequence[Step], donors: dict[Ref, Ref]) -> None:
        self.memories: dict[Ref, Tensor] = {}
        self.checks: list[Check] = []
        self.origins: dict[UOp, str] = {}
        for step, (recipe, operands) in enumerate(steps):
            for ref, window, mine in zip(operands, recipe.windows, recipe.template.inputs):
                if isinstance(ref, int) and ref not in self.memories and window.elements:
                    self.memories[ref] = placeholder((window.elements,), window.dtype, mine.device)
            memories = list(map(self.memories.get, operands))
            results, checks = run_step(
                recipe, memories, functools.partial(_scalar, step), functools.partial(_start, step)
            )
            self.checks += checks
            for position, result in enumerate(results):
                self.memories[step, position] = _in_place(self.memories.get(donors.get((step, position))), result)
            made = [self.memories[step, position]._node for position in range(len(results))]
            for node in toposort(made, lambda node: node not in self.origins):
                self.origins.setdefault(node, recipe.name)


def _scalar(step: int, slot: Slot, dtype: DType) -> UOp:
    return UOp(Op.SCALAR, dtype, (), Slot(slot.position, step))


def _start(step: int, position: int, last: int) -> UOp:
    return size_in(Slot(position, step), 0, last)


def _slot_of(argument: UOp) -> Slot | None:
    if argument.op is Op.VARIABLE:
        _, position, step = argument.arg.name.split()
        return Slot(int(position), int(step))
    return argument.arg if isinstance(argument.arg, Slot) else None


def _in_place(old: Tensor | None, new: Tensor) -> Tensor:
    """An update of a part finds its old buffer by itself."""
    if old is None or (old.dtype, old.numel()) != (new.dtype, new.numel()) or storage_of(new._node).op in OVERWRITES:
        return new
    return new._wrap(LazyNode(Op.ASSIGN, new.dtype, (reshaped(old._node, new.shape), new._node)))


def _apart(roots: Sequence[UOp]) -> list[UOp]:
    """Equal values are one node, and a clone is its source. But each root has to get a buffer of its own."""
    taken: set[UOp] = set()
    found = []
    for root in roots:
        if (storage := storage_of(root)) in taken or storage.op is Op.BUFFER:
            assert root.device
            room = LazyNode(Op.EMPTY, root.dtype, (), Place(root.shape, root.device, object()))
            root = LazyNode(Op.ASSIGN, root.dtype, (room, root))
        taken.add(storage)
        found.append(root)
    return found


def _flags(checks: Sequence[Check]) -> tuple[list[UOp], list[list[tuple[type[Exception], str]]]]:
    """For each device, the number of its first check that fails, and what each of them means."""
    by_device: dict[Device, dict[UOp, Check]] = {}
    for check in checks:
        by_device.setdefault(check.has_failed.device, {})[check.has_failed._node] = check
    flags: list[UOp] = []
    for device, own in by_device.items():
        flag = Tensor.zeros((), dtype=dtypes.int32, device=device)
        for number, check in reversed(list(enumerate(own.values(), 1))):
            flag = check.has_failed.where(number, flag)
        flags.append(flag._node)
    return flags, [[(check.error, check.message) for check in own.values()] for own in by_device.values()]
