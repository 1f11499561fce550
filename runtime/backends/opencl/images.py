"""Gives a kernel a buffer as an image2d_t.

OpenCL 1.2 cannot view a buffer as a two-dimensional image. So each such argument has an image of its own, which is
filled from the buffer on the device before a launch, and copied back afterwards if the kernel writes it.
"""

from __future__ import annotations

from collections.abc import Callable

import pyopencl as cl

from tgd.runtime.devices import IMAGE_WIDTH, PIXEL

_FORMAT = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
_copy: Callable[..., cl.Event] = cl.enqueue_copy  # whose annotations lack the offset into a buffer


class Image:
    def __init__(self, position: int, is_written: bool) -> None:
        self.position = position
        self._is_written = is_written
        self._image: cl.Image | None = None
        self._copies: list[tuple[cl.Buffer, int, tuple[int, int], tuple[int, int]]] = []

    def fill(self, queue: cl.CommandQueue, buffer: cl.Buffer, offset: int, size: int) -> cl.Image:
        pixels = min(size // PIXEL, IMAGE_WIDTH * queue.device.image2d_max_height)
        rows, rest = divmod(pixels, IMAGE_WIDTH)
        if self._image is None or self._image.height < rows + bool(rest):
            shape = IMAGE_WIDTH, max(rows + bool(rest), 1)
            self._image = cl.create_image(queue.context, cl.mem_flags.READ_WRITE, _FORMAT, shape)
        parts = [(0, (IMAGE_WIDTH, rows)), (rows, (rest, 1))]
        self._copies = [
            (buffer, offset + row * IMAGE_WIDTH * PIXEL, (0, row), size) for row, size in parts if all(size)
        ]
        for source, start, origin, region in self._copies:
            _copy(queue, self._image, source, offset=start, origin=origin, region=region)
        return self._image

    def release(self, queue: cl.CommandQueue) -> cl.Event | None:
        """Lets go of the buffer, after copying to it what the kernel wrote."""
        copies, self._copies, event = self._copies, [], None
        assert self._image is not None
        for target, start, origin, region in copies if self._is_written else ():
            event = _copy(queue, target, self._image, offset=start, origin=origin, region=region)
        return event


def find_images(kernel: cl.Kernel) -> list[Image]:
    info, read_only = cl.kernel_arg_info, cl.kernel_arg_access_qualifier.READ_ONLY
    return [
        Image(position, kernel.get_arg_info(position, info.ACCESS_QUALIFIER) != read_only)
        for position in range(kernel.num_args)
        if "image2d" in str(kernel.get_arg_info(position, info.TYPE_NAME))
    ]
