"""One OpenCL device: its memory, its programs, and a queue each for compute and for copies."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl

from tgd.runtime.devices import IMAGE_WIDTH, OPENCL_C, DeviceInfo, format_bytes
from tgd.runtime.errors import CompileError, DeviceError, Error, OutOfMemory
from tgd.runtime.opencl.images import Image, find_images
from tgd.runtime.wire.base import CHUNK

_PAGE = 4096
_serials = itertools.count()


class Memory:
    """An allocation. On a CPU it is host memory, which copies reach without waiting behind the driver's kernels."""

    __slots__ = ("_parts", "buffer", "device", "host", "serial")

    def __init__(self, device: Device, size: int) -> None:
        self.device = device
        self.serial = next(_serials)
        self.host: memoryview | None = None
        self._parts: dict[tuple[int, int], cl.Buffer] = {}
        try:
            if device.shares_memory:
                padded = np.empty(size + _PAGE, np.uint8)
                self.host = padded[-padded.ctypes.data % _PAGE :][:size].data
                self.buffer = cl.Buffer(device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=self.host)
            else:
                self.buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size)
        except (MemoryError, cl.Error) as error:
            raise OutOfMemory(f"cannot hold {format_bytes(size)}: {error}") from None

    def argument(self, offset: int, size: int) -> cl.Buffer | None:
        """A part of this memory, as a kernel takes it."""
        if offset == 0:
            return self.buffer
        if size and (offset, size) not in self._parts:
            self._parts[offset, size] = self.buffer.get_sub_region(offset, size)
        return self._parts.get((offset, size))

    def store(self, offset: int, data: memoryview) -> None:
        if self.host is not None:
            self.host[offset : offset + len(data)] = data
        elif len(data):
            with driver_errors("a write"):
                cl.enqueue_copy(self.device.copies, self.buffer, data, dst_offset=offset)

    def load(self, offset: int, size: int) -> memoryview:
        """The contents. On a CPU they are not copied, so they change with the next write."""
        if self.host is not None:
            return self.host[offset : offset + size]
        data = np.empty(size, np.uint8)
        if size:
            with driver_errors("a read"):
                cl.enqueue_copy(self.device.copies, data, self.buffer, src_offset=offset)
        return data.data

    def copy_from(self, offset: int, source: Memory, source_offset: int, size: int) -> None:
        """Copies from another device of this host: directly within a platform, and through host memory otherwise."""
        if size and self.host is None and source.host is None and self.device.context is source.device.context:
            with driver_errors("a copy"):
                self.enqueue_copy(self.device.copies, offset, source, source_offset, size).wait()
            return
        step = CHUNK if self.host is not None else 16 * CHUNK  # a store in host memory holds up other threads
        for done in range(0, size, step):
            self.store(offset + done, source.load(source_offset + done, min(step, size - done)))

    def enqueue_copy(self, queue: cl.CommandQueue, offset: int, source: Memory, start: int, size: int) -> cl.Event:
        return cl.enqueue_copy(queue, self.buffer, source.buffer, byte_count=size, src_offset=start, dst_offset=offset)


class Binary:
    """A built program."""

    def __init__(self, device: Device, source: str) -> None:
        self._program = cl.Program(device.context, source)
        self._kernels: dict[str, cl.Kernel] = {}
        self._images: dict[str, list[Image]] = {}
        self._signatures: dict[str, list[bool]] = {}
        self._has_images = "image2d_t" in source
        try:
            self._program.build(["-cl-kernel-arg-info"], devices=[device.handle])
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

    def misfit(self, name: str, are_buffers: list[bool]) -> str | None:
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


class Device:
    def __init__(self, handle: cl.Device, context: cl.Context, shares_memory: bool) -> None:
        self.handle = handle
        self.context = context
        self.shares_memory = shares_memory
        self.compute = cl.CommandQueue(context, handle)
        self.copies = cl.CommandQueue(context, handle)
        self.last_event: cl.Event | None = None  # of the compute queue, which runs in order

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """What is put on the compute queue meanwhile starts only at the end."""
        gate = cl.UserEvent(self.context)
        try:
            cl.enqueue_marker(self.compute, [gate])
            yield
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)

    def flush(self) -> None:
        try:
            self.compute.flush()
        except cl.Error as error:
            raise translate(error, "a flush") from None

    def set_profiling(self, is_on: bool) -> None:
        """Timestamps have a price on some drivers, so they come with a queue of their own, which follows the old."""
        with driver_errors("a profile's start or end"):
            self.compute.flush()
            properties: Any = cl.command_queue_properties.PROFILING_ENABLE if is_on else 0
            self.compute = cl.CommandQueue(self.context, self.handle, properties)
            if self.last_event is not None:
                self.last_event = cl.enqueue_barrier(self.compute, [self.last_event])


def open_devices(choices: Sequence[tuple[int, int, bool]]) -> list[Device]:
    """Opens devices given as (platform, index, shares memory), with one context for each platform."""
    warnings.simplefilter("ignore", cl.CompilerWarning)
    platforms = cl.get_platforms()
    handles = [platforms[platform].get_devices()[index] for platform, index, _ in choices]
    contexts = {
        platform: cl.Context(list({handle: 0 for handle, choice in zip(handles, choices) if choice[0] == platform}))
        for platform in {choice[0] for choice in choices}
    }
    return [Device(handle, contexts[platform], shares) for handle, (platform, _, shares) in zip(handles, choices)]


def all_devices() -> Iterator[tuple[int, int, DeviceInfo]]:
    """The platform, the index and the description of each device that a driver lists."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return
    for number, platform in enumerate(platforms):
        if platform in platforms[:number]:
            continue  # the loader was told of this driver twice
        try:
            handles = platform.get_devices()
        except cl.Error:
            continue
        for index, handle in enumerate(handles):
            yield number, index, _describe(handle)


def is_done(event: cl.Event) -> bool:
    """Whether the event has ended, well or badly."""
    return event.command_execution_status <= 0


def wait(event: cl.Event) -> None:
    try:
        event.wait()
    except cl.Error as error:
        raise translate(error, "a kernel") from None


@contextmanager
def driver_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise translate(error, operation) from None


def translate(error: Exception, operation: str) -> Error:
    if isinstance(error, cl.MemoryError):
        return OutOfMemory(f"ran out of memory for {operation}: {error}")
    return DeviceError(f"failed at {operation}: {error}")


def _pointers(kernel: cl.Kernel) -> list[bool]:
    """Which arguments are buffers. A program from a cache of binaries need not tell."""
    try:
        spaces = [kernel.get_arg_info(at, cl.kernel_arg_info.ADDRESS_QUALIFIER) for at in range(kernel.num_args)]
    except cl.Error:
        return []
    return [space != cl.kernel_arg_address_qualifier.PRIVATE for space in spaces]


def _describe(handle: cl.Device) -> DeviceInfo:
    has_images = handle.image_support and handle.image2d_max_width >= IMAGE_WIDTH
    is_nvidia = "cl_nv_device_attribute_query" in handle.extensions
    return DeviceInfo(
        name=handle.name.strip(),
        kind="cpu" if handle.type & cl.device_type.CPU else "gpu",
        driver=f"{handle.platform.name.strip()} {handle.driver_version.strip()}",
        formats=(OPENCL_C,),
        memory_total=handle.global_mem_size,
        max_allocation=handle.max_mem_alloc_size,
        alignment=handle.mem_base_addr_align // 8,
        compute_units=handle.max_compute_units,
        vector_width=handle.native_vector_width_float,
        max_work_group=handle.max_work_group_size,
        max_work_items=tuple(handle.max_work_item_sizes),
        local_memory=handle.local_mem_size,
        max_argument_bytes=handle.max_parameter_size,
        has_float64="cl_khr_fp64" in handle.extensions,
        max_image_rows=handle.image2d_max_height if has_images else 0,
        compute_capability=10 * handle.compute_capability_major_nv + handle.compute_capability_minor_nv
        if is_nvidia
        else 0,
    )


def _build_log(message: str) -> str:
    """The driver's own words, without the frame that pyopencl puts around them."""
    frame = ("clBuildProgram failed", "Build on <pyopencl", "(options:", "(source saved")
    return "\n".join(line for line in message.splitlines() if line.strip() and not line.startswith(frame)) or message
