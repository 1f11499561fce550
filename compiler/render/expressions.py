"""How each operation is spelled in C: on scalars, and on vectors as OpenCL C 1.2 has them.

A scalar bool is C's. A vector of them is a vector of ints, each 0 or -1, which is what comparisons give.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tgd.compiler.ir.ops import COMPARISONS, INDEX, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.tensor_cores import TensorCore
from tgd.compiler.render.linearize import Block
from tgd.runtime import dtypes
from tgd.runtime.devices import Target
from tgd.runtime.dtypes import DType, Number

if TYPE_CHECKING:
    from tgd.compiler.render.dialects import Dialect
    from tgd.compiler.render.printer import Parameter

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.QUOTIENT: "/", Op.REMAINDER: "%",
    Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>",
    Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=",
}  # fmt: skip
_WRAPPING = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SHL})


def lanes_of(node: UOp) -> int:
    return int(node.shape[0]) if node.shape else 1


class ExpressionPrinter:
    """Spells the expressions of one kernel, and collects the helper functions that they call."""

    def __init__(self, dialect: Dialect, target: Target, index_type: DType) -> None:
        self.dialect = dialect
        self.target = target
        self.index_type = index_type
        self.helpers: dict[str, None] = {}  # each after those that it calls

    def coordinates(self) -> list[str]:
        """The parameters that tell a kernel its group, if it has no other way to know."""
        return []

    def entry(self, name: str, parameters: Sequence[Parameter], body: Block) -> str:
        """What has to follow a kernel for a driver to launch it."""
        return ""

    def after_sums(self, accumulators: Sequence[str]) -> list[str]:
        """The statements that follow a loop with these accumulators."""
        return []

    def type(self, dtype: DType, lanes: int = 1) -> str:
        dtype = self.index_type if dtype is INDEX else dtype
        if dtype is dtypes.bool:
            name = "int" if lanes > 1 else "bool"
        elif dtype.is_float:
            name = {2: "ushort", 4: "float", 8: "double"}[dtype.itemsize]
        else:
            name = ("u" if dtype.kind == "uint" else "") + _INTEGERS[dtype.itemsize]
            name = self.dialect.int8 if dtype is dtypes.int8 else name
        return self.dialect.vector.format(type=name, n=lanes) if lanes > 1 else name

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

    def splat(self, text: str, node: UOp, lanes: int) -> str:
        """A value as a vector of so many lanes."""
        return text if lanes == 1 or node.shape else self.vector(node.dtype, lanes, [text])

    def vector(self, dtype: DType, lanes: int, texts: Sequence[str]) -> str:
        """From a scalar for each lane, or one for all."""
        parts = [f"-(int){text}" if dtype is dtypes.bool else text for text in texts]
        if len(parts) == 1 and self.dialect.computes_on_vectors:
            return self.dialect.splat.format(type=self.type(dtype, lanes), value=parts[0])
        parts *= lanes // len(parts)
        return self.dialect.literal.format(type=self.type(dtype, lanes), values=", ".join(parts))

    def zero(self, node: UOp) -> str:
        return self.vector(node.dtype, lanes_of(node), ["0"]) if node.shape else f"({self.type(node.dtype)})(0)"

    def lanes(self, text: str, vector: UOp, start: int, width: int) -> str:
        if not vector.shape:
            return self.splat(text, vector, width)
        picked = self.dialect.lanes.format(vector=text, digits="0123456789abcdef"[start : start + width])
        return f"({picked} != 0)" if vector.dtype is dtypes.bool and width == 1 else picked

    def mma(self, core: TensorCore, registers: Sequence[str], total: str) -> str:
        """`total` plus the product of two fragments, through inline PTX."""
        name, kind = f"mma_{core.name}_{core.operands}", self.type(dtypes.float32, 4)
        inputs, sums = [f"r{n}" for n in range(len(registers))], [f"d{n}" for n in range(4)]
        slots = [f"%{n}" for n in range(4 + len(inputs))]
        cut = 4 + core.left.elements * core.dtype.itemsize // 4
        operands = ", ".join(f"{{{', '.join(part)}}}" for part in (slots[:4], slots[4:cut], slots[cut:], slots[:4]))
        starts = (f"d{n} = {self.dialect.lanes.format(vector='total', digits=n)}" for n in range(4))
        constraints = (", ".join(f'"{mark}"({n})' for n in names) for mark, names in (("+f", sums), ("r", inputs)))
        helper = (
            f"{self.dialect.function}{kind} {name}({', '.join(f'uint {n}' for n in inputs)}, {kind} total) {{\n"
            f"  float {', '.join(starts)};\n"
            f'  __asm__ __volatile__("mma.sync.aligned.{core.name}.row.col.f32.{core.operands}.{core.operands}.f32 '
            f'{operands};"\n    : {" : ".join(constraints)});\n'
            f"  return {self.vector(dtypes.float32, 4, sums)};\n}}"
        )
        self.helpers[helper] = None
        return f"{name}({', '.join(registers)}, {total})"

    def function(self, name: str, dtype: DType, lanes: int, operands: Sequence[str]) -> str:
        """One of C's math library."""
        return f"{name}({', '.join(operands)})"

    def dot(self, node: UOp, operands: Sequence[str]) -> str:
        raise NotImplementedError("the dialect's rules have to rewrite a DOT")

    def lookup(self, node: UOp, word: str) -> str:
        raise NotImplementedError("the dialect's rules have to rewrite a LOOKUP")

    def interleave(self, node: UOp, operands: Sequence[str]) -> str:
        lanes = lanes_of(node)
        picks = [self.lanes(operands[n % 2], node, node.arg * lanes // 2 + n // 2, 1) for n in range(lanes)]
        return self.vector(node.dtype, lanes, picks)

    def arithmetic(self, node: UOp, texts: Sequence[str]) -> str:
        lanes, source = lanes_of(node), node.src[-1].dtype
        if node.op is Op.WHERE and not node.src[0].shape:
            return "{} ? {} : {}".format(texts[0], *(self.splat(t, s, lanes) for t, s in zip(texts[1:], node.src[1:])))
        operands = [self.splat(text, operand, lanes) for text, operand in zip(texts, node.src)]
        match node.op:
            case Op.WHERE:
                mask = self._mask(operands[0], 4, self._bytes(source), lanes)
                return self.dialect.select.format(mask=mask, then=operands[1], otherwise=operands[2])
            case Op.CAST:
                return self._cast(operands[0], source, node.dtype, lanes)
            case Op.BITCAST:
                return self._bitcast(operands[0], node.dtype, lanes)
            case Op.MATH:
                return self.function(node.arg, node.dtype, lanes, operands)
            case Op.DOT:
                return self.dot(node, operands)
            case Op.LOOKUP:
                return self.lookup(node, operands[0])
            case Op.INTERLEAVE:
                return self.interleave(node, operands)
            case Op.SHUFFLE:
                return self.dialect.shuffle.format(value=operands[0], mask=node.arg)
        text = self.operation(node.op, source, lanes, *operands)
        return self._mask(text, self._bytes(source), 4, lanes) if node.op in COMPARISONS and lanes > 1 else text

    def operation(self, op: Op, dtype: DType, lanes: int, a: str, b: str = "") -> str:
        if op in (Op.MAX, Op.MIN):
            if dtype.is_float:  # C's fmax drops a NaN
                return f"(({a} {'>' if op is Op.MAX else '<'} {b}) | ({a} != {a})) ? {a} : {b}"
            return f"{op.name.lower()}({a}, {b})"
        if op in (Op.SHL, Op.SHR) and not self.dialect.wraps_shifts:
            bits = 8 * (self._bytes(dtype) if lanes > 1 else max(self._bytes(dtype), 4))  # C widens a small scalar
            b = f"({self.type(dtype, lanes)})({b} & ({self.type(dtype)}){bits - 1})"
        if op in _WRAPPING and dtype.kind == "int" and dtype is not INDEX:  # signed overflow is undefined
            unsigned = dtypes.UNSIGNED[dtype.itemsize]
            inner = self.operation(op, unsigned, lanes, *(self._bitcast(text, unsigned, lanes) for text in (a, b)))
            return self._bitcast(inner, dtype, lanes) if lanes > 1 else f"({self.type(dtype)})({inner})"
        if op is Op.MUL and dtype is dtypes.uint16 and lanes == 1:  # which C would multiply as ints
            a = f"(uint){a}"
        return f"-({a})" if op is Op.NEG else f"{a} {_INFIX[op]} {b}"

    def _bitcast(self, text: str, dtype: DType, lanes: int) -> str:
        return self.dialect.bitcast.format(type=self.type(dtype, lanes), value=text)

    def _bytes(self, dtype: DType) -> int:
        return self.index_type.itemsize if dtype is INDEX else 4 if dtype is dtypes.bool else dtype.itemsize

    def _mask(self, text: str, has: int, wanted: int, lanes: int) -> str:
        return text if has == wanted else self._cast(text, dtypes.SIGNED[has], dtypes.SIGNED[wanted], lanes)

    def _cast(self, text: str, source: DType, target: DType, lanes: int) -> str:
        if dtypes.float16 in (source, target):
            return self._convert_half(text, source, target, lanes)
        kind = self.type(target, lanes)
        return self.dialect.convert.format(type=kind, value=text) if lanes > 1 else f"({kind}){text}"

    def _convert_half(self, text: str, source: DType, target: DType, lanes: int) -> str:
        n, dialect = lanes if lanes > 1 else "", self.dialect
        widen = dialect.widen if n else dialect.widen_scalar or dialect.widen
        name, body = (f"widen{n}", widen) if source is dtypes.float16 else (f"narrow{n}", dialect.narrow)
        signature = f"{self.type(target, lanes)} {name}({self.type(source, lanes)} x)"
        self.helpers[f"{dialect.function}{signature} {{ {body.format(n=n)} }}"] = None
        return f"{name}({text})"


def _half_bits(value: Number, dtype: DType) -> int:
    """The value is one that the type holds exactly, so a bfloat16 is the top of its float32."""
    return int(
        np.float16(value).view(np.uint16) if dtype is dtypes.float16 else np.float32(value).view(np.uint32) >> 16
    )
