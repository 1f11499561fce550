"""Prints a kernel as an OpenCL C function, and several as a program."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tgd.compiler.ir.ops import INDEX, AxisType, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.launch import grid_of
from tgd.compiler.kernel.survey import Survey
from tgd.compiler.kernel.types import identity
from tgd.compiler.render.expressions import Speller, lanes_of
from tgd.compiler.render.linearize import Accumulate, Block, Declare, linearize
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

_FLOAT64 = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
# OpenCL's own `prefetch` does nothing on PoCL.
_PREFETCH = """#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address)
#endif"""


class Function(NamedTuple):
    name: str
    source: str
    prelude: frozenset[str]
    parameters: list[tuple[UOp, str]]  # each a PARAM, a SCALAR or a VARIABLE, and the name of its type


def program_source(functions: Sequence[Function]) -> str:
    prelude = sorted(frozenset().union(*(function.prelude for function in functions)))
    return "\n\n".join([*prelude, *{function.name: function.source for function in functions}.values()]) + "\n"


def render(ast: UOp, name: str) -> Function:
    """The name gets a hash of the code added, so it is stable, and unique within a program."""
    survey = Survey(ast)
    printer = _Printer(ast, survey)
    code = f"({', '.join(printer.declarations)}) {{\n" + "\n".join(printer.lines) + "\n}"
    name = f"{re.sub(r'[^A-Za-z0-9_]|^[0-9]', '_', name)[:48]}_{hashlib.sha256(code.encode()).hexdigest()[:8]}"
    prelude = printer.speller.helpers | {_FLOAT64 for node in survey.nodes if node.dtype is dtypes.float64}
    return Function(name, f"__kernel void {name}{code}", frozenset(prelude), printer.parameters)


class _Printer:
    def __init__(self, ast: UOp, survey: Survey) -> None:
        is_large = any(node.dtype is INDEX and max(~node.lo, node.hi) >= 1 << 31 for node in survey.nodes)
        self.speller = Speller(dtypes.int64 if is_large else dtypes.int32)
        self.lines: list[str] = []
        self.declarations: list[str] = []
        self.parameters: list[tuple[UOp, str]] = []
        self._grid = grid_of(ast)
        self._users = Counter(source for node in survey.nodes for source in node.src)
        # A product that is added up is written into the sum, where the driver may fuse the two.
        reductions = [node for node in survey.closers if node.arg is Op.ADD and node.dtype.is_float]
        self._fused = {r.src[0] for r in reductions if r.src[0].op is Op.MUL and self._users[r.src[0]] == 1}
        self._texts: dict[UOp, str] = {}
        self._numbers = itertools.count()
        self._declare_parameters(survey)
        self._block(linearize(ast), 1)

    def _declare_parameters(self, survey: Survey) -> None:
        for node in sorted((node for node in survey.nodes if node.op is Op.PARAM), key=lambda node: node.arg.position):
            element = self.speller.type(dtypes.uint8 if node.dtype is dtypes.bool else node.dtype)
            qualifier = "" if node in survey.written else "const "
            self._parameter(node, node.dtype, f"__global {qualifier}{element} *restrict", f"data{node.arg.position}")
        for node in survey.nodes:
            if node.op in (Op.SCALAR, Op.VARIABLE):
                dtype = self.speller.index_type if node.dtype is INDEX else node.dtype
                self._parameter(node, dtype, self.speller.type(dtype), f"arg{len(self.parameters)}")

    def _parameter(self, node: UOp, dtype: DType, declaration: str, name: str) -> None:
        self._texts[node] = name
        self.declarations.append(f"{declaration} {name}")
        self.parameters.append((node, dtype.name))

    def _block(self, block: Block, depth: int) -> None:
        for statement in block.statements:
            if isinstance(statement, Block):
                self._loop(statement, depth)
            elif line := self._statement(statement):
                self.lines.append("  " * depth + line)

    def _loop(self, block: Block, depth: int) -> None:
        axis = block.axis
        assert axis is not None
        indent, kind = "  " * depth, self.speller.type(INDEX)
        name = self._texts[axis] = f"r{axis.arg.number}".replace("-", "_")
        if axis.arg.type in (AxisType.GLOBAL, AxisType.LOCAL):
            is_group = axis.arg.type is AxisType.GLOBAL
            dimension = (self._grid.groups if is_group else self._grid.items).index(axis)
            self.lines.append(f"{indent}{kind} {name} = get_{'group' if is_group else 'local'}_id({dimension});")
            self._block(block, depth)
        else:
            self.lines.append(f"{indent}for ({kind} {name} = 0; {name} < {self._texts[axis.src[0]]}; {name}++) {{")
            self._block(block, depth + 1)
            self.lines.append(indent + "}")

    def _statement(self, statement: UOp | Declare | Accumulate) -> str | None:
        spell, texts = self.speller, self._texts
        if isinstance(statement, Declare):
            node = statement.reduction
            start = node.like(identity(node.arg, node.dtype))
            return self._define(node, "acc", spell.spread(spell.constant(start.arg, node.dtype), start, lanes_of(node)))
        if isinstance(statement, Accumulate):
            node = statement.reduction
            total = texts[node]
            return f"{total} = {spell.operation(node.arg, node.dtype, lanes_of(node), total, texts[node.src[0]])};"
        node = statement
        if node.op is Op.STORE:
            pointer, index, value = (texts[source] for source in node.src)
            if node.arg == 1:
                return f"{pointer}[{index}] = {value};"
            return f"vstore{node.arg}({spell.spread(value, node.src[2], node.arg)}, 0, {pointer} + {index});"
        if node.op is Op.PREFETCH:
            spell.helpers.add(_PREFETCH)
            texts[node] = ""
            return f"PREFETCH({texts[node.src[0]]} + {texts[node.src[1]]});"
        if node.op in (Op.PARAM, Op.SCALAR, Op.VARIABLE):
            return None
        text = self._expression(node)
        if node.op in (Op.CONST, Op.AFTER, Op.LANES):
            texts[node] = text
        elif node in self._fused or (node.dtype is INDEX and self._users[node] == 1 and not node.shape):
            texts[node] = f"({text})"
        else:
            return self._define(node, "v", text)
        return None

    def _expression(self, node: UOp) -> str:
        spell, texts = self.speller, [self._texts[source] for source in node.src]
        match node.op:
            case Op.CONST:
                return spell.constant(node.arg, node.dtype)
            case Op.AFTER:
                return texts[0]
            case Op.LOAD:
                text = f"{texts[0]}[{texts[1]}]" if node.arg == 1 else f"vload{node.arg}(0, {texts[0]} + {texts[1]})"
                return text if len(texts) == 2 else f"{texts[2]} ? {text} : ({spell.type(node.dtype, node.arg)})(0)"
            case Op.VECTOR:
                parts = [f"-(int){text}" for text in texts] if node.dtype is dtypes.bool else texts
                return f"({spell.type(node.dtype, len(texts))})({', '.join(parts)})"
            case Op.LANES:
                start, width = node.arg
                if not node.src[0].shape:
                    return spell.spread(texts[0], node.src[0], width)
                picked = f"{texts[0]}.s{'0123456789abcdef'[start : start + width]}"
                return f"({picked} != 0)" if node.dtype is dtypes.bool and width == 1 else picked
        return spell.arithmetic(node, texts)

    def _define(self, node: UOp, prefix: str, text: str) -> str:
        name = self._texts[node] = f"{prefix}{next(self._numbers)}"
        return f"{self.speller.type(node.dtype, lanes_of(node))} {name} = {text};"
