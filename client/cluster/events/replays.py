"""The replays sent during a profile, by which an engine's rows are matched to the items that they stand for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tgd.client.cluster.events.spans import MARK, Mark
from tgd.runtime.events import PEER_SHIFT, Row
from tgd.runtime.expr import Values
from tgd.runtime.items import Estimates, ExecItem

_IN_FLIGHT = 1 << 14  # far more replays than credit lets a client run ahead


class StepInfo(NamedTuple):
    """All that a profile needs of an item. It keeps no buffer alive."""

    item: int  # its position in the graph
    name: str
    origin: str
    estimates: Estimates
    source: str | None
    members: tuple[str, ...] = ()  # of a collective: the devices, by rank
    rank: int = 0

    @staticmethod
    def of(index: int, item: ExecItem, host: str) -> StepInfo:
        name = item.name
        if item.collective:
            members = tuple(repr(buffer.device) for buffer in item.reads)
            rank = [buffer.device.host for buffer in item.reads].index(host)
            return StepInfo(index, name, item.origin, item.estimates, None, members, rank)
        if item.program is None:
            source, target = item.reads[0].device, item.writes[0].device
            name = "copy" if source is target else f"copy from {source}"
            if item.kind == "transfer":
                name = f"send to {target}" if host == source.host else f"receive from {source}"
        return StepInfo(index, name, item.origin, item.estimates, item.program.source if item.program else None)


StepInfos: TypeAlias = Mapping[int, Sequence[StepInfo]]  # by the host's number, and then the step's position


class Replays:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._replays: dict[tuple[int, int], tuple[StepInfos, Values, Mark | None]] = {}

    def count(self) -> int:
        return len(self._replays)

    def add(self, graph: int, number: int, infos: StepInfos, values: Values) -> None:
        if len(self._replays) < self._capacity + _IN_FLIGHT:
            self._replays[graph, number] = infos, values, MARK.get()

    def find(self, host: int, row: Row) -> tuple[StepInfo, Values, Mark | None] | None:
        found = self._replays.get((row.graph, row.replay))
        return (found[0][host][row.step % (1 << PEER_SHIFT)], found[1], found[2]) if found else None

    def forget_ended(self, count: int) -> None:
        """Drops those of the first `count` replays that have surely ended."""
        for key in list(self._replays)[: max(0, count - _IN_FLIGHT)]:
            del self._replays[key]
