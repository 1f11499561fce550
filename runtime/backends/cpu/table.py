"""Steps as a table for the thread pool. A replay fills in one array of values, and runs them all with one call."""

from __future__ import annotations

import math
from array import array
from collections.abc import Hashable, Mapping, Sequence

from tgd.runtime.backends.cpu.module import Module
from tgd.runtime.backends.cpu.pool import COPY_PIECE, JOB_HEADER, ThreadPool, Words, address_of
from tgd.runtime.backends.interface import Frame, Step, grid_of
from tgd.runtime.errors import DeviceError
from tgd.runtime.expr import Expr, length
from tgd.runtime.items import Symbol
from tgd.runtime.wire.commands import Copy

_MAX_GROUPS = 1 << 62


class Table:
    """The values are the slots' addresses, and then scalars, grids and lengths. Steps share those that are equal."""

    def __init__(self, pool: ThreadPool, steps: Sequence[Step], modules: Mapping[int, Module]) -> None:
        self._modules = modules  # which must not be unloaded
        used = [(step.dst, step.src) if isinstance(step, Copy) else step.args for step in steps]
        self._slots = list({arg: None for args in used for arg in args if isinstance(arg, int)})
        self._found: dict[Hashable, int] = {slot: place for place, slot in enumerate(self._slots)}
        self._values = array("L", bytes(8 * len(self._slots)))
        self._symbols: list[tuple[int, Symbol]] = []
        self._grids: list[tuple[int, tuple[Expr, ...]]] = []  # that vary
        self._copies: list[tuple[int, Copy]] = []
        self._places = array("L")
        rows = []
        for step in steps:
            if isinstance(step, Copy):
                self._copies.append((place := self._append(0, 0, 1, 1), step))
                piece = min(step.size, COPY_PIECE) if isinstance(step.size, int) else COPY_PIECE
                rows.append((pool.copy_kernel, max(piece // 32, 1), len(self._places), place + 1))
                self._places.extend([self._found[step.dst], self._found[step.src], place])
            else:
                kernel = modules[step.program].kernel(step.name)
                rows.append((kernel.address, kernel.work, len(self._places), self._grid(step.global_size)))
                self._places.extend(map(self._argument, step.args))
        start = address_of(self._places)
        self._rows = array("L", [word for run, work, at, grid in rows for word in (run, work, start + 8 * at, grid)])
        self._values = job_header(self._rows) + self._values

    def job(self, frame: Frame) -> Words:
        memories, offsets, sizes, variables = frame
        job = self._values[:]
        addresses = array("L", [memories[slot].address + offsets[slot] for slot in self._slots])
        job[JOB_HEADER : JOB_HEADER + len(addresses)] = addresses
        try:
            for place, symbol in self._symbols:
                job[JOB_HEADER + place] = int.from_bytes(symbol.resolve(variables).tobytes(), "little")
            for place, grid in self._grids:
                job[JOB_HEADER + place : JOB_HEADER + place + 3] = _in_three_dimensions(grid_of(grid, variables))
            for place, copy in self._copies:
                size = job[JOB_HEADER + place] = length(copy.size, variables, min(sizes[copy.dst], sizes[copy.src]))
                job[JOB_HEADER + place + 1] = -(-size // COPY_PIECE)
        except ValueError as error:
            raise DeviceError(f"failed at a launch: {error}") from None
        return job

    def _append(self, *values: int) -> int:
        self._values.extend(values)
        return len(self._values) - len(values)

    def _argument(self, arg: int | bytes | Symbol) -> int:
        if arg not in self._found:
            self._found[arg] = self._append(int.from_bytes(arg, "little") if isinstance(arg, bytes) else 0)
            if isinstance(arg, Symbol):
                self._symbols.append((self._found[arg], arg))
        return self._found[arg]

    def _grid(self, sizes: tuple[Expr, ...]) -> int:
        if sizes not in self._found:
            is_fixed = all(isinstance(size, int) for size in sizes)
            self._found[sizes] = self._append(*_in_three_dimensions(grid_of(sizes, {}) if is_fixed else ()))
            if not is_fixed:
                self._grids.append((self._found[sizes], sizes))
        return self._found[sizes]


def job_header(rows: Words) -> Words:
    """The header of a job of these steps, which is not timed and signals nothing."""
    return array("L", [0, address_of(rows), len(rows) // 4, 0, (1 << 64) - 1])


def timed(job: Words) -> Words:
    """Has a job note when each step starts and ends, in the result. One with nothing to do leaves zeros."""
    times = array("L", bytes(16 * job[2]))
    job[3] = address_of(times)
    return times


def _in_three_dimensions(grid: tuple[int, ...]) -> Words:
    if math.prod(grid) > _MAX_GROUPS:
        raise DeviceError(f"cannot launch a kernel over {grid}: that is too many work-items")
    return array("L", (*grid, 1, 1)[:3] if grid else (0, 0, 0))
