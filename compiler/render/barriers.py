"""Puts a barrier wherever one work-item's access to local memory has to be over before another's starts.

A barrier goes as far out of loops as it can, and nowhere that an earlier one already serves.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tgd.compiler.ir.ops import AxisType, Op
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.kernel.analysis import KernelAnalysis, extent, pointer, separates
from tgd.compiler.render.linearize import Barrier, Block, Statement
from tgd.runtime.errors import KernelOptError

_LAUNCHED = (AxisType.GLOBAL, AxisType.LOCAL)


class _Exposed(NamedTuple):
    """The accesses of a statement that no barrier of its own keeps from those before it, and from those after it."""

    first: list[UOp]
    last: list[UOp]
    has_barrier: bool = False
    always_waits: bool = False  # a loop may have no turns


def place_barriers(root: Block, analysis: KernelAnalysis) -> None:
    items = analysis.of_type(AxisType.LOCAL)
    if not items or not any(scratch.arg.is_local for scratch in analysis.scratches):
        return

    @functools.cache
    def conflict(earlier: UOp, later: UOp) -> bool:
        if pointer(earlier) is not pointer(later) or earlier.op is later.op is Op.LOAD:
            return False
        if earlier.op is later.op and earlier not in toposort(later.src):
            return False  # stores that were given no order
        return not all(separates(axis, (earlier, later)) for axis in items)

    def any_conflict(earlier: list[UOp], later: list[UOp]) -> bool:
        return any(conflict(a, b) for a in earlier for b in later)

    def visit(statement: Statement) -> _Exposed:
        if not isinstance(statement, Block):
            is_access = isinstance(statement, UOp) and statement.op in (Op.LOAD, Op.STORE)
            found = [statement] if isinstance(statement, UOp) and is_access and _is_local(statement) else []
            return _Exposed(found, found)
        body = visit_body(statement)
        if (axis := statement.axis) is None or axis.arg.type in _LAUNCHED:
            return body
        if any_conflict(body.last, body.first):
            statement.statements.append(Barrier())
            body = _Exposed(body.first, [], has_barrier=True, always_waits=True)
        if body.has_barrier and not extent(axis).ranges.isdisjoint(items):
            raise KernelOptError(f"loop {axis!r} needs a barrier, but its work-items differ in their number of turns")
        return body._replace(always_waits=body.always_waits and extent(axis).lo > 0)

    def visit_body(block: Block) -> _Exposed:
        statements, block.statements = block.statements, []
        first, last, has_barrier, has_waited = list[UOp](), list[UOp](), False, False
        for statement in statements:
            inner = visit(statement)
            if any_conflict(last, inner.first):
                block.statements.append(Barrier())
                last, has_barrier, has_waited = [], True, True
            block.statements.append(statement)
            first += [] if has_waited else inner.first
            last = ([] if inner.always_waits else last) + inner.last
            has_barrier, has_waited = has_barrier or inner.has_barrier, has_waited or inner.always_waits
        return _Exposed(first, last, has_barrier, has_waited)

    visit(root)


def _is_local(access: UOp) -> bool:
    return pointer(access).op is Op.SCRATCH and bool(pointer(access).arg.is_local)
