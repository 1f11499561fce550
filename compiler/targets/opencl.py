"""OpenCL C 1.2, which every device takes."""

from tgd.compiler.render.dialects import Dialect
from tgd.runtime.devices import OPENCL_C

OPENCL = Dialect(
    format=OPENCL_C,
    kernel="{}__kernel void ",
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
    convert="convert_{type}({value})",
    splat="({type})({value})",
    select="select({otherwise}, {then}, {mask})",
    load="vload{n}(0, {address})",
    store="vstore{n}({value}, 0, {address});",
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
    group_size="__attribute__((reqd_work_group_size({0}, {1}, {2})))\n",
)
