"""A program that an OpenCL driver has built, and its kernels."""

from __future__ import annotations

from collections.abc import Sequence

import pyopencl as cl

from tgd.runtime.backends.opencl.images import Image, find_images
from tgd.runtime.errors import CompileError


class Module:
    def __init__(self, queue: cl.CommandQueue, source: str) -> None:
        self._program = cl.Program(queue.context, source)
        self._kernels: dict[str, cl.Kernel] = {}
        self._images: dict[str, list[Image]] = {}
        self._signatures: dict[str, list[bool]] = {}
        self._has_images = "image2d_t" in source
        try:
            # pyopencl's own cache has a lock that outlives a killed engine, and its binaries tell nothing of arguments.
            self._program.build(_options(queue.device), [queue.device], cache_dir=False)  # type: ignore[arg-type]
        except cl.Error as error:
            raise CompileError(_build_log(str(error))) from None

    def new_kernel(self, name: str) -> cl.Kernel:
        try:
            return cl.Kernel(self._program, name)
        except cl.Error as error:
            if error.code != cl.status_code.INVALID_KERNEL_NAME:
                raise
        # PoCL 3.0 may give an empty `kernel_names`.
        names = ", ".join(kernel.function_name for kernel in self._program.all_kernels())
        raise CompileError(f"has no kernel {name!r} in that program, only: {names}")

    def shared_kernel(self, name: str) -> cl.Kernel:
        """A kernel whose arguments are anyone's to set. Making one costs as much as dozens of launches."""
        if name not in self._kernels:
            self._kernels[name] = self.new_kernel(name)
        return self._kernels[name]

    def mismatch(self, name: str, are_buffers: list[bool]) -> str | None:
        """What is wrong with such arguments. A driver would take a scalar of a pointer's size for one, and crash."""
        kernel = self.shared_kernel(name)
        if kernel.num_args != len(are_buffers):
            return f"it takes {kernel.num_args} arguments, not {len(are_buffers)}"
        if name not in self._signatures:
            self._signatures[name] = _pointers(kernel)
        for position, (wanted, given) in enumerate(zip(self._signatures[name], are_buffers)):
            if wanted != given:
                return f"argument {position} has to be a {'buffer' if wanted else 'scalar'}"
        return None

    def images(self, name: str) -> Sequence[Image]:
        """The arguments that a kernel takes as images."""
        if self._has_images and name not in self._images:
            self._images[name] = find_images(self.shared_kernel(name))
        return self._images.get(name, ())


def _options(device: cl.Device) -> list[str]:
    """Without the second, `a / a` need not be 1. A device that does not offer it would fail the build."""
    is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return ["-cl-kernel-arg-info", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(is_exact)]


def _pointers(kernel: cl.Kernel) -> list[bool]:
    """Which arguments are buffers. A driver need not tell."""
    try:
        spaces = [kernel.get_arg_info(at, cl.kernel_arg_info.ADDRESS_QUALIFIER) for at in range(kernel.num_args)]
    except cl.Error:
        return []
    return [space != cl.kernel_arg_address_qualifier.PRIVATE for space in spaces]


def _build_log(message: str) -> str:
    """The driver's own words, without the frame that pyopencl puts around them."""
    frame = ("clBuildProgram failed", "Build on <pyopencl", "(options:", "(source saved")
    return "\n".join(line for line in message.splitlines() if line.strip() and not line.startswith(frame)) or message
