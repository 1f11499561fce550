"""The compiler's entry point: a Structure in, a Schedule out."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tgd.compiler.ir.ops import OVERWRITES, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.kernel.pipeline import Compiled, as_plain_copy, compile_kernel
from tgd.compiler.render.opencl import program_source
from tgd.compiler.schedule.fusion import Fusion, must_store
from tgd.compiler.schedule.lowering import Lowered, lower
from tgd.compiler.schedule.memory import plan_memory
from tgd.compiler.schedule.ordering import order_work, reads_elsewhere, surviving
from tgd.compiler.schedule.stages import in_stages
from tgd.compiler.schedule.structure import Structure, rebuild, scalar_name, storage_of
from tgd.compiler.sizes import capacity, span, tidy
from tgd.runtime.buffer import Buffer, Owner, Program
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.expr import Var
from tgd.runtime.items import Argument, ExecItem, Symbol

_MAX_KERNELS = 4096


@dataclass(frozen=True)
class Schedule:
    """Items on placeholder buffers. Inputs and results are given by their positions in the structure."""

    items: list[ExecItem]
    inputs: dict[int, Buffer]
    results: dict[int, Buffer]  # one that was computed in place has its input's buffer
    temporaries: list[Buffer]


class _Call(NamedTuple):
    device: Owner
    lowered: Lowered


class Compiler:
    """Keeps the kernels that it has made, and the program that holds each on each device."""

    def __init__(self) -> None:
        self.rendered = 0
        self._kernels: dict[tuple[UOp, DeviceInfo], Compiled] = {}
        self._programs: dict[tuple[UOp, Owner], Program] = {}

    def schedule(self, structure: Structure) -> Schedule:
        nodes: list[UOp] = []
        for position, entry in enumerate(structure.entries):
            nodes.append(in_stages(rebuild(entry, position, nodes)))
        roots = [nodes[position] for position in structure.roots]
        order = list(toposort(roots))
        simplified: dict[UOp, UOp] = {}
        fusion = _fuse(order, must_store(order) | set(map(storage_of, roots)), simplified)
        kept = surviving([*roots, *(nodes[position] for position in structure.held)], fusion.stored)

        buffers: dict[UOp, Buffer] = {}
        steps: list[ExecItem | _Call] = []
        for node, is_in_place in order_work(order, fusion, kept):
            assert node.device
            old = buffers.get(storage_of(node.src[0])) if node.src else None
            buffers[node] = old if old and is_in_place else Buffer(node.device, _bytes(node))
            if old and (node.op is Op.COPY or (node.op in (Op.UPDATE, Op.SCATTER) and not is_in_place)):
                steps.append(ExecItem.copy(buffers[node], old, tidy(span(node.shape) * node.dtype.itemsize)))
            if (kernel := fusion.kernels.get(node)) and kernel.sources:
                lowered = lower(kernel, buffers, simplified)
                steps.append(_as_copy(lowered) or _Call(node.device, lowered))

        self._compile([step for step in steps if isinstance(step, _Call)])
        inputs = {at: buffers[node] for at, node in enumerate(nodes) if node.op is Op.BUFFER}
        results = {at: buffers[node] for at, node in enumerate(nodes) if node in kept and node.op is not Op.BUFFER}
        items = [self._launch(step) if isinstance(step, _Call) else step for step in steps]
        items, temporaries = plan_memory(items, {*inputs.values(), *results.values()})
        return Schedule(items, inputs, results, temporaries)

    def _compile(self, calls: list[_Call]) -> None:
        """A driver takes several times as long over kernels one by one as over one program that holds them all."""
        if len(self._programs) > _MAX_KERNELS:
            self._programs.clear()
            self._kernels.clear()
        missing: defaultdict[Owner, dict[UOp, Compiled]] = defaultdict(dict)
        for device, lowered in calls:
            if (lowered.ast, device) not in self._programs:
                if (key := (lowered.ast, device.info)) not in self._kernels:
                    self._kernels[key] = compile_kernel(*key)
                    self.rendered += 1
                missing[device][lowered.ast] = self._kernels[key]
        for device, kernels in missing.items():
            program = Program(device, program_source([kernel.function for kernel in kernels.values()]))
            self._programs |= {(ast, device): program for ast in kernels}

    def _launch(self, call: _Call) -> ExecItem:
        device, lowered = call
        kernel = self._kernels[lowered.ast, device.info]
        buffers = lowered.buffers

        def argument(node: UOp, dtype: str) -> Argument:
            if node.op is Op.PARAM:
                return buffers[int(node.arg.position)]
            if node.op is Op.SCALAR:
                return Symbol(Var(scalar_name(lowered.scalars[node.arg].arg)), dtype)
            return Symbol(node.to_expr(), dtype)

        return ExecItem.kernel(
            self._programs[lowered.ast, device],
            kernel.function.name,
            [argument(*parameter) for parameter in kernel.function.parameters],
            global_size=kernel.global_size,
            local_size=kernel.local_size,
            writes=buffers[:1],
            reads=buffers[:1] if lowered.keeps_old else (),
            estimates=kernel.estimates,
        ).bind({}, lowered.offsets)


def _fuse(order: list[UOp], forced: set[UOp], simplified: dict[UOp, UOp]) -> Fusion:
    fusion = Fusion(order, forced, simplified)
    # A part that is computed from other parts of the same tensor is stored first, which beats copying the whole.
    partial = [k for node, k in fusion.kernels.items() if node.op in OVERWRITES and node.op is not Op.ASSIGN]
    clashing = {storage_of(s) for kernel in partial if reads_elsewhere(kernel) for s in kernel.output.src[1:]}
    return Fusion(order, forced | clashing, simplified) if clashing - forced else fusion


def _bytes(node: UOp) -> int:
    return capacity(node.shape) * node.dtype.itemsize


def _as_copy(lowered: Lowered) -> ExecItem | None:
    """A kernel that only moves one run of elements needs no compiling."""
    if len(lowered.buffers) != 2 or (copy := as_plain_copy(lowered.ast, lowered.offsets)) is None:
        return None
    target, source = lowered.buffers
    return ExecItem.copy(target.view(copy.target, copy.size), source.view(copy.source, copy.size))
