"""Recognises a kernel that only moves one run of elements, which needs no compiling."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tgd.compiler.affine import Linear
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import static_extent


class PlainCopy(NamedTuple):
    position: int  # of the PARAM that is read. The others are in bytes
    target: int
    source: int
    size: int


def as_plain_copy(ast: UOp, values: Mapping[str, int]) -> PlainCopy | None:
    """What the kernel comes to, if all that it does is move one run of elements between known places."""
    store, *axes = ast.src[0].src if ast.src[0].op is Op.END else ast.src
    load = store.src[2]
    if load.op is not Op.LOAD or len(load.src) > 2 or load.src[0] is store.src[0]:
        return None
    count, steps = 1, {}
    for axis in reversed(axes):
        steps[axis] = count
        count *= static_extent(axis) or 0
    starts = []
    for access in (store, load):
        form = Linear.of(access.src[1])
        known = {atom: f for atom, f in form.terms.items() if atom.op is Op.VARIABLE and atom.arg.name in values}
        if not count or form.terms != steps | known:
            return None
        starts.append(form.constant + sum(values[atom.arg.name] * factor for atom, factor in known.items()))
    return PlainCopy(load.src[0].arg.position, *(elements * load.dtype.itemsize for elements in (*starts, count)))
