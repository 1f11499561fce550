"""Mathematical functions for a CPU's vectors, as helpers in C.

The common ones on float32 are polynomials of our own, fitted for the least largest error, which give the same bits at
every width. The rest call the C library for each lane. In the templates `float$n` and `int$n` are vectors of `$n`
lanes, or scalars.
"""

from __future__ import annotations

from string import Template

_BUILT_IN = {"fabs": "abs", **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")}}
# Each has the helpers that it calls, its parameters and its body. Adding 1.5 * 2^23 rounds to an integer, which is
# then in the low bits. The first part of ln 2 and of pi / 2 is short enough for its multiples to be exact.
_FLOAT32 = {
    "near_expm1": ((), "r", """\
  float$n p = r * 0.00019913612f + 0.001394105f;
  p = (((p * r + 0.008333274f) * r + 0.041666355f) * r + 0.16666667f) * r + 0.5f;
  return p * (r * r) + r;"""),
    # It scales in two steps, since the power alone may not be a float. Where the result is zero, `rounded` is too:
    # arithmetic that underflows is slow.
    "scaled_exp": (("near_expm1",), "r rounded", """\
  int$n power = AS(int$n, rounded) - 0x4b400000, half = power >> 1;
  float$n first = AS(float$n, (uint$n)(half + 127) << 23), second = AS(float$n, (uint$n)(power - half + 127) << 23);
  return (tgd_near_expm1$n(r) + 1.0f) * first * second;"""),
    "exp": (("scaled_exp",), "x", """\
  float$n y = x < -104.0f ? (float$n)0.0f : (float$n)89.0f < x ? (float$n)89.0f : x;
  float$n rounded = y * 1.442695f + 12582912.0f, n = rounded - 12582912.0f;
  y = tgd_scaled_exp$n(n * -1.4286068e-06f + (n * -0.693145751953125f + y), rounded);
  return x < -104.0f ? (float$n)0.0f : y;"""),
    "exp2": (("scaled_exp",), "x", """\
  float$n y = x < -151.0f ? (float$n)0.0f : (float$n)129.0f < x ? (float$n)129.0f : x;
  float$n rounded = y + 12582912.0f;
  y = tgd_scaled_exp$n((y - (rounded - 12582912.0f)) * 0.6931472f, rounded);
  return x < -151.0f ? (float$n)0.0f : y;"""),
    "expm1": (("exp",), "x", """\
  float$n y = x < -32.0f ? (float$n)-32.0f : x, rounded = y * 1.442695f + 12582912.0f, n = rounded - 12582912.0f;
  float$n power = AS(float$n, AS(uint$n, rounded) + 127u << 23);
  y = tgd_near_expm1$n(n * -1.4286068e-06f + (n * -0.693145751953125f + y)) * power + (power - 1.0f);
  y = x > 32.0f ? tgd_exp$n(x) : y;
  return __builtin_elementwise_copysign(y, x);"""),
    "tanh": (("exp",), "x", """\
  float$n a = __builtin_elementwise_abs(x), z = a * a;
  float$n p = (((z * -0.0057208124f + 0.0206538f) * z - 0.053744428f) * z + 0.13331501f) * z - 0.33333284f;
  float$n y = a < 0.624f ? p * z * a + a : 1.0f - 2.0f / (tgd_exp$n(a + a) + 1.0f);
  return __builtin_elementwise_copysign(y, x);"""),
    # The power of two that leaves x between the square roots of a half and of two.
    "binade": ((), "x", """\
  int$n bits = AS(int$n, x < 0x1p-126f ? __builtin_elementwise_abs(x) * 0x1p23f : x);
  int$n power = (bits - 0x3f3504f3 >> 23) - (x < 0x1p-126f ? (int$n)23 : (int$n)0);
  return AS(float$n, power + 0x4b400000) - 12582912.0f;"""),
    # The logarithm of what that leaves, as 2 atanh(s).
    "log_of_rest": ((), "x", """\
  uint$n bits = AS(uint$n, x < 0x1p-126f ? __builtin_elementwise_abs(x) * 0x1p23f : x);
  float$n f = AS(float$n, (bits - 0x3f3504f3u & 0x7fffffu) + 0x3f3504f3u) - 1.0f;
  float$n s = f / (f + 2.0f), z = s * s;
  float$n y = s * (((z * 0.29871857f + 0.3997754f) * z + 0.66666776f) * z - f) + f;
  return x == 0.0f ? (float$n)-INFINITY : x < 0.0f ? (float$n)NAN : x < INFINITY ? y : x;"""),
    "log": (("binade", "log_of_rest"), "x", """\
  float$n power = tgd_binade$n(x);
  return power * 0.693145751953125f + (power * 1.4286068e-06f + tgd_log_of_rest$n(x));"""),
    "log2": (("binade", "log_of_rest"), "x", "  return tgd_log_of_rest$n(x) * 1.442695f + tgd_binade$n(x);"),
    "log1p": (("log",), "x", """\
  float$n sum = x + 1.0f, y = tgd_log$n(sum);
  return sum == 1.0f ? x : (sum > 0.0f) & (sum < 0x1p24f) ? y + (x - (sum - 1.0f)) / sum : y;"""),
    # The sine of x plus so many quarter turns, for x up to 2^20. It is reduced in float64.
    "turned_sin": ((), "x quarters", """\
  double$n wide = $convert(double$n, x), n = wide * 0.6366197723675814 + 0x1.8p52 - 0x1.8p52;
  float$n r = $convert(float$n, n * -0x1.0b4611a626331p-34 + (n * -0x1.921fb544p+0 + wide)), z = r * r;
  uint$n turns = AS(uint$n, $convert(float$n, n) + quarters + 12582912.0f);
  float$n sine = ((z * -0.0001951722f + 0.008332178f) * z - 0.16666655f) * z * r + r;
  float$n cosine = (((z * 2.439035e-05f - 0.0013886762f) * z + 0.041666623f) * z - 0.5f) * z + 1.0f;
  return AS(float$n, AS(uint$n, (turns & 1u) == 0u ? sine : cosine) ^ (turns & 2u) << 30);"""),
    "sin": (("turned_sin", "library sin"), "x", """\
  float$n y = x == 0.0f ? x : tgd_turned_sin$n(x, 0.0f);
  int$n is_huge = __builtin_elementwise_abs(x) > 0x1p20f;
  return $any(is_huge) ? is_huge ? library_sin_float$n(x) : y : y;"""),
    "cos": (("turned_sin", "library cos"), "x", """\
  float$n y = tgd_turned_sin$n(x, 1.0f);
  int$n is_huge = __builtin_elementwise_abs(x) > 0x1p20f;
  return $any(is_huge) ? is_huge ? library_cos_float$n(x) : y : y;"""),
}  # fmt: skip
# AVX-512 scales by a power of two in one instruction, with the same result.
_SCALED_EXP_16 = """\
  return __builtin_ia32_scalefps512_mask(tgd_near_expm1$n(r) + 1.0f, rounded - 12582912.0f, r, 0xffff, 4);"""
_HALVES = {  # by whether it widens, and whether the CPU has an instruction
    (True, True): "  $half\n  return $convert(float$n, AS(Half, x));",
    (False, True): "  $half\n  return AS(ushort$n, $convert(Half, x));",
    (True, False): """\
  uint$n bits = $convert(uint$n, x), size = (bits & 0x7fffu) << 13;
  uint$n finite = AS(uint$n, AS(float$n, size) * 0x1p112f);
  return AS(float$n, (size >= 0x0f800000u ? size | 0x7f800000u : finite) | (bits & 0x8000u) << 16);""",
    # Adding a half rounds a small number at the last place of a subnormal float16.
    (False, False): """\
  uint$n bits = AS(uint$n, x), size = bits & 0x7fffffffu;
  uint$n subnormal = AS(uint$n, AS(float$n, size) + 0.5f) - 0x3f000000u;
  uint$n normal = size - 0x38000000u + 0xfffu + (size >> 13 & 1u) >> 13;
  uint$n huge = size > 0x7f800000u ? (uint$n)0x7e00u : (uint$n)0x7c00u;
  size = size < 0x38800000u ? subnormal : size < 0x47800000u ? normal : huge;
  return $convert(ushort$n, size | bits >> 16 & 0x8000u);""",
}


def function(name: str, element: str, lanes: int, arity: int, has_avx512: bool) -> tuple[str, list[str]]:
    """What to call for a MATH on "float" or "double", and the helpers that this needs, callees first."""
    kind = f"{element}{_suffix(lanes)}"
    if name in _BUILT_IN:
        return f"__builtin_elementwise_{_BUILT_IN[name]}", []
    if name == "sign":
        body = f"x > 0 ? ({kind})1 : x < 0 ? ({kind})-1 : x == x ? x : ({kind})0"
        return f"sign_{kind}", [f"INLINE {kind} sign_{kind}({kind} x) {{ return {body}; }}"]
    if element == "float" and name in _FLOAT32:
        return f"tgd_{name}{_suffix(lanes)}", _own(name, lanes, has_avx512)
    return f"library_{name}_{kind}", [_from_library(name, element, lanes, arity)]


def half_conversion(widens: bool, lanes: int, has_instruction: bool) -> tuple[str, str]:
    """The name and the source of a helper between float32 and the bits of float16."""
    name, result, given = ("widen", "float", "ushort") if widens else ("narrow", "ushort", "float")
    source = f"INLINE {result}$n {name}$n({given}$n x) {{\n{_HALVES[widens, has_instruction]}\n}}"
    return f"{name}{_suffix(lanes)}", _filled(source, lanes)


def _own(name: str, lanes: int, has_avx512: bool) -> list[str]:
    if name.startswith("library "):
        return [_from_library(name.split()[1], "float", lanes, 1)]
    callees, names, body = _FLOAT32[name]
    body = _SCALED_EXP_16 if (name, lanes, has_avx512) == ("scaled_exp", 16, True) else body
    parameters = ", ".join(f"float$n {parameter}" for parameter in names.split())
    source = _filled(f"INLINE float$n tgd_{name}$n({parameters}) {{\n{body}\n}}", lanes)
    return [*(helper for callee in callees for helper in _own(callee, lanes, has_avx512)), source]


def _from_library(name: str, element: str, lanes: int, arity: int) -> str:
    kind, names = f"{element}{_suffix(lanes)}", "xy"[:arity]
    lane = "[n]" * (lanes > 1)
    call = f"__builtin_{name}{'f' * (element == 'float')}({', '.join(operand + lane for operand in names)})"
    return (
        f"static {kind} library_{name}_{kind}({', '.join(f'{kind} {operand}' for operand in names)}) {{\n"
        f"  for (int n = 0; n < {lanes}; n++) x{lane} = {call};\n  return x;\n}}"
    )


def _filled(template: str, lanes: int) -> str:
    if lanes == 1:
        return Template(template).substitute(n="", convert="CAST", any="", half="typedef _Float16 Half;")
    half = f"typedef _Float16 Half __attribute__((ext_vector_type({lanes})));"
    return Template(template).substitute(n=lanes, convert="CONVERT", any="__builtin_reduce_or", half=half)


def _suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""
