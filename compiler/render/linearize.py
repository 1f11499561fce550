"""Orders a kernel's graph into nested blocks of statements.

A value goes in the outermost block that has all of its ranges, so nothing is computed in a loop that it does not
vary with. Reductions over the same ranges share their loops, each with an accumulator of its own.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp, toposort


class Declare(NamedTuple):
    """Starts a reduction's accumulator."""

    reduction: UOp


class Accumulate(NamedTuple):
    reduction: UOp


@dataclass(eq=False)
class Block:
    axis: UOp | None
    parent: Block | None
    statements: list[Statement] = field(default_factory=list)
    known: set[UOp] = field(default_factory=set)

    def home(self, node: UOp) -> Block:
        block, ranges = self, node.ranges
        while block.parent and block.axis not in ranges:
            block = block.parent
        return block


Statement: TypeAlias = UOp | Declare | Accumulate | Block


def linearize(ast: UOp) -> Block:
    siblings: defaultdict[object, list[UOp]] = defaultdict(list)
    for node in toposort([ast]):
        if node.op is Op.REDUCE:
            siblings[node.src[1:], node.ranges].append(node)

    def compute(values: tuple[UOp, ...] | list[UOp], block: Block) -> None:
        def is_open(node: UOp) -> bool:
            return node.op not in (Op.REDUCE, Op.RANGE) and node not in block.home(node).known

        for node in toposort(values, is_open):
            home = block.home(node)
            if node in home.known:
                continue
            if node.op is Op.REDUCE:
                reduce(siblings[node.src[1:], node.ranges], home)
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
            perform(effect.src[0], inner)
            leave(inner, block)
        else:
            for part in effect.src:
                perform(part, block)

    root = Block(None, None)
    perform(ast, root)
    return root
