"""Compiles each kernel with the best options that are known for it, and the features that were opted in to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import msgspec

from tgd.client.cluster.thread_setting import ThreadSetting
from tgd.client.kernels import tuning_cache
from tgd.client.kernels.compile_cache import compile_cached
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.pipeline import Compiled
from tgd.compiler.schedule.compile import Schedule
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.dtypes import Number
from tgd.runtime.errors import KernelOptError

Watcher: TypeAlias = Callable[[Schedule, Mapping[str, Number]], None]


class Features(NamedTuple):
    tensor_cores: bool = False
    images: bool = False


FEATURES = ThreadSetting("features", Features())
WATCHERS: ThreadSetting[tuple[Watcher, ...]] = ThreadSetting("watchers", ())  # each sees every schedule that is run


@contextlib.contextmanager
def opt_in(*, tensor_cores: bool = False, images: bool = False) -> Iterator[None]:
    """Within the block, kernels use these features on the devices that have them.

    It holds for the calling thread, and for its workers: the threads that use its cluster as their default.
    `tensor_cores` multiplies float32 as TF32, which has 10 bits of mantissa. TF32 has not been checked on hardware.
    """
    outer = FEATURES.get()
    with FEATURES.set_to(Features(outer.tensor_cores or tensor_cores, outer.images or images)):
        yield


def allowed(ast: UOp, info: DeviceInfo) -> DeviceInfo:
    """The device, less what was not opted in to. A kernel that asks for TC itself has opted in."""
    tensor_cores, images = FEATURES.get()
    capability = info.compute_capability if tensor_cores or ast.arg.opts else 0
    return msgspec.structs.replace(info, compute_capability=capability, max_image_rows=info.max_image_rows * images)


def compile_as_chosen(ast: UOp, info: DeviceInfo) -> Compiled:
    info = allowed(ast, info)
    if (result := tuning_cache.find(ast, info)) and (opts := result.options()) is not None:
        with contextlib.suppress(KernelOptError):  # another version of tgd may have found them
            return compile_cached(ast, info, opts)
    return compile_cached(ast, info)
