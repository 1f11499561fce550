"""Hand-written OpenCL C, launched on tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from tgd.client.cluster import Cluster, Device, default_device
from tgd.client.lazy.tracing import forbid_in_capture
from tgd.client.tensor import Tensor
from tgd.runtime.buffer import Buffer, Program
from tgd.runtime.items import ExecItem


class RawKernel:
    """The kernel `name` of some source. It is built for a device at its first launch there."""

    def __init__(self, source: str, name: str, language: str = "opencl") -> None:
        if not (isinstance(source, str) and isinstance(name, str)):
            raise TypeError("RawKernel takes source and a kernel's name, both as str")
        self.source = source
        self.name = name
        self.language = language
        self._programs: dict[Device, Program] = {}
        self._tried: set[tuple[Device, tuple[int, ...]]] = set()

    def __reduce__(self) -> tuple[type[RawKernel], tuple[str, str, str]]:
        return type(self), (self.source, self.name, self.language)

    def launch(
        self,
        global_size: int | Sequence[int],
        *args: Tensor | np.generic,
        local_size: int | Sequence[int] | None = None,
    ) -> None:
        """Runs the kernel over `global_size` work-items, without waiting for it.

        Tensors arrive as pointers to their row-major data, and are changed in place. NumPy scalars arrive by value.
        """
        forbid_in_capture("launches a RawKernel (a Tensor.custom_kernel can be captured)")
        for position, arg in enumerate(args):
            if not isinstance(arg, Tensor | np.generic):
                raise TypeError(
                    f"argument {position} of kernel {self.name!r} is a {type(arg).__name__}: "
                    "pass a Tensor, or a NumPy scalar of the kernel's type, such as np.float32(2)"
                )
        device = self._device_of([arg for arg in args if isinstance(arg, Tensor)])
        if (program := self._programs.get(device)) is None:
            program = self._programs[device] = device.compile(self.source, self.language)
        grid, group = _sizes(global_size), None if local_size is None else _sizes(local_size)
        self._try(device, program, args)
        values = [arg.buffer if isinstance(arg, Tensor) else arg for arg in args]
        Cluster.of(device).run([ExecItem.kernel(program, self.name, values, global_size=grid, local_size=group)])

    def _device_of(self, tensors: list[Tensor]) -> Device:
        devices = {tensor.device for tensor in tensors} or {default_device()}
        if len(devices) > 1 or not isinstance(device := next(iter(devices)), Device):
            raise ValueError(f"kernel {self.name!r} runs on one device, but its tensors are on {devices}")
        return device

    def _try(self, device: Device, program: Program, args: Sequence[Tensor | np.generic]) -> None:
        """A launch of no work-items, on scratch memory. A failed one would otherwise cost the tensors their values."""
        if (signature := (device, tuple(0 if isinstance(arg, Tensor) else arg.nbytes for arg in args))) in self._tried:
            return
        scratch = device.alloc(4)
        values: list[Buffer | np.generic] = [scratch if isinstance(arg, Tensor) else arg for arg in args]
        Cluster.of(device).run([ExecItem.kernel(program, self.name, values, global_size=(0,), local_size=(1,))])
        if any(value is scratch for value in values):
            scratch.read()
        else:
            Cluster.of(device).synchronize()
        self._tried.add(signature)


def _sizes(size: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, size if isinstance(size, Sequence) else [size]))
