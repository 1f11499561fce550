"""Keeps the kernels that have been compiled, and the program that holds each on each device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.pipeline import Compiled, compile_kernel
from tgd.compiler.render.printer import program_source
from tgd.runtime.buffer import Owner, Program
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.items import ExecItem

Policy: TypeAlias = Callable[[UOp, DeviceInfo], Compiled]  # compiles a kernel, with the options that it prefers

_MAX_KERNELS = 4096


class Library:
    def __init__(self, policy: Policy = compile_kernel) -> None:
        self.rendered = 0
        self._policy = policy
        self._kernels: dict[tuple[UOp, DeviceInfo], Compiled] = {}
        self._programs: dict[tuple[UOp, Owner], Program] = {}

    def clear(self) -> None:
        self._programs.clear()
        self._kernels.clear()

    def find(self, wanted: Iterable[tuple[UOp, Owner]]) -> list[tuple[Compiled, Program]]:
        """A driver takes several times as long over kernels one by one as over one program that holds them all."""
        if len(self._programs) > _MAX_KERNELS:
            self.clear()
        missing: defaultdict[tuple[Owner, str], dict[UOp, Compiled]] = defaultdict(dict)
        for ast, device in (wanted := list(wanted)):
            if (ast, device) not in self._programs:
                if (key := (ast, device.info)) not in self._kernels:
                    self._kernels[key] = self._policy(*key)
                    self.rendered += 1
                missing[device, self._kernels[key].function.format][ast] = self._kernels[key]
        for (device, format), kernels in missing.items():
            program = Program(device, program_source(kernel.function for kernel in kernels.values()), format)
            self._programs |= {(ast, device): program for ast in kernels}
        return [(self._kernels[ast, device.info], self._programs[ast, device]) for ast, device in wanted]

    def refreshed(self, items: Sequence[ExecItem], kernels: Mapping[int, UOp]) -> list[ExecItem]:
        """The items, with their kernels as they are compiled now. `kernels` has the IR of each, by position."""
        found = dict(zip(kernels, self.find((ast, device_of(items[at])) for at, ast in kernels.items())))
        return [relaunch(item, *found[at]) if at in found else item for at, item in enumerate(items)]


def device_of(launch: ExecItem) -> Owner:
    assert launch.program
    return launch.program.device


def relaunch(item: ExecItem, kernel: Compiled, program: Program) -> ExecItem:
    """The same launch, of the same kernel compiled with other options."""
    given = zip(kernel.parameters, item.args)
    known = {
        node.arg.name: int(arg) for (node, _), arg in given if node.op is Op.VARIABLE and isinstance(arg, np.integer)
    }
    name, global_size, local_size = kernel.function.name, kernel.global_size, kernel.local_size
    return replace(item, program=program, name=name, global_size=global_size, local_size=local_size).bind({}, known)
