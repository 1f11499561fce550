"""C with clang's vectors, for the CPU back end."""

from tgd.compiler.render.dialects import Dialect
from tgd.compiler.targets.c.dots import RULES
from tgd.compiler.targets.c.expressions import CExpressionPrinter
from tgd.runtime.devices import NATIVE_C

# The comma in AS makes a value of some lanes. Without it, clang reads from the start of their vector.
_PRELUDE = """typedef _Bool bool;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
#define VECTOR(type, n) typedef type type##n __attribute__((ext_vector_type(n), aligned(1)));
#define VECTORS(type) VECTOR(type, 2) VECTOR(type, 4) VECTOR(type, 8) VECTOR(type, 16)
VECTORS(char) VECTORS(short) VECTORS(int) VECTORS(long) VECTORS(float) VECTORS(double)
VECTORS(uchar) VECTORS(ushort) VECTORS(uint) VECTORS(ulong)
#define true 1
#define false 0
#define NAN __builtin_nanf("")
#define INFINITY __builtin_inff()
#define AS(type, x) __builtin_bit_cast(type, ((void)0, x))
#define CAST(type, x) (type)(x)
#define CONVERT(type, x) __builtin_convertvector(x, type)
#define INLINE static inline __attribute__((always_inline))
#define ARG(type, i) (*(type *)(values + places[i]))
typedef struct { void *run; long work; const char *signature; } Kernel;"""

C = Dialect(
    format=NATIVE_C,
    kernel="INLINE void ",
    function="INLINE ",
    prelude=(_PRELUDE,),
    float64=(),
    spaces={"global": "", "local": "", "private": ""},
    local="",
    restrict="restrict",
    group_id="{1}",
    local_id="",
    barrier="",
    prefetch="#define PREFETCH(address) __builtin_prefetch(address, 0, 2)",
    touch="",
    vector="{type}{n}",
    literal="(({type}){{{values}}})",
    lanes="{vector}.s{digits}",
    bitcast="AS({type}, {value})",
    convert="CONVERT({type}, {value})",
    splat="({type})({value})",
    select="{mask} ? {then} : {otherwise}",
    load="*({type} *)({address})",
    store="*({type} *)({address}) = {value};",
    widen="",
    narrow="",
    widen_scalar="",
    computes_on_vectors=True,
    wraps_shifts=False,
    expressions=CExpressionPrinter,
    rules=RULES,
)
