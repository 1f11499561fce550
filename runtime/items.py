"""Items, of which a schedule is a list. Any compiler can make them, and a cluster runs or captures them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct

from tgd.runtime import dtypes
from tgd.runtime.buffer import Buffer, Program
from tgd.runtime.collectives import Collective
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.expr import Apply, Expr, Symbolic, Values, Var, as_expr, evaluate, variables
from tgd.runtime.origins import user_line
from tgd.runtime.wire.base import MAX_LABEL


class Symbol(Struct, frozen=True, array_like=True, tag="symbol"):
    """A kernel's scalar argument that gets its value at each replay."""

    value: Expr
    dtype: str

    def resolve(self, values: Values) -> np.generic:
        value = self.value.lookup(values) if isinstance(self.value, Var) else evaluate(self.value, values)
        dtype = dtypes.BY_NAME[self.dtype]
        if dtype.is_float:  # it may be rounded, but not to infinity. Every such type holds what float16 does
            fits = not 65504 < abs(value) < math.inf or math.isfinite(dtype.convert(value))
        else:
            fits = dtype.min <= value <= dtype.max and value == int(value)
        if not fits:
            raise ValueError(f"{value} does not fit a kernel argument of type {self.dtype}")
        scalar: np.generic = dtype.dtype.type(value)
        return scalar


Argument: TypeAlias = Buffer | np.generic | Symbol


@dataclass(frozen=True, slots=True)
class Estimates:
    """About how many arithmetic operations an item does, and how many bytes it moves. Profiles show rates by them."""

    operations: Expr = 0
    bytes: Expr = 0


@dataclass(frozen=True, slots=True, eq=False)
class ExecItem:
    """A kernel launch, a copy within a host, or a transfer between hosts. Make one with `kernel` or `copy`.

    A list of items is a schedule, which `Cluster.run` runs and `Cluster.capture` stores. `reads` and `writes` are the
    buffers that order an item against the others. The compiler also makes items of the kind "collective", which read
    one buffer and write one on each of their hosts.
    """

    kind: Literal["kernel", "copy", "transfer", "collective"]
    name: str
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    estimates: Estimates
    size: Expr = 0  # of a copy or a transfer, in bytes
    program: Program | None = None
    args: tuple[Argument, ...] = ()
    global_size: tuple[Expr, ...] = ()
    local_size: tuple[int, ...] = ()
    origin: str = ""  # the user's line, for errors and profiles
    collective: Collective | None = None

    @staticmethod
    def kernel(
        program: Program,
        name: str,
        args: Sequence[Argument | Symbolic],
        *,
        global_size: Sequence[Expr | Symbolic],
        local_size: Sequence[int] | None = None,
        writes: Iterable[Buffer] | None = None,
        reads: Iterable[Buffer] | None = None,
        estimates: Estimates | None = None,
    ) -> ExecItem:
        """A launch of `program`'s kernel `name`.

        `args` are buffers, NumPy scalars, and variables, which arrive as `int`. `global_size` counts work-items.
        `writes` and `reads` order the launch against other work; each is all the buffers unless given.
        """
        if not (isinstance(name, str) and name.isascii() and name.isidentifier() and len(name) <= MAX_LABEL):
            raise ValueError(f"{name!r} is not a kernel's name")
        if not isinstance(global_size, Sequence) or not isinstance(local_size, Sequence | None):
            raise TypeError(f"the sizes of kernel {name!r} are tuples, with a number for each dimension")
        arguments = tuple(_argument(name, position, arg) for position, arg in enumerate(args))
        buffers = tuple(arg for arg in arguments if isinstance(arg, Buffer))
        written, read = (buffers if given is None else tuple(given) for given in (writes, reads))
        for buffer in buffers:
            if buffer.device is not program.device:
                raise ValueError(f"kernel {name!r} runs on {program.device}, so it cannot take {buffer}: copy it first")
        for buffer in (*written, *read):
            if buffer not in buffers:
                raise ValueError(f"kernel {name!r} is said to use {buffer}, which is not among its arguments")
        read += tuple(buffer for buffer in buffers if buffer not in written and buffer not in read)
        grid = tuple(as_expr(size) for size in global_size)
        group = _default_group(grid) if local_size is None else tuple(int(size) for size in local_size)
        check_launch(program.device.info, name, grid, group)
        estimates = estimates or Estimates(bytes=sum(buffer.size for buffer in buffers))
        return ExecItem("kernel", name, read, written, estimates, 0, program, arguments, grid, group, user_line())

    @staticmethod
    def copy(dst: Buffer, src: Buffer, size: Expr | Symbolic | None = None) -> ExecItem:
        """A copy of `src`, or of its first `size` bytes, to `dst`: within a device, a host or the cluster."""
        if size is None and dst.size != src.size:
            raise ValueError(f"cannot copy {src} to {dst}: the sizes differ, so give a size or use a view")
        length = src.size if size is None else as_expr(size)
        if isinstance(length, int):
            if not 0 <= length <= min(dst.size, src.size):
                raise ValueError(f"cannot copy {length} bytes from {src} to {dst}")
            if (dst.base or dst) is (src.base or src) and abs(dst.offset - src.offset) < length:
                raise ValueError(f"cannot copy between overlapping parts of {dst.base or dst}")
        kind: Literal["copy", "transfer"] = "copy" if dst.device.host == src.device.host else "transfer"
        return ExecItem(kind, kind, (src,), (dst,), Estimates(bytes=length), length, origin=user_line())

    def variables(self) -> Iterator[Var]:
        """The variables in this item's sizes and arguments, which each replay gives a value."""
        for expr in (self.size, *self.global_size, *(arg.value for arg in self.args if isinstance(arg, Symbol))):
            if type(expr) is not int:
                yield from variables(expr)

    def bind(self, buffers: Mapping[Buffer, Buffer], values: Values) -> ExecItem:
        """This item with other buffers in the place of some, and with numbers for the variables in `values`."""

        def known(expr: Expr) -> bool:
            return all(var.name in values for var in variables(expr))

        def size(expr: Expr) -> Expr:
            return expr if type(expr) is int or not known(expr) else evaluate(expr, values)

        def argument(arg: Argument) -> Argument:
            if isinstance(arg, Buffer):
                return rebound(arg, buffers)
            return arg.resolve(values) if isinstance(arg, Symbol) and known(arg.value) else arg

        def each(own: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
            return tuple([rebound(buffer, buffers) for buffer in own]) if buffers else own

        return ExecItem(
            self.kind,
            self.name,
            each(self.reads),
            each(self.writes),
            Estimates(size(self.estimates.operations), size(self.estimates.bytes)),
            size(self.size),
            self.program,
            tuple(map(argument, self.args)),
            tuple(map(size, self.global_size)),
            self.local_size,
            self.origin,
            self.collective,
        )

    def __repr__(self) -> str:
        if self.program:
            return f"<ExecItem kernel {self.name} over {self.global_size} on {self.program.device}>"
        if self.collective:
            return f"<ExecItem {self.name} of {self.size} bytes on {len(self.reads)} hosts>"
        return f"<ExecItem {self.kind} of {self.size} bytes from {self.reads[0].device} to {self.writes[0].device}>"


def rebound(buffer: Buffer, bindings: Mapping[Buffer, Buffer]) -> Buffer:
    """What stands for `buffer` under `bindings`. A view follows the buffer that it was cut from."""
    if (other := bindings.get(buffer)) is not None:
        return other
    if buffer.base is not None and buffer.base in bindings:
        return bindings[buffer.base].view(buffer.offset, buffer.size)
    return buffer


def _argument(name: str, position: int, arg: object) -> Argument:
    if isinstance(arg, Buffer | np.generic | Symbol):
        return arg
    if isinstance(arg, Var | Apply | Symbolic):
        return Symbol(as_expr(arg), "int32")
    raise TypeError(
        f"argument {position} of kernel {name!r} is a {type(arg).__name__}: "
        "pass a Buffer, a Variable, or a NumPy scalar of the kernel's type, such as np.float32(2)"
    )


def _default_group(grid: tuple[Expr, ...]) -> tuple[int, ...]:
    """A driver left to choose may compile the kernel anew for each grid, so the group is always stated."""
    return tuple(math.gcd(size, 64) if axis == 0 and isinstance(size, int) else 1 for axis, size in enumerate(grid))


def check_launch(info: DeviceInfo, name: str, grid: tuple[Expr, ...], group: tuple[int, ...]) -> None:
    if not 1 <= len(grid) == len(group) <= 3:
        raise ValueError(f"kernel {name!r} needs 1 to 3 global sizes and as many local ones, not {grid} and {group}")
    if math.prod(group) > info.max_work_group or not all(0 < n <= top for n, top in zip(group, info.max_work_items)):
        raise ValueError(f"kernel {name!r}: {info.name} takes groups of 1 to {info.max_work_group}, not {group}")
    if any(isinstance(size, int) and (size < 0 or size % local) for size, local in zip(grid, group)):
        raise ValueError(f"kernel {name!r}: the global size {grid} is not a multiple of the local size {group}")
