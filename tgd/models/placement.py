"""Where a model's blocks go, by the devices' free memory, and whether it fits at all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from tgd.client.cluster import Device
from tgd.client.lazy.values import devices_of, split_of
from tgd.client.tensor import Tensor
from tgd.compiler.shard.pieces import even_sizes
from tgd.compiler.sizes import capacity
from tgd.models.decoder import Decoder
from tgd.models.generation import chunk_size
from tgd.models.kernels.writing import kernel_target
from tgd.models.layers.linear import Layer
from tgd.models.layers.mixture import Mixture
from tgd.models.matrices import Packed
from tgd.nn.state import get_parameters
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
    sizes = [
        _held(get_parameters(block)).total() + _cache_bytes(model, model.cache_shape[0], length)
        for block, length in zip(model.blocks, _cache_lengths(model, positions))
    ]
    free = [device.memory_free for device in devices]
    rooms = [size - _working_bytes(model, positions) for size in free]
    rooms[devices.index(front)] -= _front_bytes(model)
    counts, usual = [0] * len(devices), sum(sizes) / len(sizes)
    for _ in sizes:
        # Ties go to the later device, as the first mostly has the embedding. If none has room, `check_fit` will say.
        fitting = [at for at in reversed(range(len(devices))) if (counts[at] + 1) * usual <= rooms[at]]
        counts[min(fitting or range(len(devices)), key=lambda at: (counts[at] + 1) / max(free[at], 1))] += 1
    ends = accumulate(counts)
    if all(not count or sum(sizes[end - count : end]) <= room for count, end, room in zip(counts, ends, rooms)):
        return counts
    filled = _filled_in_turn(sizes, rooms)
    return filled if sum(filled) == len(sizes) else counts


def _filled_in_turn(sizes: list[int], rooms: list[int]) -> list[int]:
    """Blocks differ, by their windows and their experts. If they fit in any way, they fit in this one."""
    counts: list[int] = []
    for room in rooms:
        counts.append(sum(total <= room for total in accumulate(sizes[sum(counts) :])))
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
    for block, length in zip(model.blocks, _cache_lengths(model, positions)):
        devices = block.device if isinstance(block.device, tuple) else (block.device,)
        for device, heads in zip(devices, even_sizes(model.cache_shape[0], len(devices))):
            needs[device] += _cache_bytes(model, heads, length)
    return needs + Counter(dict.fromkeys(needs, _working_bytes(model, positions)))


def _held(tensors: Iterable[Tensor]) -> Counter[Device]:
    held: Counter[Device] = Counter()
    for tensor in tensors:
        held.update({device: block_size(size) for device, size in bytes_by_device(tensor).items()})
    return held


def _front_bytes(model: Decoder) -> int:
    return _held(get_parameters(model)).total() - _held(get_parameters(model.blocks)).total()


def _cache_lengths(model: Decoder, positions: int) -> list[int]:
    return model.cache_lengths(positions, chunk_size(model))


def _cache_bytes(model: Decoder, heads: int, positions: int) -> int:
    return 2 * block_size(4 * heads * positions * model.cache_shape[1])


def _working_bytes(model: Decoder, positions: int) -> int:
    """For a chunk of a prompt: its attention scores twice over, and a few of its widest activations."""
    chunk, width = min(chunk_size(model), positions), int(model.embedding.shape[1])
    size = 4 * chunk * (2 * model.heads * (max(_cache_lengths(model, positions)) + chunk) + 16 * width)
    size += 4 * chunk * max((part.activations for part in model.parts() if isinstance(part, Mixture)), default=0)
    if isinstance(model.device, tuple):  # what is exchanged has buffers of its own, twice in each block
        size += 4 * chunk * width * 2 * len(model.device) * len(model.blocks)
    # A chunk is many tokens, so it pays to unpack a matrix once for them all. Room is left for two, in float32.
    size += 2 * 4 * max((_unpacked_size(part) for block in model.blocks for part in _packed_in(block)), default=0)
    return block_size(size)


def _packed_in(block: object) -> Iterator[Packed]:
    for layer in block.parts() if isinstance(block, Layer) else ():
        for value in vars(layer).values():
            yield from (part for part in (value if isinstance(value, list) else [value]) if isinstance(part, Packed))


def _unpacked_size(matrix: Packed) -> int:
    """The most weights of it that one device has in floats. Where a stack has kernels of its own, that is none."""
    if len(matrix.shape) > 2 and kernel_target(matrix.scales):
        return 0
    return capacity(matrix.shape) * max(bytes_by_device(matrix.scales).values()) // max(int(matrix.scales.nbytes()), 1)
