"""How each operation is spelled in OpenCL C 1.2, on scalars and on vectors.

A scalar bool is C's. A vector of them is a vector of ints, each 0 or -1, which is what comparisons give.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tgd.compiler.ir.ops import COMPARISONS, INDEX, Op
from tgd.compiler.ir.uop import UOp
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, Number

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.QUOTIENT: "/", Op.REMAINDER: "%",
    Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>",
    Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=",
}  # fmt: skip
_WRAPPING = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SHL})


def lanes_of(node: UOp) -> int:
    return int(node.shape[0]) if node.shape else 1


def suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


class Speller:
    """Spells the expressions of one kernel, and collects the helper functions that they call."""

    def __init__(self, index_type: DType) -> None:
        self.index_type = index_type
        self.helpers: set[str] = set()

    def type(self, dtype: DType, lanes: int = 1) -> str:
        dtype = self.index_type if dtype is INDEX else dtype
        if dtype is dtypes.bool:
            return f"int{lanes}" if lanes > 1 else "bool"
        if dtype.is_float:
            return {2: "ushort", 4: "float", 8: "double"}[dtype.itemsize] + suffix(lanes)
        return ("u" if dtype.kind == "uint" else "") + _INTEGERS[dtype.itemsize] + suffix(lanes)

    def constant(self, value: Number, dtype: DType) -> str:
        if dtype is dtypes.bool:
            return "true" if value else "false"
        if dtype.is_half:
            return f"(ushort){_half_bits(value, dtype)}"
        if dtype.is_float:
            if math.isfinite(value):
                return repr(value) if dtype.itemsize == 8 else f"{np.float32(value)!s}f"
            word = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
            return f"({self.type(dtype)}){word}"
        dtype = self.index_type if dtype is INDEX else dtype
        if dtype.itemsize < 4:
            return f"({self.type(dtype)}){value}"
        mark = ("u" if dtype.kind == "uint" else "") + ("l" if dtype.itemsize == 8 else "")
        return f"({value + 1}{mark} - 1)" if value == dtype.min < 0 else f"{value}{mark}"

    def spread(self, text: str, node: UOp, lanes: int) -> str:
        """A value as a vector of so many lanes."""
        if lanes == 1 or node.shape:
            return text
        return f"({self.type(node.dtype, lanes)})({f'-(int){text}' if node.dtype is dtypes.bool else text})"

    def arithmetic(self, node: UOp, texts: Sequence[str]) -> str:
        lanes, source = lanes_of(node), node.src[-1].dtype
        if node.op is Op.WHERE and not node.src[0].shape:
            return "{} ? {} : {}".format(texts[0], *(self.spread(t, s, lanes) for t, s in zip(texts[1:], node.src[1:])))
        operands = [self.spread(text, operand, lanes) for text, operand in zip(texts, node.src)]
        match node.op:
            case Op.WHERE:
                return f"select({operands[2]}, {operands[1]}, {self._mask(operands[0], 4, self._bytes(source), lanes)})"
            case Op.CAST:
                return self._cast(operands[0], source, node.dtype, lanes)
            case Op.BITCAST:
                return f"as_{self.type(node.dtype, lanes)}({operands[0]})"
            case Op.MATH:
                return f"{node.arg}({', '.join(operands)})"
        text = self.operation(node.op, source, lanes, *operands)
        return self._mask(text, self._bytes(source), 4, lanes) if node.op in COMPARISONS and lanes > 1 else text

    def operation(self, op: Op, dtype: DType, lanes: int, a: str, b: str = "") -> str:
        if op in (Op.MAX, Op.MIN):
            if dtype.is_float:  # C's fmax drops a NaN
                return f"(({a} {'>' if op is Op.MAX else '<'} {b}) | ({a} != {a})) ? {a} : {b}"
            return f"{op.name.lower()}({a}, {b})"
        if op in _WRAPPING and dtype.kind == "int" and dtype is not INDEX:  # signed overflow is undefined
            signed, unsigned = self.type(dtype, lanes), self.type(dtypes.UNSIGNED[dtype.itemsize], lanes)
            inner = self.operation(
                op, dtypes.UNSIGNED[dtype.itemsize], lanes, f"as_{unsigned}({a})", f"as_{unsigned}({b})"
            )
            return f"as_{signed}({inner})" if lanes > 1 else f"({signed})({inner})"
        if op is Op.MUL and dtype is dtypes.uint16 and lanes == 1:  # which C would multiply as ints
            a = f"(uint){a}"
        return f"-({a})" if op is Op.NEG else f"{a} {_INFIX[op]} {b}"

    def _bytes(self, dtype: DType) -> int:
        return self.index_type.itemsize if dtype is INDEX else 4 if dtype is dtypes.bool else dtype.itemsize

    def _mask(self, text: str, has: int, wanted: int, lanes: int) -> str:
        return text if has == wanted else f"convert_{_INTEGERS[wanted]}{lanes}({text})"

    def _cast(self, text: str, source: DType, target: DType, lanes: int) -> str:
        n = suffix(lanes)
        # Without an extension, the only way to and from float16 is through memory.
        if source is dtypes.float16:
            self.helpers.add(f"static float{n} widen{n}(ushort{n} x) {{ return vload_half{n}(0, (half *)&x); }}")
            return f"widen{n}({text})"
        if target is dtypes.float16:
            body = f"ushort{n} y; vstore_half{n}_rte(x, 0, (half *)&y); return y;"
            self.helpers.add(f"static ushort{n} narrow{n}(float{n} x) {{ {body} }}")
            return f"narrow{n}({text})"
        return f"convert_{self.type(target, lanes)}({text})" if lanes > 1 else f"({self.type(target)}){text}"


def _half_bits(value: Number, dtype: DType) -> int:
    """The value is one that the type holds exactly, so a bfloat16 is the top of its float32."""
    return int(
        np.float16(value).view(np.uint16) if dtype is dtypes.float16 else np.float32(value).view(np.uint32) >> 16
    )
