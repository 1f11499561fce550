"""Random blocks of each weight format, with what the gguf package unpacks them to."""

import gguf
import numpy as np

from tgd import Tensor
from tgd.models.formats import WEIGHT_FORMATS
from tgd.models.matrices import Packed


def random_blocks(name, *shape, seed=0):
    """Any bits at all in the codes, and scales near 1 / 500. The first two rows have the extreme codes."""
    random, format = np.random.default_rng(seed), WEIGHT_FORMATS[name]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // format.block, format.size), np.uint8)
    blocks[..., 0, :, :], blocks[..., 1, :, :] = 255, 0
    count = (*blocks.shape[:-1], format.scale_count)
    scales = (
        np.float16(random.normal(0, 0.002, count))
        if format.scale_type.is_float
        else random.integers(115, 123, count, np.uint8)
    )
    blocks[..., format.scale_bytes] = scales.view(np.uint8)
    return blocks


def unpacked_by_gguf(name, blocks):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks.reshape(*blocks.shape[:-2], -1), gguf.GGMLQuantizationType[name])


def packed(name, blocks, device=None):
    """With no kernel run for it."""
    format = WEIGHT_FORMATS[name]
    fields = (format.scale_bytes, format.scale_type), (format.code_bytes, format.code_type)
    return Packed(*(Tensor(np.ascontiguousarray(blocks[..., at]).view(dtype), device) for at, dtype in fields), name)


def random_matrix(name, *shape):
    """A repacked matrix, and its floats."""
    matrix = packed(name, blocks := random_blocks(name, *shape))
    matrix.repack()
    return matrix, unpacked_by_gguf(name, blocks)
