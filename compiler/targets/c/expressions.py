"""What C for a CPU spells otherwise than OpenCL C does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tgd.compiler.ir.ops import AxisType, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import size_in_bytes
from tgd.compiler.render.expressions import ExpressionPrinter, lanes_of
from tgd.compiler.render.linearize import Block
from tgd.compiler.targets.c import dots, mathematics
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

if TYPE_CHECKING:
    from tgd.compiler.render.printer import Parameter

_SPILL = '#define SPILL(x) { __auto_type stored = x; __asm__("" : "+m"(stored)); x = stored; }'
_SMALL_STACK = 128 << 10  # bytes
_MAX_WORK = 1 << 40
_WORK = {Op.CONST: 0, Op.LANES: 0, Op.AFTER: 0, Op.PARAM: 0, Op.MATH: 16}  # any other operation counts as one


class CExpressionPrinter(ExpressionPrinter):
    def coordinates(self) -> list[str]:
        return ["long x", "long y", "long z"]

    def entry(self, name: str, parameters: Sequence[Parameter], body: Block) -> str:
        """What the thread pool calls for each group, and what it has to know to share the groups out."""
        is_buffer = [node.op is Op.PARAM for node, _ in parameters]
        types = ["void *" if buffer else self.type(dtype) for buffer, (_, dtype) in zip(is_buffer, parameters)]
        signature = "".join("*" if buffer else str(dtype.itemsize) for buffer, (_, dtype) in zip(is_buffer, parameters))
        arguments = "".join(f"ARG({kind}, {at}), " for at, kind in enumerate(types))
        return (
            f"\nstatic void run_{name}(const long *values, const long *places, long x, long y, long z) "
            f"{{ {name}({arguments}x, y, z); }}\n"
            f'const Kernel kernel_{name} = {{run_{name}, {min(_work(body), _MAX_WORK)}, "{signature}"}};'
        )

    def after_sums(self, accumulators: Sequence[str]) -> list[str]:
        """A large tile goes through memory. Or clang keeps sums there all along, to have registers for what follows."""
        if 2 * len(accumulators) <= self.target.registers:
            return []
        self.helpers[_SPILL] = None
        return [f"SPILL({name});" for name in accumulators]

    def operation(self, op: Op, dtype: DType, lanes: int, a: str, b: str = "") -> str:
        if op in (Op.MAX, Op.MIN) and not dtype.is_float:
            return f"({a} {'>' if op is Op.MAX else '<'} {b} ? {a} : {b})"
        return super().operation(op, dtype, lanes, a, b)

    def function(self, name: str, dtype: DType, lanes: int, operands: Sequence[str]) -> str:
        called, helpers = mathematics.function(
            name, self.type(dtype), lanes, len(operands), "avx512" in self.target.features
        )
        self.helpers |= dict.fromkeys(helpers)
        return f"{called}({', '.join(operands)})"

    def dot(self, node: UOp, operands: Sequence[str]) -> str:
        called, helper = dots.function(self.target, node.arg, lanes_of(node), len(operands) // 2)
        self.helpers[helper] = None
        return f"{called}({', '.join(operands)})"

    def lookup(self, node: UOp, word: str) -> str:
        called, helper = dots.lookup(self.target, lanes_of(node), node.arg)
        self.helpers[helper] = None
        return f"{called}({word})"

    def interleave(self, node: UOp, operands: Sequence[str]) -> str:
        lanes = lanes_of(node)
        picks = (node.arg * lanes // 2 + n // 2 + n % 2 * lanes for n in range(lanes))
        return f"__builtin_shufflevector({', '.join([*operands, *map(str, picks)])})"

    def _convert_half(self, text: str, source: DType, target: DType, lanes: int) -> str:
        has_instruction = not {"f16c", "neon"}.isdisjoint(self.target.features)
        called, helper = mathematics.half_conversion(source is dtypes.float16, lanes, has_instruction)
        self.helpers[helper] = None
        return f"{called}({text})"


def _work(block: Block) -> int:
    """About how many operations one turn of a block takes, at most."""
    total = 0
    for statement in block.statements:
        if isinstance(statement, Block):
            assert statement.axis is not None
            is_launched = statement.axis.arg.type is AxisType.GLOBAL
            total += _work(statement) * (1 if is_launched else statement.axis.hi + 1)
        elif isinstance(statement, UOp) and statement.op is Op.SCRATCH:
            # Enough to leave the kernel to the pool, whose threads are known to have large stacks.
            total += size_in_bytes(statement) * (size_in_bytes(statement) > _SMALL_STACK)
        elif isinstance(statement, UOp):
            total += len(statement.src) if statement.op in (Op.DOT, Op.VECTOR) else _WORK.get(statement.op, 1)
        else:
            total += 1
    return total
