"""An index as a sum of multiples of atoms, plus a constant: the form in which indices are compared and simplified."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable

from msgspec import Struct

from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp, as_index, toposort


class Linear(Struct, frozen=True):
    terms: dict[UOp, int]
    constant: int = 0

    @staticmethod
    def of(index: UOp) -> Linear:
        terms: dict[UOp, int] = {}
        constant = 0
        stack = [(index, 1)]
        while stack:
            node, factor = stack.pop()
            if node.op is Op.CONST:
                constant += factor * node.arg
            elif node.op is Op.ADD:
                stack += [(source, factor) for source in node.src]
            elif node.op is Op.MUL and Op.CONST in (node.src[0].op, node.src[1].op):
                other, number = node.src if node.src[1].op is Op.CONST else node.src[::-1]
                stack.append((other, factor * number.arg))
            else:
                terms[node] = terms.get(node, 0) + factor
        return Linear({atom: factor for atom, factor in terms.items() if factor}, constant)

    def build(self) -> UOp:
        """The one graph that stands for this sum: largest factors first, and the constant last."""
        atoms = list(self.terms)
        if len(atoms) > 1:
            atoms.sort(key=lambda atom: (-abs(self.terms[atom]), fingerprint(atom)))
        parts = [atom if self.terms[atom] == 1 else atom * self.terms[atom] for atom in atoms]
        if self.constant or not parts:
            parts.append(as_index(self.constant))
        return functools.reduce(UOp.__add__, parts)

    @property
    def lo(self) -> int:
        return self.constant + sum(f * (atom.lo if f > 0 else atom.hi) for atom, f in self.terms.items())

    @property
    def hi(self) -> int:
        return self.constant + sum(f * (atom.hi if f > 0 else atom.lo) for atom, f in self.terms.items())

    def select(self, keep: Callable[[int], bool]) -> Linear:
        """The terms whose factors pass, without the constant."""
        return Linear({atom: factor for atom, factor in self.terms.items() if keep(factor)})

    def split(self, divisor: int) -> tuple[Linear, Linear]:
        """A quotient and a rest, such that this is quotient * divisor + rest."""
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = {atom: factor for atom, factor in self.terms.items() if factor % divisor}
        # The constant is shared out so that the rest starts in [0, divisor).
        carried = Linear(rest, self.constant).lo // divisor
        return Linear(whole, carried), Linear(rest, self.constant - carried * divisor)


def stride(index: UOp, axis: UOp) -> int | None:
    """How far an index moves with each step of a range, or None if that varies."""
    if axis not in index.ranges:
        return 0
    terms = Linear.of(index).terms
    return None if any(atom is not axis and axis in atom.ranges for atom in terms) else terms.get(axis, 0)


@functools.lru_cache(maxsize=4096)
def fingerprint(node: UOp) -> int:
    """A hash that is the same in every process, so that equal kernels get equal source and drivers' caches hit."""
    hashes: dict[UOp, int] = {}
    for part in toposort([node]):
        text = f"{part.op.name} {part.dtype} {part.arg!r} {[hashes[source] for source in part.src]}"
        hashes[part] = zlib.crc32(text.encode())
    return hashes[node]
