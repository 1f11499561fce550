"""Times and checks versions of one kernel on its device, with random data in buffers of their own."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from tgd.client.cluster import Cluster, Device, Graph
from tgd.compiler.ir.ops import Op, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import size_in_bytes
from tgd.compiler.kernel.pipeline import Compiled
from tgd.compiler.kernel_cache import relaunch
from tgd.compiler.render.printer import program_source
from tgd.runtime.buffer import Buffer
from tgd.runtime.errors import CompileError, DeviceError
from tgd.runtime.items import ExecItem

_SAMPLE = 0.004  # seconds of launches in a replay, so that the round trip is lost in them
_MAX_LAUNCHES = 256
_BEYOND_CACHES = 64 << 20  # bytes
_PATTERN = 65_521  # random elements, which repeat. A prime, so that no stride meets the same ones


class Trial:
    def __init__(self, device: Device, item: ExecItem, kernel: Compiled, rotation: Sequence[int]) -> None:
        """`rotation` says how many different buffers each argument had. Weights that take turns miss the caches."""
        self._device, self._cluster = device, Cluster.of(device)
        self._params = {at: node for at, (node, _) in enumerate(kernel.parameters) if node.op is Op.PARAM}
        self._outputs = [at for at in self._params if item.args[at] in item.writes]
        self._buffers: dict[int, list[Buffer]] = {}
        for at, param in self._params.items():
            size = size_in_bytes(param)
            count = 1 if at in self._outputs else max(1, min(rotation[at], _BEYOND_CACHES // max(size, 1)))
            first, *others = self._buffers[at] = [device.alloc(size, "tuning") for _ in range(count)]
            first.write(_random(param))
            self._cluster.run([ExecItem.copy(other, first) for other in others])
        self._item = item
        self._programs = {item.name: item.program} if item.program else {}  # that one is built already
        self._fastest = math.inf

    def measure(self, kernels: Sequence[Compiled], deadline: float = math.inf) -> list[float]:
        """The seconds for a launch of each. It is infinite for one that the driver refuses, or past the deadline."""
        self._build(kernels)
        found = []
        for kernel in kernels:
            try:
                found.append(self.time(kernel) if time.monotonic() < deadline else math.inf)
            except (CompileError, DeviceError):
                found.append(math.inf)
        return found

    def time(self, kernel: Compiled) -> float:
        self._build([kernel])
        graph = self._cluster.capture([self._launch(kernel, 0)])
        self._replay(graph)  # a driver may go on compiling at the first launch
        seconds = self._replay(graph)
        if seconds < 3 * self._fastest + _SAMPLE:
            count = min(max(math.ceil(_SAMPLE / seconds), *map(len, self._buffers.values()), 1), _MAX_LAUNCHES)
            graph = self._cluster.capture([self._launch(kernel, turn) for turn in range(count)])
            seconds = min(self._replay(graph) for _ in range(4 if seconds < 25 * _SAMPLE else 1)) / count
        self._fastest = min(self._fastest, seconds)
        return seconds

    def results(self, kernel: Compiled) -> list[npt.NDArray[Any]]:
        """What one launch leaves in the buffers that it writes, from the same start each time."""
        self._build([kernel])
        arrays = [_random(self._params[at]) for at in self._outputs]
        for at, array in zip(self._outputs, arrays):
            self._buffers[at][0].write(array)
        self._cluster.run([self._launch(kernel, 0)])
        for at, array in zip(self._outputs, arrays):
            self._buffers[at][0].read_into(array)
        return arrays

    def _build(self, kernels: Sequence[Compiled]) -> None:
        new = [kernel.function for kernel in kernels if kernel.function.name not in self._programs]
        for format in {function.format for function in new}:
            together = [function for function in new if function.format == format]
            program = self._device.compile(program_source(together), format)
            self._programs |= dict.fromkeys((function.name for function in together), program)

    def _launch(self, kernel: Compiled, turn: int) -> ExecItem:
        own = {at: buffers[turn % len(buffers)] for at, buffers in self._buffers.items()}
        item = replace(
            self._item,
            args=tuple(own.get(at, arg) for at, arg in enumerate(self._item.args)),
            reads=tuple(buffer for at, buffer in own.items() if at not in self._outputs),
            writes=tuple(own[at] for at in self._outputs),
        )
        return relaunch(item, kernel, self._programs[kernel.function.name])

    def _replay(self, graph: Graph) -> float:
        start = time.perf_counter()
        graph.replay()
        self._cluster.synchronize()
        return time.perf_counter() - start


def agree(kernel: Compiled, results: Sequence[npt.NDArray[Any]], expected: Sequence[npt.NDArray[Any]]) -> bool:
    """Floats may differ by what adding up in another order, or in a tensor core, does to them."""
    is_coarse = any(opt.op is OptOps.TC for opt in kernel.opts)
    for ours, theirs in zip(results, expected):
        if ours.dtype.kind in "biu":
            if not np.array_equal(ours, theirs):
                return False
            continue
        tolerance = 1e-2 if is_coarse or ours.dtype.itemsize == 2 else 1e-4
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        scale = np.abs(theirs[np.isfinite(theirs)]).sum() / max(theirs.size, 1)
        if not np.allclose(ours, theirs, tolerance, tolerance * scale, equal_nan=True):
            return False
    return True


def _random(param: UOp) -> npt.NDArray[Any]:
    generator, count = np.random.default_rng(param.arg.position), min(param.arg.size, _PATTERN)
    values = generator.uniform(-0.5, 1, count) if param.dtype.is_float else generator.integers(0, 64, count)
    return np.resize(values.astype(param.dtype.dtype), param.arg.size)
