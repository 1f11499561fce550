"""A DOT and a LOOKUP in the instructions of AVX2, AVX-512, VNNI or NEON. Any other CPU uses plain arithmetic."""

from __future__ import annotations

from tgd.compiler.ir.ops import Bytes, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.passes.dots import choose_by_each_bit, join_dots, multiply_each_byte
from tgd.compiler.render.expressions import lanes_of
from tgd.compiler.rewrite import PatternMatcher, UPat, rule
from tgd.runtime.devices import Target

# As many sums of two of the greatest products as fit 16 bits.
_SHORT_SUMS = {Bytes.NIBBLES: 8, Bytes.FIVE_BITS: 4, Bytes.SIX_BITS: 2, Bytes.SIGNED: 1}


def _instructions(target: Target, lanes: int) -> str | None:
    features = target.features
    if not 4 <= lanes <= target.lanes:
        return None
    if "avx512vnni" in features or "avxvnni" in features:
        return "vnni"
    return "avx" if "avx2" in features else "neon" if "dotprod" in features else None


def function(target: Target, left: Bytes, lanes: int, pairs: int) -> tuple[str, str]:
    """The name and the source of a helper that takes the sources of a DOT."""
    name, words, bits = f"dot_{left.name.lower()}_{pairs}_{lanes}", f"int{lanes}", 32 * lanes
    terms = [(f"(Bytes)a{n}", f"(Bytes)b{n}") for n in range(pairs)]
    lines = [f"typedef char Bytes __attribute__((ext_vector_type({4 * lanes})));", f"{words} sum = 0;"]
    match _instructions(target, lanes):
        case "neon":  # the last argument says that the result is four int32
            lines += [f"sum = (int4)__builtin_neon_vdotq_s32((Bytes)sum, {a}, {b}, 34);" for a, b in terms]
        case "vnni":
            lines += _with_vnni(terms, left, words, bits)
        case _:
            lines += _with_pairs(terms, left, words, bits)
    parameters = ", ".join(f"{words} a{n}, {words} b{n}" for n in range(pairs))
    return name, "\n  ".join([f"INLINE {words} {name}({parameters}) {{", *lines, "return sum;"]) + "\n}"


def lookup(target: Target, lanes: int, table: tuple[int, ...]) -> tuple[str, str]:
    """The name and the source of a helper. On x86, each 16 bytes of a vector have their own copy of the table."""
    name, words = f"lookup_{bytes(entry % 256 for entry in table).hex()}_{lanes}", f"int{lanes}"
    is_neon = _instructions(target, lanes) == "neon"
    shuffle = "__builtin_neon_vqtbl1q_v({}, 32)" if is_neon else f"__builtin_ia32_pshufb{32 * lanes}({{}})"
    lines = [
        f"INLINE {words} {name}({words} x) {{",
        f"typedef char Bytes __attribute__((ext_vector_type({4 * lanes})));",
        f"Bytes table = {{{', '.join(map(str, table * (lanes // 4)))}}};",
        f"return ({words}){shuffle.format('table, (Bytes)x')};",
    ]
    return name, "\n  ".join(lines) + "\n}"


def _with_vnni(terms: list[tuple[str, str]], left: Bytes, words: str, bits: int) -> list[str]:
    """The instruction multiplies unsigned bytes by signed ones. Signed ones are raised by 128, which is taken off."""
    add = f"({words})__builtin_ia32_vpdpbusd{bits}"
    if left is not Bytes.SIGNED:
        return [f"sum = {add}(sum, {a}, {b});" for a, b in terms]
    excess = [f"sum = {add}(sum, (Bytes)-128, {b});" for _, b in terms]  # which a tile's rows share
    return [*excess, "sum = -sum;", *(f"sum = {add}(sum, {a} ^ (Bytes)-128, {b});" for a, b in terms)]


def _with_pairs(terms: list[tuple[str, str]], left: Bytes, words: str, bits: int) -> list[str]:
    """One instruction multiplies unsigned bytes by signed ones into 16 bits, and another widens those."""
    if left is Bytes.SIGNED:
        terms = [(f"__builtin_elementwise_abs({a})", _with_sign_of(a, b, bits)) for a, b in terms]
    products = [f"__builtin_ia32_pmaddubsw{bits}({a}, {b})" for a, b in terms]
    step = _SHORT_SUMS[left]
    sums = (" + ".join(products[at : at + step]) for at in range(0, len(products), step))
    shorts = f"typedef short Shorts __attribute__((ext_vector_type({bits // 16})));"
    return [shorts, *(f"sum += ({words})__builtin_ia32_pmaddwd{bits}({each}, (Shorts)1);" for each in sums)]


def _with_sign_of(a: str, b: str, bits: int) -> str:
    return f"({a} < (Bytes)0 ? -{b} : {b})" if bits == 512 else f"__builtin_ia32_psignb{bits}({b}, {a})"


@rule(UPat(Op.DOT, name="dot"))
def multiply_plainly_without_instructions(ctx: Target, dot: UOp) -> UOp | None:
    return None if _instructions(ctx, lanes_of(dot)) else multiply_each_byte.replace(dot)


@rule(UPat(Op.LOOKUP, name="node"))
def look_up_plainly_without_instructions(ctx: Target, node: UOp) -> UOp | None:
    return None if _instructions(ctx, lanes_of(node)) else choose_by_each_bit.replace(node)


RULES = PatternMatcher([join_dots, multiply_plainly_without_instructions, look_up_plainly_without_instructions])
