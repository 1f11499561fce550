"""Compiles each kernel with the best options that are known for it, and the features that were opted in to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import msgspec
from msgspec import Struct

from tgd.client.kernels import tuning_cache
from tgd.client.kernels.compile_cache import compile_or_recall
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.pipeline import Compiled
from tgd.compiler.schedule.compile import Schedule
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.dtypes import Number
from tgd.runtime.errors import KernelOptError

Watcher: TypeAlias = Callable[[Schedule, Mapping[str, Number]], None]


class Choices(Struct):
    tensor_cores: bool = False
    images: bool = False
    version: int = 0  # grows when a kernel may compile otherwise. Plans and captured graphs then follow suit
    watchers: list[Watcher] = []  # see each schedule that is run


CHOICES = Choices()


@contextlib.contextmanager
def opt_in(*, tensor_cores: bool = False, images: bool = False) -> Iterator[None]:
    """Within the block, kernels use these features on the devices that have them. It holds for all threads.

    `tensor_cores` multiplies float32 as TF32, which has 10 bits of mantissa. TF32 has not been checked on hardware.
    """

    def switch(*features: bool) -> None:
        CHOICES.version += features != (CHOICES.tensor_cores, CHOICES.images)
        CHOICES.tensor_cores, CHOICES.images = features

    before = CHOICES.tensor_cores, CHOICES.images
    switch(before[0] or tensor_cores, before[1] or images)
    try:
        yield
    finally:
        switch(*before)


def allowed(ast: UOp, info: DeviceInfo) -> DeviceInfo:
    """The device, less what was not opted in to. A kernel that asks for TC itself has opted in."""
    capability = info.compute_capability if CHOICES.tensor_cores or ast.arg.opts else 0
    return msgspec.structs.replace(
        info, compute_capability=capability, max_image_rows=info.max_image_rows * CHOICES.images
    )


def compile_as_chosen(ast: UOp, info: DeviceInfo) -> Compiled:
    info = allowed(ast, info)
    if (result := tuning_cache.find(ast, info)) and (opts := result.options()) is not None:
        with contextlib.suppress(KernelOptError):  # another version of tgd may have found them
            return compile_or_recall(ast, info, opts)
    return compile_or_recall(ast, info)
