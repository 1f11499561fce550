"""A step as a call of a kernel, with its arguments packed for the driver. A copy is a kernel too."""

from __future__ import annotations

import ctypes
import itertools
from typing import Any

from tgd.runtime.backends.cuda.driver import cu
from tgd.runtime.backends.cuda.module import Module, size_of
from tgd.runtime.backends.interface import Frame, Step, grid_of
from tgd.runtime.errors import DeviceError
from tgd.runtime.expr import Apply, length
from tgd.runtime.items import Symbol
from tgd.runtime.wire.commands import Copy, Launch

# A thread takes 16 bytes.
COPY_SOURCE = """extern "C" __global__ void copy_bytes(char *target, const char *source, long long size) {
  struct alignas(16) Piece { long long words[2]; };
  long long start = (blockIdx.x * 256ll + threadIdx.x) * 16;
  if (start + 16 <= size && ((unsigned long long)target | (unsigned long long)source) % 16 == 0)
    *(Piece *)(target + start) = *(const Piece *)(source + start);
  else
    for (long long at = start; at < start + 16 && at < size; at++) target[at] = source[at];
}"""
_COPY_GROUP, _COPY_PIECE = 256, 16
_ALIGNMENT = 16


class Call:
    def __init__(self, step: Step, module: Module) -> None:
        self.step, self._context = step, module.context
        self.launch = launch = _as_launch(step) if isinstance(step, Copy) else step
        self.function = module.function(launch)
        self.block = (*launch.local_size, 1, 1)[:3]
        self.grid: tuple[int, ...] = ()  # in blocks; empty if there is nothing to do
        *self._offsets, size = itertools.accumulate((n + -n % _ALIGNMENT for n in map(size_of, launch.args)), initial=0)
        self._values = ctypes.create_string_buffer(size)
        self._pointers = (ctypes.c_void_p * len(self._offsets))(
            *(ctypes.addressof(self._values) + at for at in self._offsets)
        )
        self.parameters = ctypes.addressof(self._pointers) if self._offsets else 0

    @property
    def is_empty(self) -> bool:
        return not self.grid

    def bind(self, frame: Frame) -> None:
        launch, (memories, offsets, sizes, values) = self.launch, frame
        try:
            if isinstance(self.step, Copy):
                length(self.step.size, values, min(sizes[self.step.dst], sizes[self.step.src]))
            for at, arg in zip(self._offsets, launch.args):
                if isinstance(arg, int):
                    data = (memories[arg].address + offsets[arg]).to_bytes(8, "little")
                else:
                    data = arg if isinstance(arg, bytes) else arg.resolve(values).tobytes()
                self._values[at : at + len(data)] = data
            blocks = [
                divmod(size, group) for size, group in zip(grid_of(launch.global_size, values), launch.local_size)
            ]
            if any(rest or count >> 31 for count, rest in blocks):
                raise ValueError(f"its global size is too large, or no multiple of {launch.local_size}")
        except ValueError as error:
            raise DeviceError(f"cannot launch {launch.name}: {error}") from None
        self.grid = (*(count for count, _ in blocks), 1, 1)[:3] if blocks else ()

    def enqueue(self, stream: Any) -> None:
        try:
            self._context.call(cu.cuLaunchKernel, self.function, *self.grid, *self.block, 0, stream, self.parameters, 0)
        except DeviceError as error:
            raise DeviceError(f"{error}, for {self.launch.name} in {self.grid} blocks of {self.block}") from None


def _as_launch(copy: Copy) -> Launch:
    per_block = _COPY_GROUP * _COPY_PIECE
    threads = Apply("*", Apply("//", Apply("+", copy.size, per_block - 1), per_block), _COPY_GROUP)
    args: list[int | bytes | Symbol] = [copy.dst, copy.src, Symbol(copy.size, "int64")]
    return Launch(0, "copy_bytes", args, (threads,), (_COPY_GROUP,), [copy.src], [copy.dst])
