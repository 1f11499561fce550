"""CUDA C, for the CUDA back end and `tgd.export_cuda`. It needs no header."""

import struct
from collections.abc import Sequence

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.passes.dots import join_dots, multiply_each_byte
from tgd.compiler.render.dialects import Dialect
from tgd.compiler.render.expressions import ExpressionPrinter
from tgd.compiler.rewrite import PatternMatcher, UPat, rule
from tgd.runtime.devices import CUDA_C, Target

# An instruction picks four of eight bytes, by the nibbles of a number. A third one picks from the table's halves.
_LOOKUP = """static __device__ int lookup(uint x, uint a, uint b, uint c, uint d) {
  uint nibbles = __byte_perm(x | x >> 4, 0, 0x4420), low = nibbles & 0x7777;
  return __byte_perm(__byte_perm(a, b, low), __byte_perm(c, d, low), 0x3210 | (nibbles & 0x8888) >> 1);
}"""


class _CudaExpressionPrinter(ExpressionPrinter):
    def dot(self, node: UOp, operands: Sequence[str]) -> str:
        total = "0"
        for left, right in zip(operands[::2], operands[1::2]):
            total = f"__dp4a({left}, {right}, {total})"
        return total

    def lookup(self, node: UOp, word: str) -> str:
        self.helpers[_LOOKUP] = None
        words = struct.unpack("<4I", bytes(entry % 256 for entry in node.arg))
        return f"lookup({word}, {', '.join(f'{each}u' for each in words)})"


@rule(UPat(Op.DOT, name="dot"))
def multiply_plainly_without_dp4a(ctx: Target, dot: UOp) -> UOp | None:
    return None if "dp4a" in ctx.features else multiply_each_byte.replace(dot)


CUDA = Dialect(
    format=CUDA_C,
    kernel='extern "C" {}__global__ void ',
    function="static __device__ ",
    prelude=(
        """typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
template <class T, int N> struct alignas(sizeof(T) * N) vec { T s[N]; };
template <class To, class From> __device__ To as(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
#ifdef __CUDACC_RTC__
#define __asm__ asm
#define __volatile__ volatile
#endif
#ifndef NAN
#define NAN as<float>(0x7fc00000)
#define INFINITY as<float>(0x7f800000)
#endif
template <class T> __device__ T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x == x ? x : 0; }""",
    ),
    float64=(),
    spaces={"global": "", "local": "", "private": ""},
    local="__shared__ ",
    restrict="__restrict__",
    group_id="blockIdx.{1}",
    local_id="threadIdx.{1}",
    barrier="__syncthreads();",
    prefetch="#define PREFETCH(address)",
    touch="",
    vector="vec<{type}, {n}>",
    literal="{type}{{{{{values}}}}}",
    lanes="{vector}.s[0x{digits}]",
    bitcast="as<{type}>({value})",
    convert="",
    splat="",
    select="",
    load="",
    store="",
    widen='float y; __asm__("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;',
    narrow='ushort y; __asm__("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;',
    widen_scalar="",
    computes_on_vectors=False,
    int8="signed char",  # on an Arm host, a plain one is unsigned
    wraps_shifts=False,
    shuffle="__shfl_xor_sync(0xffffffffu, {value}, {mask})",
    group_size="__launch_bounds__({items}) ",
    expressions=_CudaExpressionPrinter,
    rules=PatternMatcher([join_dots, multiply_plainly_without_dp4a]),
)
