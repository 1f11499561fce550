"""Prints a kernel as a function in a dialect of C, and several as a program."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tgd.compiler.constant_folding import identity
from tgd.compiler.ir.ops import INDEX, AxisType, Op
from tgd.compiler.ir.uop import UOp, is_wide
from tgd.compiler.kernel.analysis import SCRATCH_ALIGNMENT, KernelAnalysis, condition, is_aligned, pointer
from tgd.compiler.kernel.launch import grid_of
from tgd.compiler.render.barriers import place_barriers
from tgd.compiler.render.dialects import Dialect
from tgd.compiler.render.expressions import lanes_of
from tgd.compiler.render.linearize import Accumulate, Barrier, Block, Declare, linearize
from tgd.compiler.simplify import TRUE
from tgd.runtime import dtypes
from tgd.runtime.devices import IMAGE_WIDTH, Target
from tgd.runtime.dtypes import DType


class Parameter(NamedTuple):
    node: UOp  # a PARAM, a SCALAR or a VARIABLE
    dtype: DType  # that it is passed as


class Function(NamedTuple):
    name: str
    source: str
    prelude: tuple[str, ...]
    format: str


def parameters_of(ast: UOp) -> list[Parameter]:
    """They follow from a kernel's plain loops, so any options give a function that is called in the same way."""
    nodes = KernelAnalysis(ast).nodes
    buffers = sorted((node for node in nodes if node.op is Op.PARAM), key=lambda node: node.arg.position)
    found = [Parameter(node, node.dtype) for node in buffers]
    for node in nodes:
        if node.op is Op.VARIABLE:
            found.append(Parameter(node, dtypes.int64 if is_wide(node) else dtypes.int32))
        elif node.op is Op.SCALAR:
            found.append(
                Parameter(node, dtypes.float32 if node.dtype.is_half or node.dtype is dtypes.bool else node.dtype)
            )
    return found


def program_source(functions: Iterable[Function]) -> str:
    """Of functions of one format."""
    unique = {function.name: function for function in functions}.values()
    prelude = dict.fromkeys(part for function in unique for part in function.prelude)
    return "\n\n".join([*prelude, *(function.source for function in unique)]) + "\n"


def render(
    ast: UOp, name: str, parameters: Sequence[Parameter], dialect: Dialect, target: Target, alignment: int
) -> Function:
    """Vectors of up to `alignment` bytes are accessed as aligned, where they are.

    The name gets a hash of the code added, so it is stable, and unique within a program.
    """
    analysis = KernelAnalysis(ast)
    printer = _Printer(analysis, dialect, target, alignment)
    code = printer.function(parameters)
    grid = grid_of(ast)
    group = dialect.group_size.format(*grid.local_size, 1, 1, items=math.prod(grid.local_size)) if grid.items else ""
    name = (
        f"{re.sub(r'[^A-Za-z0-9_]|^[0-9]', '_', name)[:48]}_{hashlib.sha256((group + code).encode()).hexdigest()[:8]}"
    )
    has_float64 = any(node.dtype is dtypes.float64 for node in (*analysis.nodes, *(node for node, _ in parameters)))
    prelude = (*dialect.prelude, *(dialect.float64 if has_float64 else ()), *printer.expressions.helpers)
    entry = printer.expressions.entry(name, parameters, printer.body)
    return Function(name, f"{dialect.kernel.format(group)}{name}{code}{entry}", prelude, dialect.format)


class _Printer:
    def __init__(self, analysis: KernelAnalysis, dialect: Dialect, target: Target, alignment: int) -> None:
        is_large = any(node.dtype is INDEX and is_wide(node) for node in analysis.nodes)
        self.expressions = dialect.expressions(dialect, target, dtypes.int64 if is_large else dtypes.int32)
        self.body = linearize(analysis)
        self._analysis, self._dialect, self._alignment = analysis, dialect, alignment
        self._grid = grid_of(analysis.ast)
        self._users = Counter(source for node in analysis.nodes for source in node.src)
        # A product that is added up is written into the sum, where the driver may fuse the two.
        sums = [node.src[0] for node in analysis.reductions if node.arg is Op.ADD and node.dtype.is_float]
        self._fused = {term for term in sums if term.op in (Op.MUL, Op.MMA) and self._users[term] == 1}
        if any(node.op is Op.DOT for node in analysis.nodes):  # so is one that scales rounded numbers, in any sum
            terms = (node.src[-1] for node in analysis.nodes if node.op is Op.ADD and node.dtype.is_float)
            self._fused |= {term for term in terms if term.op is Op.MUL and self._users[term] == 1}
        self._lines: list[str] = []
        self._texts: dict[UOp, str] = {}
        self._numbers = itertools.count()

    def function(self, parameters: Sequence[Parameter]) -> str:
        declarations = [self._parameter(at, *parameter) for at, parameter in enumerate(parameters)]
        declarations += self.expressions.coordinates()
        for number, scratch in enumerate(self._analysis.scratches):
            name = self._texts[scratch] = f"{_space(scratch)}{number}"
            start = f"{self._dialect.local if scratch.arg.is_local else ''}{self._element(scratch)}"
            self._lines.append(f"  {start} {name}[{scratch.arg.size}] __attribute__((aligned({SCRATCH_ALIGNMENT})));")
        if self._dialect.touch and any(node.op in (Op.WHERE, Op.MAX, Op.MIN) for node in self._analysis.nodes):
            self.expressions.helpers[self._dialect.touch] = None
            self._lines.append("  TOUCH_CONSTANTS();")
        place_barriers(self.body, self._analysis)
        self._block(self.body, 1)
        return f"({', '.join(declarations)}) {{\n" + "\n".join(self._lines) + "\n}"

    def _element(self, memory: UOp) -> str:
        return self.expressions.type(dtypes.uint8 if memory.dtype is dtypes.bool else memory.dtype)

    def _parameter(self, at: int, node: UOp, dtype: DType) -> str:
        if node.op is not Op.PARAM:
            name, index_type = f"arg{at}", self.expressions.index_type
            is_narrow = node.dtype is INDEX and dtype.itemsize < index_type.itemsize
            own = node if node.dtype is INDEX else UOp(Op.SCALAR, dtype, (), node.arg)
            self._texts[own] = f"(long){name}" if is_narrow else name
            return f"{self.expressions.type(dtype)} {name}"
        image = UOp(Op.PARAM, node.dtype, (), node.arg._replace(is_image=True))
        name = self._texts[node] = self._texts[image] = f"data{node.arg.position}"
        if image in self._users:
            return f"__{'write' if image in self._analysis.written else 'read'}_only image2d_t {name}"
        qualifiers = self._dialect.spaces["global"] + ("" if node in self._analysis.written else "const ")
        return f"{qualifiers}{self._element(node)} *{self._dialect.restrict} {name}"

    def _block(self, block: Block, depth: int) -> None:
        sums: list[UOp] = []
        for statement in block.statements:
            sums += [statement.reduction] if isinstance(statement, Declare) else []
            if isinstance(statement, Block):
                self._loop(statement, depth)
                self._lines += [
                    "  " * depth + line for line in self.expressions.after_sums([self._texts[s] for s in sums])
                ]
                sums = []
            elif line := self._statement(statement):
                self._lines.append("  " * depth + line)

    def _loop(self, block: Block, depth: int) -> None:
        axis = block.axis
        assert axis is not None
        indent, kind = "  " * depth, self.expressions.type(INDEX)
        name = self._texts[axis] = f"r{axis.arg.number}".replace("-", "_")
        if axis.arg.type in (AxisType.GLOBAL, AxisType.LOCAL):
            is_group = axis.arg.type is AxisType.GLOBAL
            dimension = (self._grid.groups if is_group else self._grid.items).index(axis)
            own_id = (self._dialect.group_id if is_group else self._dialect.local_id).format(
                dimension, "xyz"[dimension]
            )
            self._lines.append(f"{indent}{kind} {name} = {own_id};")
            self._block(block, depth)
        else:
            self._lines.append(f"{indent}for ({kind} {name} = 0; {name} < {self._texts[axis.src[0]]}; {name}++) {{")
            self._block(block, depth + 1)
            self._lines.append(indent + "}")

    def _statement(self, statement: UOp | Declare | Accumulate | Barrier) -> str | None:
        spell, texts = self.expressions, self._texts
        if isinstance(statement, Barrier):
            return self._dialect.barrier
        if isinstance(statement, Declare):
            node = statement.reduction
            start = node.like(identity(node.arg, node.dtype))
            return self._define(node, "acc", spell.splat(spell.constant(start.arg, node.dtype), start, lanes_of(node)))
        if isinstance(statement, Accumulate):
            node, term = statement.reduction, statement.reduction.src[0]
            if term.op is Op.MMA and term in self._fused:
                return f"{texts[node]} = {spell.mma(term.arg, [texts[source] for source in term.src], texts[node])};"
            return f"{texts[node]} = {spell.operation(node.arg, node.dtype, lanes_of(node), texts[node], texts[term])};"
        node = statement
        if node.op is Op.STORE:
            return ("" if condition(node) is TRUE else f"if ({texts[condition(node)]}) ") + self._store(node)
        if node.op is Op.PREFETCH:
            spell.helpers[self._dialect.prefetch] = None
            return f"PREFETCH({texts[node.src[0]]} + {texts[node.src[1]]});"
        if node.op is Op.AFTER:
            texts[node] = texts[node.src[0]]
        if node.op in (Op.PARAM, Op.SCRATCH, Op.AFTER, Op.SCALAR, Op.VARIABLE):
            return None
        text = self._expression(node)
        if node.op in (Op.CONST, Op.LANES):
            texts[node] = text
        elif node in self._fused or (node.dtype is INDEX and self._users[node] == 1 and not node.shape):
            texts[node] = f"({text})"
        else:
            return self._define(node, "v", text)
        return None

    def _place(self, access: UOp) -> str | None:
        """What is accessed, as C can assign to it. None for a vector that may be anywhere, or for a pixel."""
        memory, (address, index) = pointer(access), (self._texts[source] for source in access.src[:2])
        if access.arg == 1:
            return f"{address}[{index}]"
        dtype = access.dtype if access.op is Op.LOAD else access.src[2].dtype
        fits = access.arg * dtype.itemsize <= self._alignment and is_aligned(access)
        if _is_image(memory) or not (fits or not self._dialect.computes_on_vectors):
            return None
        qualifiers = self._dialect.spaces[_space(memory)] + ("const " if access.op is Op.LOAD else "")
        return f"*({qualifiers}{self.expressions.type(dtype, access.arg)} *)({address} + {index})"

    def _load(self, load: UOp) -> str:
        address, index = (self._texts[source] for source in load.src[:2])
        if _is_image(pointer(load)):
            return f"read_imagef({address}, {_pixel(index)})"
        kind = self.expressions.type(load.dtype, load.arg)
        return self._place(load) or self._dialect.load.format(type=kind, n=load.arg, address=f"{address} + {index}")

    def _store(self, store: UOp) -> str:
        address, index, value = (self._texts[source] for source in store.src[:3])
        value = self.expressions.splat(value, store.src[2], store.arg)
        if _is_image(pointer(store)):
            return f"write_imagef({address}, {_pixel(index)}, {value});"
        if place := self._place(store):
            return f"{place} = {value};"
        kind = self.expressions.type(store.src[2].dtype, store.arg)
        return self._dialect.store.format(type=kind, n=store.arg, address=f"{address} + {index}", value=value)

    def _expression(self, node: UOp) -> str:
        spell, texts = self.expressions, [self._texts[source] for source in node.src]
        match node.op:
            case Op.CONST:
                return spell.constant(node.arg, node.dtype)
            case Op.LOAD:
                return self._load(node) if len(texts) == 2 else f"{texts[2]} ? {self._load(node)} : {spell.zero(node)}"
            case Op.MMA:
                return spell.mma(node.arg, texts, spell.zero(node))
            case Op.VECTOR:
                return spell.vector(node.dtype, len(texts), texts)
            case Op.LANES:
                return spell.lanes(texts[0], node.src[0], *node.arg)
        return spell.arithmetic(node, texts)

    def _define(self, node: UOp, prefix: str, text: str) -> str:
        name = self._texts[node] = f"{prefix}{next(self._numbers)}"
        return f"{self.expressions.type(node.dtype, lanes_of(node))} {name} = {text};"


def _space(memory: UOp) -> str:
    return "global" if memory.op is Op.PARAM else "local" if memory.arg.is_local else "private"


def _is_image(memory: UOp) -> bool:
    return memory.op is Op.PARAM and bool(memory.arg.is_image)


def _pixel(index: str) -> str:
    return f"(int2)((int)({index} % {IMAGE_WIDTH}), (int)({index} / {IMAGE_WIDTH}))"
