"""The steps of a schedule before their kernels are compiled, and each device's own where one stood for them all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from copy import copy as shallow_copy
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tgd.compiler.ir.arguments import Exchange
from tgd.compiler.ir.ops import Op
from tgd.compiler.schedule.lowering import Lowered
from tgd.compiler.schedule.memory import Placeholder, origin_of
from tgd.compiler.shard.pieces import senders
from tgd.compiler.shard.ranks import RANK, Ranks, ranks_of
from tgd.runtime.buffer import Buffer, Owner
from tgd.runtime.collectives import Collective, Combiner
from tgd.runtime.dtypes import DType
from tgd.runtime.expr import Expr
from tgd.runtime.items import Estimates, ExecItem

_COMBINERS: dict[Op, Combiner] = {
    Op.ADD: "add",
    Op.MUL: "multiply",
    Op.MAX: "maximum",
    Op.MIN: "minimum",
    Op.AND: "bitwise_and",
    Op.OR: "bitwise_or",
}


class KernelStep(NamedTuple):
    device: Owner
    lowered: Lowered
    origin: str


class ExchangeStep(NamedTuple):
    exchange: Exchange
    dtype: DType
    size: Expr  # of the whole, in bytes
    sources: Sequence[Buffer]
    targets: Sequence[Buffer]
    origin: str


Step: TypeAlias = ExecItem | KernelStep | ExchangeStep


class Replication:
    def __init__(self, ranks: Ranks | None) -> None:
        self._ranks = ranks
        self._own: dict[Buffer, tuple[Buffer, ...]] = {}

    def buffers(self, buffers: Iterable[Buffer]) -> tuple[Buffer, ...]:
        """The same ones, but each device's own in the place of one on all ranks."""
        return tuple([own for buffer in buffers for own in self._for_each(buffer)])

    def steps(self, steps: Iterable[Step]) -> Iterator[ExecItem | KernelStep]:
        for step in steps:
            if isinstance(step, ExchangeStep):
                yield from self._exchange(step)
            elif isinstance(step, ExecItem):
                yield from self._copies(step)
            elif ranks := ranks_of([step.device]):
                columns = zip(*map(self._for_each, step.lowered.buffers))
                for rank, (device, buffers) in enumerate(zip(ranks.devices, columns)):
                    lowered = shallow_copy(step.lowered)
                    lowered.buffers, lowered.offsets = list(buffers), lowered.offsets | {RANK: rank}
                    yield KernelStep(device, lowered, step.origin)
            else:
                yield step

    def _for_each(self, buffer: Buffer) -> tuple[Buffer, ...]:
        if self._ranks is None or not ranks_of([buffer.device]):
            return (buffer,)
        if buffer.base:
            return tuple([base.view(buffer.offset, buffer.size) for base in self._for_each(buffer.base)])
        if buffer not in self._own:
            self._own[buffer] = tuple([Placeholder(d, buffer.size, origin_of(buffer)) for d in self._ranks.devices])
        return self._own[buffer]

    def _copies(self, copy: ExecItem) -> Iterator[ExecItem]:
        sources, targets = self.buffers(copy.reads), self.buffers(copy.writes)
        if (sources, targets) == (copy.reads, copy.writes):
            yield copy
            return
        nearest = {source.device.host: source for source in sources}
        far = [target for target in targets if target.device.host not in nearest]
        holders = [sources[0], *far]
        pairs = [(target, nearest[target.device.host]) for target in targets if target.device.host in nearest]
        pairs += [(target, holders[at]) for target, at in zip(far, senders(len(holders), sources[0].size))]
        for target, source in pairs:
            yield replace(ExecItem.copy(target, source, copy.size), origin=copy.origin)

    def _exchange(self, step: ExchangeStep) -> Iterator[ExecItem]:
        (name, op, blocks), sources, targets = step.exchange, self.buffers(step.sources), self.buffers(step.targets)
        if name == "scatter":
            sources = tuple([sources[0].view(at * part.size, part.size) for at, part in enumerate(targets)])
        elif name == "gather":
            targets = tuple([targets[0].view(at * part.size, part.size) for at, part in enumerate(sources)])
        else:
            collective, moved = Collective(name, _COMBINERS[op], step.dtype.name, blocks), Estimates(bytes=step.size)
            yield ExecItem(
                "collective", name, sources, targets, moved, step.size, origin=step.origin, collective=collective
            )
            return
        for source, target in zip(sources, targets):
            yield replace(ExecItem.copy(target, source), origin=step.origin)
