"""What a daemon tells about a device: enough for a client to compile for it without a driver of its own."""

import re
from typing import Literal

from msgspec import Struct

OPENCL_C = "opencl-c-1.2"
NATIVE_C = "tgd-c-1"  # C with clang's vectors, and kernels as docs/backends.md describes them
CUDA_C = "cuda-c"
MATMULS = "matmul-1"  # see matmuls.py
LANGUAGES = {"opencl": OPENCL_C, "cuda": CUDA_C}  # the formats that users write, by the names that they use
# A kernel that takes a buffer as an image2d_t gets rows of this many pixels, each of four float32.
IMAGE_WIDTH = 1024
PIXEL = 16


class Target(Struct, frozen=True):
    """What the compiler makes code for. It picks the renderer and the heuristics, and is in the key of each cache."""

    format: str
    architecture: str  # such as "x86_64" or "aarch64", or "" if the driver hides it
    features: tuple[str, ...]  # of the instruction set, as far as the compiler has a use for them
    lanes: int  # float32 in a vector register
    registers: int  # vector registers
    cache: int  # bytes of fast memory that a work-group has to itself


class DeviceInfo(Struct, frozen=True):
    """The limits hold for OpenCL C, which every device takes. They are all that an older client knows."""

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
    backend: str = "opencl"
    native: Target | None = None  # if it runs another format better than OpenCL C
    takes_guard: bool = False  # whether its daemon knows that command, which release 0.1.0 does not
    takes_collectives: bool = False  # likewise, the step Exchange
    takes_keep: bool = False  # likewise
    reads_files: bool = False  # whether its daemon has a use for Locate: it may read a folder, or the hub

    @property
    def target(self) -> Target:
        registers = 32 if self.vector_width >= 16 else 16
        return self.native or Target(OPENCL_C, "", (), self.vector_width, registers, self.local_memory)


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
