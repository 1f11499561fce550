"""CUDA C, for the CUDA back end and `tgd.export_cuda`. It needs no header."""

from tgd.compiler.render.dialects import Dialect
from tgd.runtime.devices import CUDA_C

CUDA = Dialect(
    format=CUDA_C,
    kernel='extern "C" __global__ void ',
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
    spread="",
    select="",
    load="",
    store="",
    widen='float y; __asm__("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;',
    narrow='ushort y; __asm__("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;',
    widen_scalar="",
    computes_on_vectors=False,
    int8="signed char",  # on an Arm host, a plain one is unsigned
    wraps_shifts=False,
)
