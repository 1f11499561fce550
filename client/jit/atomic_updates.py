"""Arranges a step so that the loss of a host leaves the state that it updates as it was on the others.

An engine overwrites a guarded buffer only once all data that comes earlier in the graph has arrived. So each update
has to be an overwrite, as late as can be, and after a word from every other host.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.schedule.compile import Schedule
from tgd.compiler.schedule.memory import Placeholder
from tgd.compiler.schedule.structure import FlatGraph, storage_of
from tgd.compiler.sizes import is_static
from tgd.runtime.buffer import Buffer, Owner
from tgd.runtime.items import ExecItem

_PARTIAL = (Op.UPDATE, Op.SCATTER, Op.CUSTOM)
_TRAVELLING = ("transfer", "collective")
_SMALL = 64 << 10  # bytes, of state that costs little to copy at each step
_MAX_MESH = 8  # hosts. More hear only from those that they exchange data with


def make_updates_atomic(
    schedule: Schedule, flat: FlatGraph, updates: Mapping[UOp, UOp], outputs: Iterable[UOp]
) -> tuple[Schedule, frozenset[Buffer]]:
    """Also gives the guarded buffers.

    `updates` has the old and new node of each tensor that is changed, among `outputs`.
    """
    at, stay = flat.positions, set(map(storage_of, outputs))
    news = {old: storage_of(new) for old, new in updates.items() if old in at}
    news = {old: new for old, new in news.items() if at[new] in schedule.results}
    # Filling in a part of a cache is no step of training, and a model's tokens are not to wait for the sake of it.
    is_step = len(_hosts_of(schedule.items)) > 1 and any(new.op not in _PARTIAL for new in news.values())
    if is_step:
        alike = {at[old]: at[new] for old, new in news.items() if old not in stay and _is_alike(old, new)}
        schedule = _overwriting(schedule, alike)
    slots = ((schedule.inputs[at[old]], schedule.results[at[new]]) for old, new in news.items())
    state = frozenset(old for before, after in slots for old, new in zip(before.buffers, after.buffers) if old is new)
    if is_step:
        schedule = _reordered(schedule, _with_updates_last(schedule.items, state))
        wholes = (schedule.inputs[at[old]] for old, new in news.items() if new.op not in _PARTIAL)
        small = [b for slot in wholes if not slot.split for b in slot.buffers if b in state and b.size <= _SMALL]
        if early := small and _overwritten_early(schedule.items, small):
            schedule = _on_stand_ins(schedule, early)
        schedule = _starting_with(_liveness_checks(schedule.items, state), schedule)
    return schedule, state


def _is_alike(old: UOp, new: UOp) -> bool:
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) and is_static(old.shape)


def _overwriting(schedule: Schedule, updates: Mapping[int, int]) -> Schedule:
    """A new value that is computed beside the old one is then copied over it. `updates` has the positions of both."""
    items, results, temporaries = list(schedule.items), dict(schedule.results), list(schedule.temporaries)
    given = {buffer for slot in schedule.inputs.values() for buffer in slot.buffers}
    taken = {buffer for slot in results.values() for buffer in slot.buffers}
    for old, new in updates.items():
        before, after = schedule.inputs[old], results[new]
        if before.split == after.split and taken.isdisjoint(before.buffers) and given.isdisjoint(after.buffers):
            items += map(ExecItem.copy, before.buffers, after.buffers)
            temporaries += after.buffers
            results[new] = before
    return replace(schedule, items=items, results=results, temporaries=temporaries)


def _with_updates_last(items: Sequence[ExecItem], state: frozenset[Buffer]) -> list[int]:
    """An order of the items in which the state is overwritten after each transfer that does not depend on that."""
    earlier = _dependencies(items)
    needed: set[int] = set()
    for at in reversed(range(len(items))):
        if at in needed or items[at].kind in _TRAVELLING:
            needed |= {at, *earlier[at]}
    late: set[int] = set()
    for at, item in enumerate(items):
        if at not in needed and (_overwrites(item, state) or not late.isdisjoint(earlier[at])):
            late.add(at)
    return sorted(range(len(items)), key=late.__contains__)


def _reordered(schedule: Schedule, order: Sequence[int]) -> Schedule:
    kernels = {new: schedule.kernels[old] for new, old in enumerate(order) if old in schedule.kernels}
    return replace(schedule, items=[schedule.items[old] for old in order], kernels=kernels)


def _starting_with(copies: Sequence[ExecItem], schedule: Schedule) -> Schedule:
    """What the copies write is temporary, and so is what they read, unless it is an input."""
    given = {buffer for slot in schedule.inputs.values() for buffer in slot.buffers}
    used = dict.fromkeys(buffer for copy in copies for buffer in (*copy.reads, *copy.writes) if buffer not in given)
    return replace(
        schedule,
        items=[*copies, *schedule.items],
        kernels={at + len(copies): kernel for at, kernel in schedule.kernels.items()},
        temporaries=[*schedule.temporaries, *used],
    )


def _overwritten_early(items: Sequence[ExecItem], state: Sequence[Buffer]) -> list[Buffer]:
    """Those that are overwritten before the last transfer, as a count of steps or a running average can be."""
    last = max((at for at, item in enumerate(items) if item.kind in _TRAVELLING), default=0)
    written = {buffer.base or buffer for item in items[: last + 1] for buffer in item.writes}
    return [buffer for buffer in state if buffer in written]


def _on_stand_ins(schedule: Schedule, state: Sequence[Buffer]) -> Schedule:
    """The step works on a copy of each of these buffers, and copies it back at its end."""
    stand_ins: dict[Buffer, Buffer] = {buffer: Placeholder(buffer.device, buffer.size, "") for buffer in state}
    items = [
        item.bind(stand_ins, {}) if any((b.base or b) in stand_ins for b in (*item.reads, *item.writes)) else item
        for item in schedule.items
    ]
    items += map(ExecItem.copy, state, stand_ins.values())
    return _starting_with(list(map(ExecItem.copy, stand_ins.values(), state)), replace(schedule, items=items))


def _dependencies(items: Sequence[ExecItem]) -> list[set[int]]:
    """For each item, the earlier ones that it has to stay behind."""
    writers: dict[Buffer, int] = {}
    readers: defaultdict[Buffer, list[int]] = defaultdict(list)
    found = []
    for at, item in enumerate(items):
        reads, writes = ({buffer.base or buffer for buffer in buffers} for buffers in (item.reads, item.writes))
        earlier = {writers[buffer] for buffer in reads | writes if buffer in writers}
        found.append(earlier.union(*(readers.pop(buffer, ()) for buffer in writes)))
        for buffer in reads - writes:
            readers[buffer].append(at)
        writers |= dict.fromkeys(writes, at)
    return found


def _liveness_checks(items: Sequence[ExecItem], state: frozenset[Buffer]) -> list[ExecItem]:
    """Empty transfers to each host with state, from those that it would not hear from before it overwrites any."""
    hosts = _hosts_of(items)
    routes = [(item.reads[0].device.host, item.writes[0].device.host) for item in items if item.kind == "transfer"]
    pairs = [(a, b) for a in hosts for b in hosts if a != b] if len(hosts) <= _MAX_MESH else routes
    unheard = dict.fromkeys([*pairs, *(pair[::-1] for pair in pairs)])
    updating: set[str] = set()
    for item in items:
        if _overwrites(item, state):
            updating.add(item.writes[0].device.host)
        elif item.collective:  # which ends on no host before all have begun it
            members = {buffer.device.host for buffer in item.reads}
            unheard = {pair: None for pair in unheard if pair[1] in updating or not members.issuperset(pair)}
        elif item.kind == "transfer" and (target := item.writes[0].device.host) not in updating:
            unheard.pop((item.reads[0].device.host, target), None)
    sent, received = ({host: Placeholder(device, 0, "") for host, device in hosts.items()} for _ in range(2))
    return [ExecItem.copy(received[target], sent[source]) for source, target in unheard if target in updating]


def _hosts_of(items: Sequence[ExecItem]) -> dict[str, Owner]:
    """A device of each host that takes part."""
    return {buffer.device.host: buffer.device for item in items for buffer in (*item.reads, *item.writes)}


def _overwrites(item: ExecItem, state: frozenset[Buffer]) -> bool:
    return any((buffer.base or buffer) in state for buffer in item.writes)
