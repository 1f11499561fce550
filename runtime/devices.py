"""What a daemon tells about a device: enough for a client to compile for it without a driver of its own."""

import re
from typing import Literal

from msgspec import Struct

OPENCL_C = "opencl-c-1.2"
# A kernel that takes a buffer as an image2d_t gets rows of this many pixels, each of four float32.
IMAGE_WIDTH = 1024
PIXEL = 16


class DeviceInfo(Struct, frozen=True):
    name: str
    kind: Literal["cpu", "gpu"]
    driver: str
    formats: tuple[str, ...]  # the kinds of Program that it takes
    memory_total: int
    max_allocation: int
    alignment: int  # in bytes, of a view that is passed to a kernel
    compute_units: int
    vector_width: int  # float32 lanes in a native vector
    max_work_group: int
    max_work_items: tuple[int, ...]
    local_memory: int
    max_argument_bytes: int
    has_float64: bool
    max_image_rows: int = 0  # 0 if it has no images
    compute_capability: int = 0  # of an NVIDIA GPU: 86 for 8.6


def format_bytes(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"


def parse_bytes(text: str) -> int:
    """A size such as 300M, 1.5 GiB or 8gb. The units are powers of 1024."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])I?)?B?\s*", text.upper(), re.ASCII)
    if not match or not (size := int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))):
        raise ValueError(f"{text!r} is not a size: write it as in 300M or 8G")
    return size
