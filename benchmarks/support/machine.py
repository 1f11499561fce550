"""What every contender gets of this machine: the same cores, and the same kind of memory."""

import os
import platform
import re
from pathlib import Path

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Huge pages, and freed memory kept for reuse, as in tgd's engines. Without them, a peer that allocates large results
# is timed mostly on page faults.
HUGE_PAGES = {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={4 << 30}"}
_VECTORS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "asimd", "asimddp", "i8mm")


def describe() -> str:
    """A virtual machine's CPU often has a vague name, so its vector extensions are given too."""
    info = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    name = found[1] if (found := re.search(r"model name\s*: (.*)", info)) else platform.machine()
    words = set(info.split())
    return ", ".join([f"{CORES} cores of {name}", *(flag for flag in _VECTORS if flag in words)])
