"""Devices that all do the same are compiled for as one, with the rank as a variable.

So the compiler's work does not grow with their number. Only its last step is done for each: `schedule/steps.py`.
Where the devices turn out to differ in what they do, `Asymmetric` sends the compiler back to take them one by one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from tgd.compiler.ir.arguments import Exchange, Place, Sharding, Split, Stored
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.schedule.structure import Structure
from tgd.compiler.shard import exchanges
from tgd.compiler.shard.pieces import SMALL, Shards, copy, cut, home, put, size_in_bytes
from tgd.compiler.sizes import Variable, capacity, is_static, tidy
from tgd.runtime.buffer import Owner
from tgd.runtime.devices import DeviceInfo

RANK = "rank"  # the variable's name


class Asymmetric(Exception):
    """The devices do not all do the same."""


@dataclass(frozen=True, eq=False)
class Ranks:
    """It stands for each of the devices, wherever the compiler takes one."""

    devices: tuple[Owner, ...]
    host: str = ""

    @property
    def info(self) -> DeviceInfo:
        return self.devices[0].info

    def start_of(self, size: int) -> Any:
        """Where each device's part begins, if all have this size."""
        return tidy(Variable(RANK, 0, len(self.devices) - 1) * size)

    def __repr__(self) -> str:
        return f"each of {len(self.devices)} devices"


def as_one(structure: Structure, roots: Iterable[UOp]) -> tuple[Structure, Ranks] | None:
    """The graph with a Ranks in the place of its tuple of devices, if it has one such tuple and could be symmetric."""
    placed = [arg for _, _, arg, _ in structure.entries if isinstance(arg, Place | Stored | Sharding)]
    groups = {arg.device for arg in placed if isinstance(arg.device, tuple)}
    # With no result on all of them, most of the devices may have nothing to do, or be lost.
    if len(groups) != 1 or not any(isinstance(root.device, tuple) for root in roots):
        return None
    [devices] = groups
    kinds = {(info.kind, info.target, info.max_argument_bytes) for info in (device.info for device in devices)}
    if len(kinds) > 1 or not exchanges.take_steps(devices) or any(entry[0] is Op.JOIN for entry in structure.entries):
        return None
    group = (cast(Owner, ranks := Ranks(devices)),)
    entries = tuple(
        (op, dtype, arg._replace(device=group) if getattr(arg, "device", None) == devices else arg, sources)
        for op, dtype, arg, sources in structure.entries
    )
    return replace(structure, entries=entries), ranks


def ranks_of(devices: Sequence[Owner | None]) -> Ranks | None:
    return next((device for device in cast(Sequence[object], devices) if isinstance(device, Ranks)), None)


def require_alike(values: Iterable[object]) -> None:
    """Of what each device would have been given."""
    first, *others = values
    if any(other != first for other in others):
        raise Asymmetric


def conform_as_one(value: Shards, device: Owner, split: Split | None) -> UOp:
    """The value's one part in another layout. One of the two layouts, or both, is on a Ranks."""
    [part], is_on_all, is_for_all = value.parts, ranks_of([home(value.parts[0])]), ranks_of([device])
    require_alike(split.sizes if split else [None])
    if (split or value.split) and not (is_static(part.shape) and capacity(part.shape)):
        raise Asymmetric
    if not is_on_all:
        return _dealt(part, device, split) if split else _sent(part, device)
    if value.pending and split:
        return exchanges.reduce_scatter([part], value.pending, split)[0]
    if value.pending:
        return (copy if is_for_all else _sent)(exchanges.all_reduce([part], value.pending)[0], device)
    if value.split and not is_for_all:
        return _collected(part, value.split, device)
    if value.split and split:
        if not exchanges.is_even_swap(part, value.split, split):
            raise Asymmetric
        return exchanges.all_to_all([part], value.split, split)[0]
    if value.split:
        return exchanges.all_gather([part], value.split)[0]
    if split and is_for_all:
        return cut(part, split.axis, is_for_all.start_of(split.sizes[0]), split.sizes[0])
    return copy(part, device)


def _sent(part: UOp, device: Owner) -> UOp:
    """A large one has better ways, which are not the same for every device."""
    if size_in_bytes(part) > SMALL:
        raise Asymmetric
    return copy(part, device)


def _dealt(whole: UOp, device: Owner, split: Split) -> UOp:
    front = exchanges.to_front(whole, split.axis)
    [part] = exchanges.exchanged(Exchange("scatter"), [front], [Place(put(front.shape, 0, split.sizes[0]), device)])
    return exchanges.from_front(part, split.axis)


def _collected(part: UOp, split: Split, device: Owner) -> UOp:
    front = exchanges.to_front(part, split.axis)
    [whole] = exchanges.exchanged(Exchange("gather"), [front], [Place(put(front.shape, 0, sum(split.sizes)), device)])
    return exchanges.from_front(whole, split.axis)
