"""Where a model's blocks go, by the devices' free memory, and whether it fits at all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from tgd.client.cluster import Device
from tgd.models.cache_size import CacheSize, cache_bytes, generating_bytes, picking_bytes, windows_of, working_bytes
from tgd.models.decoder import Decoder
from tgd.models.weights import bytes_by_device
from tgd.nn.state import get_parameters
from tgd.runtime.devices import format_bytes
from tgd.runtime.errors import OutOfMemory
from tgd.runtime.memory_pool import block_size


def pick_front(model: Decoder, size: CacheSize, free: dict[Device, int]) -> Device:
    """The device for the embedding and the output layer: the first that has room.

    Here and below, `model` is a trial one with everything on one device.
    """
    needed = front_bytes(model, size) + working_bytes(model, size)
    return next((device for device in free if free[device] >= needed), next(iter(free)))


def share_out(model: Decoder, size: CacheSize, free: dict[Device, int], front: Device, head: float = 0) -> list[int]:
    """How many blocks each device takes: in proportion to its free memory, as far as they fit.

    The front device counts as having `head` blocks already.
    """
    sizes, rooms = block_bytes(model, size), list(_rooms(model, size, free, front).values())
    counts, usual, devices = [0] * len(free), sum(sizes) / len(sizes), list(free)

    def fullness(at: int) -> float:
        return (counts[at] + 1 + head * (devices[at] is front)) / max(free[devices[at]], 1)

    for _ in sizes:
        # Ties go to the later device, as the first mostly has the embedding. If none has room, `check_fit` will say.
        fitting = [at for at in reversed(range(len(free))) if (counts[at] + 1) * usual <= rooms[at]]
        counts[min(fitting or range(len(free)), key=fullness)] += 1
    ends = accumulate(counts)
    if all(not count or sum(sizes[end - count : end]) <= room for count, end, room in zip(counts, ends, rooms)):
        return counts
    filled = _filled_in_turn(sizes, rooms)
    return filled if sum(filled) == len(sizes) else counts


def head_in_blocks(model: Decoder) -> float:
    """The work of the output layer for a token, as a number of blocks."""
    return held_by(model.head).total() / held_by(model.blocks).total() * len(model.blocks)


def fill_gaps(
    model: Decoder, size: CacheSize, free: dict[Device, int], front: Device, homes: Sequence[Device | None]
) -> list[Device]:
    """Finds devices for the blocks that have none. A device gets its new blocks in one run, so hops stay few."""
    sizes, rooms = block_bytes(model, size), _rooms(model, size, free, front)
    for needed, home in zip(sizes, homes):
        if home:
            rooms[home] -= needed
    chosen = []
    for needed in (needed for needed, home in zip(sizes, homes) if home is None):
        chosen.append(roomiest := max(rooms, key=rooms.__getitem__))
        rooms[roomiest] -= needed
    in_order = iter(sorted(chosen, key=list(free).index))
    return [home or next(in_order) for home in homes]


def block_bytes(model: Decoder, size: CacheSize) -> list[int]:
    return [
        held_by(block).total() + cache_bytes(model, model.cache_shape[0], size.pages(window))
        for block, window in zip(model.blocks, windows_of(model))
    ]


def _rooms(model: Decoder, size: CacheSize, free: dict[Device, int], front: Device) -> dict[Device, int]:
    """What each device has for blocks."""
    working, tables = working_bytes(model, size), front_bytes(model, size)
    return {device: room - working - tables * (device is front) for device, room in free.items()}


def _filled_in_turn(sizes: list[int], rooms: list[int]) -> list[int]:
    """Blocks differ, by their windows and their experts. If they fit in any way, they fit in this one."""
    counts: list[int] = []
    for room in rooms:
        counts.append(sum(total <= room for total in accumulate(sizes[sum(counts) :])))
    return counts


def check_fit(name: str, model: Decoder, size: CacheSize, offered: dict[Device, int]) -> None:
    needs = held_by(model) + generating_bytes(model, size)
    free = {device: offered[device] for device in needs}
    if short := [device for device in needs if needs[device] > free[device]]:
        advice = (
            "a tensor split is even, so try a pipeline"
            if isinstance(model.device, tuple)
            else "add hosts, or move layers"
        )
        raise OutOfMemory(
            f"{name} needs {format_bytes(needs.total())} with a cache of {size.positions} positions, and its devices "
            f"have {format_bytes(sum(free.values()))} free.\n{short[0]} would have to hold "
            f"{format_bytes(needs[short[0]])}, and has {format_bytes(free[short[0]])}: {advice}."
        )


def held_by(part: object) -> Counter[Device]:
    """The memory that its weights take."""
    held: Counter[Device] = Counter()
    for tensor in get_parameters(part):
        held.update({device: block_size(size) for device, size in bytes_by_device(tensor).items()})
    return held


def front_bytes(model: Decoder, size: CacheSize) -> int:
    return held_by(vars(model) | {"blocks": ()}).total() + picking_bytes(model, size)
