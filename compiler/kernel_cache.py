"""Keeps the kernels that have been compiled, and the program that holds each on each device."""

from __future__ import annotations

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.pipeline import Compiled, compile_kernel
from tgd.compiler.render.printer import program_source
from tgd.runtime.buffer import Owner, Program
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.items import ExecItem

Policy: TypeAlias = Callable[[UOp, DeviceInfo], Compiled]  # compiles a kernel, with the options that it prefers

_MAX_KERNELS = 1024  # the latest. An older one lasts as long as a schedule that has it, and its host then unloads it


class _Kernel(NamedTuple):
    compiled: Compiled
    programs: dict[Owner, Program]


class KernelCache:
    def __init__(self, policy: Policy = compile_kernel) -> None:
        self.rendered = 0
        self._policy = policy
        self._kernels: OrderedDict[tuple[UOp, DeviceInfo], _Kernel] = OrderedDict()

    def clear(self) -> None:
        self._kernels.clear()

    def find(self, wanted: Iterable[tuple[UOp, Owner]]) -> list[tuple[Compiled, Program]]:
        """A driver takes several times as long over kernels one by one as over one program that holds them all."""
        found: list[tuple[_Kernel, Owner]] = []
        missing: defaultdict[tuple[Owner, str], dict[UOp, _Kernel]] = defaultdict(dict)
        for ast, device in wanted:
            if (kernel := self._kernels.get(key := (ast, _kind_of(device.info)))) is None:
                kernel = self._kernels[key] = _Kernel(self._policy(ast, device.info), {})
                self.rendered += 1
            self._kernels.move_to_end(key)
            found.append((kernel, device))
            if device not in kernel.programs:
                missing[device, kernel.compiled.function.format][ast] = kernel
        sources: dict[tuple[int, ...], str] = {}
        for (device, format), kernels in missing.items():
            if (which := tuple(map(id, kernels.values()))) not in sources:
                sources[which] = program_source(kernel.compiled.function for kernel in kernels.values())
            program = Program(device, sources[which], format)
            for kernel in kernels.values():
                kernel.programs[device] = program
        while len(self._kernels) > _MAX_KERNELS:
            self._kernels.popitem(last=False)
        return [(kernel.compiled, kernel.programs[device]) for kernel, device in found]

    def refreshed(self, items: Sequence[ExecItem], kernels: Mapping[int, UOp]) -> list[ExecItem]:
        """The items, with their kernels as they are compiled now. `kernels` has the IR of each, by position."""
        found = dict(zip(kernels, self.find((ast, device_of(items[at])) for at, ast in kernels.items())))
        return [relaunch(item, *found[at]) if at in found else item for at, item in enumerate(items)]


@functools.lru_cache(maxsize=1024)
def _kind_of(info: DeviceInfo) -> DeviceInfo:
    """Devices that differ only in their memory get the same kernels."""
    return msgspec.structs.replace(info, memory_total=0, max_allocation=0)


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
