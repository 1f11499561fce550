"""This machine, as far as this process may use it: its cores and its memory."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tgd.runtime.devices import format_bytes
from tgd.runtime.errors import OutOfMemory


def cores(root: Path = Path("/")) -> int:
    """Those of its affinity mask, or fewer if a control group gives it less time than that."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits(root, "", "cpu.max"), *_limits(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([count, *(math.ceil(quota / period) for quota, period in quotas)])


def memory(root: Path = Path("/")) -> int:
    limits = [*_limits(root, "", "memory.max"), *_limits(root, "memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(size for (size,) in limits)])


def allocate(size: int, alignment: int) -> tuple[memoryview, int]:
    """Host memory, and its address."""
    try:
        padded = np.empty(size + alignment, np.uint8)
    except MemoryError as error:
        raise OutOfMemory(f"cannot hold {format_bytes(size)}: {error}") from None
    address = padded.ctypes.data
    return padded[-address % alignment :][:size].data, address + -address % alignment


def _limits(root: Path, controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's control group and those above it, where a limit is set.

    Version 2 of control groups has one hierarchy, whose controller is "".
    """
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for level in (Path(group), *Path(group).parents) if controller in controllers.split(",") else ():
                folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                with contextlib.suppress(OSError):
                    words = [word for name in files for word in (folder / name).read_text().split()]
                    if all(map(str.isdecimal, words)):  # no limit is "max", or -1
                        yield list(map(int, words))
