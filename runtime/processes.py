"""Helper processes of tgd's own, which talk to their parent in lines of JSON."""

import os
import sys

import msgspec

# A CPU's kernels stream faster from huge pages. NumPy asks for them from 4 MiB up, and this for all smaller buffers.
_HUGE_PAGES = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={4 << 20}:glibc.malloc.trim_threshold={64 << 20}"


def python_command(module: str) -> list[str]:
    # -P keeps a file in the working folder from standing in for a module.
    return [sys.executable, "-P", "-m", module]


def engine_environment() -> dict[str, str]:
    # pyopencl's caches are not checked, and it fails if it cannot write them.
    return {"GLIBC_TUNABLES": _HUGE_PAGES, **os.environ, "OPENBLAS_NUM_THREADS": "1", "PYOPENCL_NO_CACHE": "1"}


def line(message: msgspec.Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def claim_stdout() -> int:
    """Keeps standard output for messages, and sends what drivers and kernels print to standard error instead."""
    private = os.dup(1)
    os.dup2(2, 1)
    return private
