"""How large a model's paged KV cache is made, and the memory that generating with it takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tgd.client.cluster import Device
from tgd.compiler.kernel.matmuls import library_types
from tgd.compiler.shard.pieces import even_sizes
from tgd.compiler.sizes import capacity
from tgd.models.decoder import Decoder
from tgd.models.kernels.paging import PAGE
from tgd.models.kernels.writing import kernel_target
from tgd.models.layers.linear import Layer
from tgd.models.layers.mixture import Mixture
from tgd.models.matrices import Packed
from tgd.models.weights import Home, bytes_by_device
from tgd.runtime.devices import NATIVE_C
from tgd.runtime.memory_pool import block_size

CHUNK = 128  # the most tokens of a prompt in one replay. A library for products wants more
_LARGEST_CHUNK, _BYTES_PER_TOKEN = 1024, 1 << 25
_USUAL_CONTEXT = 2048
_LOGITS = 12  # arrays of the vocabulary's size that sampling has for each sequence, at most


class CacheSize(NamedTuple):
    context: int  # the most positions of one sequence
    positions: int  # of all sequences together
    slots: int  # the most sequences at a time
    chunk: int

    @staticmethod
    def of(model: Decoder, context: int, positions: int = 0, slots: int = 1) -> CacheSize:
        return CacheSize(context, max(positions, context), slots, min(chunk_size(model), context))

    def pages(self, window: int | None) -> int:
        """For the layers that have this window. They need only that for each sequence, and as much to remember."""
        whole = -(-self.positions // PAGE) + 1  # with one to copy the start of a page from
        return min(whole, 2 * self.slots * (-(-(window + self.chunk) // PAGE) + 1)) if window else whole


def devices_in(home: Home) -> tuple[Device, ...]:
    return home if isinstance(home, tuple) else (home,)


def windows_of(model: Decoder) -> list[int | None]:
    return list(model.windows) or [None] * len(model.blocks)


def chunk_size(model: Decoder) -> int:
    infos = [device.info for home in {block.device for block in model.blocks} for device in devices_in(home)]
    room = min(info.memory_total // _BYTES_PER_TOKEN if library_types(info.target) else 0 for info in infos)
    return min(max(room - room % CHUNK, CHUNK), _LARGEST_CHUNK)


def cache_capacity(positions: int, context: int) -> int:
    """Kernels are compiled for the cache's size, so that comes in few and large steps."""
    return min(context, max(_USUAL_CONTEXT, 1 << (positions - 1).bit_length()))


def devices_of(model: Decoder) -> list[Device]:
    homes = model.device, *(block.device for block in model.blocks)
    return list(dict.fromkeys(device for home in homes for device in devices_in(home)))


def free_bytes(model: Decoder) -> dict[Device, int]:
    return {device: device.memory_free for device in devices_of(model)}


def fit_cache(model: Decoder, least: int, most: int, slots: int, rooms: dict[Device, float]) -> CacheSize:
    """The longest context from `least` to `most` that fits the rooms, and then as much as fits for further slots."""

    def fits(size: CacheSize) -> bool:
        return all(need <= rooms[device] for device, need in generating_bytes(model, size).items())

    longest = (CacheSize.of(model, context, 0, slots) for context in _round_numbers(least, most))
    size = next(filter(fits, longest), CacheSize.of(model, least, 0, slots))
    fullest = (size._replace(positions=count) for count in _round_numbers(size.context, slots * size.context))
    return next(filter(fits, fullest), size)


def _round_numbers(least: int, most: int) -> list[int]:
    """The largest first. They are few, so that the compiled kernels still serve when free memory has changed a bit."""
    between = (factor << shift for shift in range(most.bit_length()) for factor in (2, 3))
    return sorted({most, *(number for number in between if least < number < most)}, reverse=True)


def generating_bytes(model: Decoder, size: CacheSize) -> Counter[Device]:
    """What each of the model's devices needs, besides the weights."""
    needs = Counter(dict.fromkeys(devices_of(model), 0))
    for block, window in zip(model.blocks, windows_of(model)):
        devices = devices_in(block.device)
        for device, heads in zip(devices, even_sizes(model.cache_shape[0], len(devices))):
            needs[device] += cache_bytes(model, heads, size.pages(window))
    needs.update(dict.fromkeys(needs, working_bytes(model, size)))
    needs[model.first_device] += picking_bytes(model, size)
    return needs


def cache_bytes(model: Decoder, heads: int, pages: int) -> int:
    """Of one block, which has one more page for the rows that only fill a batch."""
    return 2 * block_size(4 * heads * (pages + 1) * PAGE * model.cache_shape[1])


def picking_bytes(model: Decoder, size: CacheSize) -> int:
    return 4 * _LOGITS * model.vocabulary * size.slots


def working_bytes(model: Decoder, size: CacheSize) -> int:
    """For a chunk of a prompt: its attention, and a few of its widest activations."""
    chunk, width, (shared, head) = size.chunk, int(model.embedding.shape[1]), model.cache_shape
    seen = max(min(size.context, window + chunk) if window else size.context for window in windows_of(model))
    total = 4 * 16 * chunk * width + 4 * 2 * size.slots * model.heads * (2 * seen // PAGE + 2) * (head + 2)
    homes = {block.device for block in model.blocks}
    if any(isinstance(home, tuple) or home.info.target.format != NATIVE_C for home in homes):
        total += 4 * 2 * (seen + chunk) * (chunk * model.heads + shared * head)  # the scores, and the gathered pages
    total += 4 * chunk * max((part.activations for part in model.parts() if isinstance(part, Mixture)), default=0)
    groups = Counter(block.device for block in model.blocks if isinstance(block.device, tuple))
    # What is exchanged has buffers of its own, twice in each block.
    total += 4 * chunk * width * 2 * max((len(group) * blocks for group, blocks in groups.items()), default=0)
    # Where a matrix is unpacked, that is done once for all of a chunk's tokens. Room is left for two, in float32.
    total += 2 * 4 * max((_unpacked_size(part) for block in model.blocks for part in packed_in(block)), default=0)
    return block_size(total)


def packed_in(block: object) -> Iterator[Packed]:
    for layer in block.parts() if isinstance(block, Layer) else ():
        for value in vars(layer).values():
            yield from (part for part in (value if isinstance(value, list) else [value]) if isinstance(part, Packed))


def _unpacked_size(matrix: Packed) -> int:
    """The most weights of it that one device has in floats. A CPU unpacks no matrix, and a CUDA card no stack."""
    if (target := kernel_target(matrix.scales)) and (target.format == NATIVE_C or len(matrix.shape) > 2):
        return 0
    return capacity(matrix.shape) * max(bytes_by_device(matrix.scales).values()) // max(int(matrix.scales.nbytes()), 1)
