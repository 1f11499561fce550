"""The self-test: a little of each thing that the back end does, on a card that is not yet offered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from tgd.runtime import dtypes
from tgd.runtime.backends.cuda.cards import open_devices
from tgd.runtime.backends.cuda.device import Device
from tgd.runtime.backends.interface import Frame, Step
from tgd.runtime.backends.offers import Offer
from tgd.runtime.devices import CUDA_C, MATMULS
from tgd.runtime.errors import DeviceError
from tgd.runtime.expr import Apply, Var
from tgd.runtime.items import Symbol
from tgd.runtime.matmuls import Matmul, Matrix
from tgd.runtime.wire.commands import Copy, Launch

_GROUP = 64
_KERNEL = """#ifdef __CUDACC_RTC__
#define __asm__ asm
#endif
__device__ float widen(unsigned short x) { float y; __asm__("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
__device__ int narrow(float x) { unsigned short y; __asm__("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
extern "C" __global__ void mix(int *x, int factor) {
  struct alignas(16) Four { int each[4]; };
  __shared__ int shared[64];
  int at = blockIdx.x * 64 + threadIdx.x;
  Four four = ((Four *)x)[at / 4];
  shared[threadIdx.x] = __shfl_xor_sync(0xffffffffu, (int)widen(narrow(four.each[at % 4])), 5);
  __syncthreads();
  int other = shared[63 - threadIdx.x];
  x[at] = factor * DOT(other, 0x7f00fe03);
}"""
# Of bytes from 0 to 127, and 0 or 1, in the first two places.
_WITH_DP4A, _WITHOUT = "__dp4a(a, b, 0)", "(3 * (a & 255) - 2 * (a >> 8))"
# A batch, rows, columns and depth. The library takes other kernels for an odd size, and splits a long sum.
_SHAPES = (2, 64, 32, 48), (1, 19, 33, 4099)


def try_card(offer: Offer) -> None:
    first, second = open_devices([offer, offer])
    features = offer.info.target.features
    _try_kernels(first, second, _WITH_DP4A if "dp4a" in features else _WITHOUT)
    for dtype in (feature.split()[0] for feature in features if feature.endswith(" matmul")):
        for result, shape in zip((dtype, "float32"), _SHAPES):
            _try_product(first, dtype, result, *shape)


def _frame(device: Device, arrays: Sequence[npt.NDArray[Any]], **values: int) -> Frame:
    memories = [device.allocate(array.nbytes) for array in arrays]
    for memory, array in zip(memories, arrays):
        memory.store(0, memoryview(array.tobytes()))
    return Frame(memories, [0] * len(arrays), [array.nbytes for array in arrays], values)


def _try_kernels(first: Device, second: Device, dot: str) -> None:
    """Launches, a graph with new addresses, sizes and scalars, copies of every kind, and times."""
    modules, count = {0: first.build(f"#define DOT(a, b) {dot}\n{_KERNEL}", CUDA_C)}, Var("count")
    mix = Launch(0, "mix", [0, Symbol(count, "int32")], (count,), (_GROUP,), [0], [0])
    steps: list[Step] = [mix, Copy(1, 0, Apply("*", count, 4))]
    graph, places = first.prepare(steps, modules), np.arange(4 * _GROUP, dtype=np.int32)
    low, high = places % 128, places // 128
    for is_timed, groups in ((True, 4), (False, 2), (False, 0), (False, 3)):
        frame = _frame(first, [values := low + 256 * high] * 2, count=(size := groups * _GROUP))
        first.set_profiling(is_timed)
        (fence := graph.launch(frame)).wait()
        (far := second.allocate(values.nbytes)).copy_from(0, frame.memories[1], 0, values.nbytes)
        expected = np.where(places < size, size * (3 * low - 2 * high)[places ^ 63 ^ 5], values)
        if far.load(0, values.nbytes) != expected.tobytes():
            raise DeviceError("computed a wrong result")
        if is_timed and None in first.times([fence]).intervals[0]:
            raise DeviceError("did not time its kernels")


def _try_product(device: Device, dtype: Any, result: Any, batch: int, rows: int, columns: int, depth: int) -> None:
    """`left @ right.T` by itself, and in a graph on two sets of addresses. Its sums are exact in float32."""
    matrices = (
        Matrix(0, result, 0, (columns, 1), (rows * columns,)),
        Matrix(1, dtype, 0, (depth, 1), (rows * depth,)),
        Matrix(2, dtype, 0, (1, depth), (columns * depth,)),
    )
    matmul = Matmul("product", *matrices, rows, columns, depth, (batch,), ())
    modules = {0: device.build(msgspec.json.encode(matmul).decode(), MATMULS)}
    launch, random = Launch(0, "product", [0, 1, 2], (1,), (1,), [1, 2], [0]), np.random.default_rng(0)
    operand_type, result_type = (dtypes.BY_NAME[name].dtype for name in (dtype, result))
    graph, frames = device.prepare([launch, Copy(3, 0, batch * rows * columns * result_type.itemsize)], modules), []
    for turn in range(3):
        left, right = (random.integers(-1, 2, (batch, count, depth)).astype(np.float32) for count in (rows, columns))
        left *= 4097 if dtype == "float32" and depth < 4096 else 1  # which TF32 would round
        expected = (left @ right.mT).astype(result_type)
        frames.append(
            frame := _frame(device, [expected + 1, left.astype(operand_type), right.astype(operand_type), expected + 1])
        )
        (graph.launch(frame) if turn else device.launch(launch, modules, frame)).wait()
        if not np.array_equal(
            np.frombuffer(frame.memories[3 if turn else 0].load(0, expected.nbytes), result_type), expected.ravel()
        ):
            raise DeviceError(f"computed a wrong product of {dtype} through cuBLASLt")
