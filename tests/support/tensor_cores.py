"""Runs `mma.sync` where there is none: each lane puts its registers in local memory, and computes its own results.

The places are written out here from the formulas in NVIDIA's PTX manual, apart from the compiler's table.
"""

import re

# The row and the column of element i in a lane, with g = lane / 4 and t = lane % 4.
PLACES = {
    ("m16n8k16", 2): [
        ("g + (i == 2 || i == 3 || i >= 6 ? 8 : 0)", "t * 2 + (i & 1) + (i >= 4 ? 8 : 0)"),
        ("t * 2 + (i & 1) + (i >= 2 ? 8 : 0)", "g"),
    ],
    ("m16n8k8", 2): [("g + (i >= 2 ? 8 : 0)", "t * 2 + (i & 1)"), ("t * 2 + i", "g")],
    ("m16n8k8", 1): [("g + (i == 1 || i == 3 ? 8 : 0)", "t + (i >= 2 ? 4 : 0)"), ("t + (i == 1 ? 4 : 0)", "g")],
}
VALUES = {
    "f16": "vload_half(i % 2, (half *)&word)",
    "bf16": "as_float(i % 2 ? word & 0xffff0000u : word << 16)",
    "tf32": "as_float(word & 0xffffe000u)",
}
_STATEMENT = re.compile(
    r'__asm__ __volatile__\("mma\.sync\.aligned\.(\w+)\.row\.col\.f32\.(\w+)\.\2\.f32 (.*?);"(.*?)\);', re.S
)


def _emulation(match):
    shape, kind, groups, constraints = match.groups()
    names = re.findall(r"\((\w+)\)", constraints)
    d, a, b, c = ([names[int(n)] for n in re.findall(r"\d+", group)] for group in re.findall(r"{.*?}", groups))
    per_word = 1 if kind == "tf32" else 2
    lines = [
        "int id = get_local_id(0) + get_local_size(0) * (get_local_id(1) + get_local_size(1) * get_local_id(2));",
        "int g = id % 32 / 4, t = id % 4;",
        "__local float *a = tiles + id / 32 * 512, *b = a + 256;",
        "barrier(CLK_LOCAL_MEM_FENCE);",
    ]
    for tile, words, (row, column) in zip("ab", (a, b), PLACES[shape, per_word]):
        for i in range(len(words) * per_word):
            start = f"int i = {i}; uint word = {words[i // per_word]};"
            lines.append(f"{{ {start} {tile}[({row}) * 16 + {column}] = {VALUES[kind]}; }}")
    lines.append("barrier(CLK_LOCAL_MEM_FENCE);")
    for i in range(4):
        term = f"a[(g + {8 * (i >= 2)}) * 16 + k] * b[k * 16 + t * 2 + {i & 1}]"
        lines.append(f"{d[i]} = {c[i]}; for (int k = 0; k < {shape.partition('k')[2]}; k++) {d[i]} += {term};")
    return "\n  ".join(lines)


def emulated(kernel):
    def with_tiles(text):
        return re.sub(r"(mma_m16\w+)\(", r"\1(tiles, ", text).replace("(tiles, uint", "(__local float *tiles, uint")

    function = kernel.function
    prelude = tuple(_STATEMENT.sub(_emulation, with_tiles(part)) for part in function.prelude)
    # PoCL gives each work-group its own local array only where the kernel itself names it.
    prelude = tuple(
        part.replace("static float4 mma", "static __attribute__((always_inline)) float4 mma") for part in prelude
    )
    source = with_tiles(function.source).replace(") {\n", ") {\n  __local float tiles[8 * 512];\n", 1)
    return kernel._replace(function=function._replace(prelude=prelude, source=source))
