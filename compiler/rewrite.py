"""The rewrite engine. A pass is a table of rules, each a pattern and a function that gives a replacement."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.tracking import TRACKER
from tgd.runtime.dtypes import DType

Replace: TypeAlias = Callable[..., UOp | None]
Report: TypeAlias = Callable[[Replace, UOp, UOp], None]  # hears of a rule that fired, with the node before and after

_ANY: Any = object()
_MAX_STEPS = 10_000


@dataclass(frozen=True, slots=True, init=False)
class UPat:
    """Matches a node. Whatever is left out matches anything; a name used twice has to match the same node."""

    ops: frozenset[Op] | None
    dtypes: frozenset[DType] | None
    src: tuple[UPat, ...] | None
    arg: Any
    name: str | None

    def __init__(
        self,
        op: Op | Iterable[Op] | None = None,
        dtype: DType | Iterable[DType] | None = None,
        src: Sequence[UPat] | None = None,
        arg: Any = _ANY,
        name: str | None = None,
    ) -> None:
        ops = None if op is None else frozenset([op] if isinstance(op, Op) else op)
        types = None if dtype is None else frozenset([dtype] if isinstance(dtype, DType) else dtype)
        fields = {"ops": ops, "dtypes": types, "src": None if src is None else tuple(src), "arg": arg, "name": name}
        for field, value in fields.items():
            object.__setattr__(self, field, value)

    @staticmethod
    def var(name: str, dtype: DType | Iterable[DType] | None = None) -> UPat:
        """Matches any node, or any of the given types, and passes it to the rule as `name`."""
        return UPat(dtype=dtype, name=name)

    @staticmethod
    def cvar(name: str) -> UPat:
        """Matches a constant, and passes it to the rule as `name`."""
        return UPat(Op.CONST, name=name)

    def match(self, node: UOp, captured: dict[str, UOp]) -> bool:
        """Whether the node fits this pattern. The nodes that it names are added to `captured`."""
        if (self.ops and node.op not in self.ops) or (self.dtypes and node.dtype not in self.dtypes):
            return False
        if self.arg is not _ANY and node.arg != self.arg:
            return False
        if self.name and captured.setdefault(self.name, node) is not node:
            return False
        if self.src is None:
            return True
        return len(self.src) == len(node.src) and all(p.match(s, captured) for p, s in zip(self.src, node.src))


class Rule(NamedTuple):
    """`replace` takes the named nodes, and `ctx` if it has such a parameter. It returns None to decline."""

    pattern: UPat
    replace: Replace


def rule(pattern: UPat) -> Callable[[Replace], Rule]:
    return lambda replace: Rule(pattern, replace)


class PatternMatcher:
    """A table of rules. The first that changes a node wins."""

    def __init__(self, rules: Iterable[tuple[UPat, Replace]]) -> None:
        self.rules = [Rule(*entry) for entry in rules]
        self._by_op: defaultdict[Op, list[tuple[UPat, Replace, bool]]] = defaultdict(list)
        for pattern, replace in self.rules:
            takes_context = "ctx" in inspect.signature(replace).parameters
            for op in pattern.ops or Op:
                self._by_op[op].append((pattern, replace, takes_context))

    def __add__(self, other: PatternMatcher) -> PatternMatcher:
        return PatternMatcher(self.rules + other.rules)

    def rewrite(self, node: UOp, ctx: Any = None, report: Report | None = None) -> UOp | None:
        """The result of the first rule that changes this one node, or None if no rule does."""
        for pattern, replace, takes_context in self._by_op.get(node.op, ()):
            captured: dict[str, UOp] = {}
            if pattern.match(node, captured):
                result = replace(ctx=ctx, **captured) if takes_context else replace(**captured)
                if result is not None and result is not node:
                    if report:
                        report(replace, node, result)
                    return result
        return None


def graph_rewrite(
    root: UOp, matcher: PatternMatcher, ctx: Any = None, done: dict[UOp, UOp] | None = None, *, bottom_up: bool = True
) -> UOp:
    """Applies rules until none fits: to sources before their users, or without `bottom_up`, to users first.

    `done` maps nodes to their final forms. Pass the same one again to share work between calls with the same rules.
    """
    done = {} if done is None else done
    if tracker := TRACKER.get():
        run = functools.partial(_rewrite, root, matcher, ctx, done, bottom_up)
        return tracker.rewrite(root, done, sys._getframe(1), run)
    return _rewrite(root, matcher, ctx, done, bottom_up, None)


def _rewrite(
    root: UOp, matcher: PatternMatcher, ctx: Any, done: dict[UOp, UOp], bottom_up: bool, report: Report | None
) -> UOp:
    # Each entry is a node, and those that it has been rewritten from, which share its final form.
    stack: list[tuple[UOp, tuple[UOp, ...]]] = [(root, ())]
    rewriting: set[UOp] = set()
    declined: set[UOp] = set()  # on the way down
    while stack:
        node, earlier = stack[-1]
        if (final := done.get(node)) is None:
            if not bottom_up and node not in declined:
                if (changed := matcher.rewrite(node, ctx, report)) is None:
                    declined.add(node)
                    continue
            elif waiting := [(source, ()) for source in node.src if source not in done]:
                stack.extend(reversed(waiting))
                continue
            elif (changed := node.with_src(tuple([done[source] for source in node.src]))) is node:
                changed = matcher.rewrite(node, ctx, report) if bottom_up else None
            if changed is not None:
                if node in rewriting or len(earlier) > _MAX_STEPS:
                    raise RecursionError(f"the rules never stop rewriting {node!r}")
                rewriting.add(node)
                stack[-1] = changed, (*earlier, node)
                continue
            final = done[node] = node
        for original in earlier:
            done[original] = final
        stack.pop()
    return done[root]
