"""The memory planner: temporaries whose lives don't overlap share a buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from tgd.runtime.buffer import Buffer, Owner
from tgd.runtime.items import ExecItem


class Placeholder(Buffer):
    """It knows the user's line that made the value that it is for."""

    __slots__ = ("origin",)

    def __init__(self, device: Owner, size: int, origin: str) -> None:
        super().__init__(device, size)
        self.origin = origin


def origin_of(buffer: Buffer) -> str:
    return buffer.origin if isinstance(buffer, Placeholder) else ""


def plan_memory(items: Sequence[ExecItem], lasting: Collection[Buffer]) -> tuple[list[ExecItem], list[Buffer]]:
    """The items on as few temporaries as is easy to find, and those temporaries. `lasting` buffers are left alone."""
    uses = [[b.base or b for b in (*item.writes, *item.reads) if (b.base or b) not in lasting] for item in items]
    last_use = {buffer: at for at, buffers in enumerate(uses) for buffer in buffers}
    # Sharing would make a copy between devices wait for unrelated kernels, and them for it.
    travelling = {
        buffer
        for item, buffers in zip(items, uses)
        if item.collective or (item.kind != "kernel" and item.reads[0].device is not item.writes[0].device)
        for buffer in buffers
    }
    groups: list[list[Buffer]] = []
    sizes: list[int] = []
    group_of: dict[Buffer, int] = {}
    free: defaultdict[Owner, list[int]] = defaultdict(list)
    for at, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in group_of:
                continue
            if (candidates := free[buffer.device]) and buffer not in travelling:
                # The tightest fit, or else the largest, which then grows.
                group = min(candidates, key=lambda g: (sizes[g] < buffer.size, abs(sizes[g] - buffer.size)))
                candidates.remove(group)
            else:
                group = len(groups)
                groups.append([])
                sizes.append(0)
            groups[group].append(buffer)
            sizes[group] = max(sizes[group], buffer.size)
            group_of[buffer] = group
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == at and buffer not in travelling:
                free[buffer.device].append(group_of[buffer])
    shared = [max(members, key=lambda buffer: buffer.size) for members in groups]
    places = {buffer: shared[group] for buffer, group in group_of.items() if shared[group] is not buffer}
    return [
        item if places.keys().isdisjoint(used) else item.bind(places, {}) for item, used in zip(items, uses)
    ], shared
