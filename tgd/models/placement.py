"""Where a model's blocks go, by the devices' free memory, and whether it fits at all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from tgd.client.cluster import Device
from tgd.client.lazy.values import devices_of, split_of
from tgd.client.tensor import Tensor
from tgd.compiler.shard.pieces import even_sizes
from tgd.models.decoder import Decoder
from tgd.models.generation import chunk_size
from tgd.models.matrices import BLOCK, Packed
from tgd.nn.state import get_parameters, get_state_dict
from tgd.runtime.devices import format_bytes
from tgd.runtime.errors import OutOfMemory
from tgd.runtime.memory_pool import block_size


def bytes_by_device(tensor: Tensor) -> dict[Device, int]:
    devices, total = devices_of(tensor._node), int(tensor.nbytes())
    sizes = layout[0].sizes if (layout := split_of(tensor._node)) else None
    return {device: total * sizes[at] // max(sum(sizes), 1) if sizes else total for at, device in enumerate(devices)}


def pick_front(model: Decoder, devices: Sequence[Device], positions: int) -> Device:
    """The device for the embedding and the output layer: the first that has room.

    Here and in `share_out`, `model` is a trial one with everything on one device.
    """
    needed = _front_bytes(model) + _working_bytes(model, positions)
    return next((device for device in devices if device.memory_free >= needed), devices[0])


def share_out(model: Decoder, devices: Sequence[Device], front: Device, positions: int) -> list[int]:
    """How many blocks each device takes: in proportion to its free memory, as far as they fit."""
    block = _held(get_parameters(model.blocks[0])).total() + _cache_bytes(model, model.cache_shape[0], positions)
    free = [device.memory_free for device in devices]
    rooms = [size - _working_bytes(model, positions) for size in free]
    rooms[devices.index(front)] -= _front_bytes(model)
    counts = [0] * len(devices)
    for _ in model.blocks:
        # Ties go to the later device, as the first mostly has the embedding. If none has room, `check_fit` will say.
        fitting = [at for at in reversed(range(len(devices))) if (counts[at] + 1) * block <= rooms[at]]
        counts[min(fitting or range(len(devices)), key=lambda at: (counts[at] + 1) / max(free[at], 1))] += 1
    return counts


def check_fit(name: str, model: Decoder, positions: int) -> None:
    needs = _needs(model, positions)
    free = {device: device.memory_free for device in needs}
    if short := [device for device in needs if needs[device] > free[device]]:
        advice = (
            "a tensor split is even, so try a pipeline"
            if isinstance(model.device, tuple)
            else "add hosts, or move layers"
        )
        raise OutOfMemory(
            f"{name} needs {format_bytes(needs.total())} with a cache of {positions} positions, and its devices have "
            f"{format_bytes(sum(free.values()))} free.\n{short[0]} would have to hold {format_bytes(needs[short[0]])}, "
            f"and has {format_bytes(free[short[0]])}: {advice}."
        )


def _needs(model: Decoder, positions: int) -> Counter[Device]:
    needs = _held(get_parameters(model))
    for block in model.blocks:
        devices = block.device if isinstance(block.device, tuple) else (block.device,)
        for device, heads in zip(devices, even_sizes(model.cache_shape[0], len(devices))):
            needs[device] += _cache_bytes(model, heads, positions)
    return needs + Counter(dict.fromkeys(needs, _working_bytes(model, positions)))


def _held(tensors: Iterable[Tensor]) -> Counter[Device]:
    held: Counter[Device] = Counter()
    for tensor in tensors:
        held.update({device: block_size(size) for device, size in bytes_by_device(tensor).items()})
    return held


def _front_bytes(model: Decoder) -> int:
    return _held(get_parameters(model)).total() - _held(get_parameters(model.blocks)).total()


def _cache_bytes(model: Decoder, heads: int, positions: int) -> int:
    return 2 * block_size(4 * heads * positions * model.cache_shape[1])


def _working_bytes(model: Decoder, positions: int) -> int:
    """For a chunk of a prompt: its attention scores twice over, and a few of its widest activations."""
    chunk, width = min(chunk_size(model), positions), int(model.embedding.shape[1])
    size = 4 * chunk * (2 * model.heads * (positions + chunk) + 16 * width)
    if isinstance(model.device, tuple):  # what is exchanged has buffers of its own, twice in each block
        size += 4 * chunk * width * 2 * len(model.device) * len(model.blocks)
    if isinstance(model.embedding, Packed):  # a chunk is many tokens, so it pays to unpack a matrix once for them all
        scales = (part for name, part in get_state_dict(model.blocks[0]).items() if name.endswith(".scales"))
        blocks = max((max(bytes_by_device(part).values()) // part.dtype.itemsize for part in scales), default=0)
        size += 2 * 4 * BLOCK * blocks  # two of the largest, in float32
    return block_size(size)
