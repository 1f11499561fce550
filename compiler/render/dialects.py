"""All that differs between the kinds of C that a kernel is printed in. The strings are formats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Dialect(NamedTuple):
    kernel: str
    function: str  # comes before a helper
    prelude: tuple[str, ...]
    float64: tuple[str, ...]  # more of it, for a kernel that has such values
    spaces: Mapping[str, str]  # qualifies a pointer
    local: str  # declares memory that a work-group shares
    restrict: str
    group_id: str  # of a dimension's number, and its letter
    local_id: str
    barrier: str
    prefetch: str  # defines PREFETCH(address)
    touch: str  # defines TOUCH_CONSTANTS(), if the dialect has need of it
    vector: str
    literal: str
    lanes: str
    bitcast: str
    widen: str  # the bodies of helpers from the bits `x` of float16 to float32, and back
    narrow: str
    widen_scalar: str  # a faster body for one number, if there is one
    computes_on_vectors: bool  # or else they are only loaded and stored, at multiples of their size


OPENCL = Dialect(
    kernel="__kernel void ",
    function="static ",
    prelude=(),
    float64=("#pragma OPENCL EXTENSION cl_khr_fp64 : enable",),
    spaces={"global": "__global ", "local": "__local ", "private": ""},
    local="__local ",
    restrict="restrict",
    group_id="get_group_id({0})",
    local_id="get_local_id({0})",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    # OpenCL's own `prefetch` does nothing on PoCL. This fills the second cache, which can await far more lines at once.
    prefetch="""#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#else
#define PREFETCH(address)
#endif""",
    # With AVX-512, a choice of a constant is a masked load. While no lane takes it, its page is never brought in,
    # and a masked load from a missing page takes hundreds of cycles. A string lies beside the constants.
    touch="""#ifdef __AVX512F__
#define TOUCH_CONSTANTS() (void)*(volatile __constant char *)""
#else
#define TOUCH_CONSTANTS()
#endif""",
    vector="{type}{n}",
    literal="({type})({values})",
    lanes="{vector}.s{digits}",
    bitcast="as_{type}({value})",
    # Without an extension, the only way to and from float16 is through memory.
    widen="return vload_half{n}(0, (half *)&x);",
    narrow="ushort{n} y; vstore_half{n}_rte(x, 0, (half *)&y); return y;",
    # PoCL has the CPU's instruction for vectors alone, and takes one number apart bit by bit.
    widen_scalar="""
#if defined(__clang__) && defined(__F16C__)
  return __builtin_load_halff((half *)&x);
#else
  return vload_half(0, (half *)&x);
#endif
""",
    computes_on_vectors=True,
)

CUDA = Dialect(
    kernel='extern "C" __global__ void ',
    function="static __device__ ",
    prelude=(
        """typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
template <class T, int N> struct alignas(sizeof(T) * N) vec { T s[N]; };
template <class To, class From> __device__ To as(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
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
    widen='float y; __asm__("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;',
    narrow='ushort y; __asm__("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;',
    widen_scalar="",
    computes_on_vectors=False,
)
