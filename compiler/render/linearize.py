"""Orders a kernel's graph into nested blocks of statements.

A value goes in the outermost block that has all of its ranges, so nothing is computed in a loop that it does not
vary with. Reductions over the same ranges share their loops, each with an accumulator of its own. A store
is placed like a value: before the first thing that comes after it, and otherwise in the order given.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from tgd.compiler.ir.ops import EFFECTS, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.kernel.analysis import KernelAnalysis

_WHOLE = EFFECTS | {Op.REDUCE, Op.RANGE}  # these see to their own sources


class Declare(NamedTuple):
    """Starts a reduction's accumulator."""

    reduction: UOp


class Accumulate(NamedTuple):
    reduction: UOp


class Barrier:
    """Where a group's work-items wait for each other, and then see what the others did to local memory."""


class Block(Struct, eq=False):
    axis: UOp | None
    parent: Block | None
    statements: list[Statement] = []
    known: set[UOp] = set()

    def home(self, node: UOp) -> Block:
        block, ranges = self, node.ranges
        while block.parent and block.axis not in ranges:
            block = block.parent
        return block


Statement: TypeAlias = UOp | Declare | Accumulate | Barrier | Block


def linearize(analysis: KernelAnalysis) -> Block:
    siblings: defaultdict[object, list[UOp]] = defaultdict(list)
    for node in analysis.reductions:
        siblings[node.src[1:], node.ranges].append(node)
    is_in_place = analysis.is_in_place

    def compute(values: tuple[UOp, ...] | list[UOp], block: Block) -> None:
        def is_open(node: UOp) -> bool:
            return node.op not in _WHOLE and node not in block.home(node).known

        for node in toposort(values, is_open):
            home = block.home(node)
            if node in home.known:
                continue
            if node.op is Op.REDUCE:
                reduce(siblings[node.src[1:], node.ranges], home)
            elif node.op in EFFECTS:
                perform(node, home)
            else:
                home.statements.append(node)
                home.known.add(node)

    def enter(axes: tuple[UOp, ...], block: Block) -> Block:
        for axis in axes:
            compute(axis.src, block)
            block = Block(axis, block, known={axis})
        return block

    def leave(inner: Block, outer: Block) -> None:
        """A loop joins its block last, after all that was hoisted out of it."""
        while inner is not outer:
            assert inner.parent
            inner.parent.statements.append(inner)
            inner = inner.parent

    def reduce(reductions: list[UOp], block: Block) -> None:
        inner = enter(reductions[0].src[1:], block)
        for reduction in reductions:
            compute(reduction.src[:1], inner)
            inner.statements.append(Accumulate(reduction))
        block.statements += map(Declare, reductions)
        leave(inner, block)
        block.known.update(reductions)

    def perform(effect: UOp, block: Block) -> None:
        if effect.op is Op.STORE:
            compute(effect.src, block)
            block.statements.append(effect)
        elif effect.op is Op.END:
            inner = enter(effect.src[1:], block)
            compute(effect.src[:1], inner)
            leave(inner, block)
        else:
            for part in toposort([effect], lambda node: node.op is Op.GROUP) if is_in_place else ():
                if part.op is Op.STORE:
                    compute(part.src, block)
            compute(effect.src, block)
        block.known.add(effect)

    root = Block(None, None)
    compute(analysis.ast.src, root)
    return root
