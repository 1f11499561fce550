"""The passes that a kernel goes through, from plain loops to a function and its launch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tgd.compiler.ir.ops import AxisType, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.estimates import estimate
from tgd.compiler.kernel.expand import expand
from tgd.compiler.kernel.heuristics import choose_opts
from tgd.compiler.kernel.launch import check_grid, fit_grid, grid_of
from tgd.compiler.kernel.options import apply_opt
from tgd.compiler.kernel.ranges import tidy_ranges
from tgd.compiler.kernel.survey import Survey, extent, static_extent
from tgd.compiler.kernel.types import LOWER_TYPES
from tgd.compiler.linear import Linear
from tgd.compiler.render.opencl import Function, render
from tgd.compiler.rewrite import graph_rewrite
from tgd.runtime import dtypes
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import CompileError
from tgd.runtime.expr import Expr
from tgd.runtime.items import Estimates


class Compiled(NamedTuple):
    function: Function
    global_size: tuple[Expr, ...]
    local_size: tuple[int, ...]
    estimates: Estimates


class PlainCopy(NamedTuple):
    """In bytes."""

    target: int
    source: int
    size: int


def passes(ast: UOp, info: DeviceInfo) -> Iterator[tuple[str, UOp]]:
    """The kernel after each pass, with the name of the form that it then has."""
    yield "loops", (ast := tidy_ranges(ast))
    for opt in choose_opts(ast, info) if ast.arg.opts is None else ast.arg.opts:
        ast = apply_opt(ast, opt)
    yield "tiled", (ast := fit_grid(ast))
    yield "expanded", (ast := expand(ast))
    yield "lowered", graph_rewrite(ast, LOWER_TYPES)


def compile_kernel(ast: UOp, info: DeviceInfo) -> Compiled:
    forms = dict(passes(ast, info))
    if not info.has_float64 and any(node.dtype is dtypes.float64 for node in Survey(ast).nodes):
        raise CompileError(f"{info.name} has no float64: cast to float32 before the tensor is made")
    grid = grid_of(forms["tiled"])
    check_grid(grid, info)
    function = render(forms["lowered"], ast.arg.name or _name(forms["loops"]))
    global_size = tuple(size.to_expr() for size in grid.global_size)
    return Compiled(function, global_size, grid.local_size, estimate(forms["loops"]))


def _name(ast: UOp) -> str:
    survey = Survey(ast)
    kind = "map" if not survey.of_type(AxisType.REDUCE) else "rows" if survey.of_type(AxisType.LOOP) else "reduce"
    return "_".join([kind, *(f"{'' if static_extent(axis) else 'n'}{extent(axis).hi}" for axis in survey.axes)])


def as_plain_copy(ast: UOp, values: Mapping[str, int]) -> PlainCopy | None:
    """What the kernel comes to, if all that it does is move one run of elements between known places."""
    store, *axes = ast.src[0].src if ast.src[0].op is Op.END else ast.src
    load = store.src[2]
    if load.op is not Op.LOAD or len(load.src) > 2:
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
    return PlainCopy(*(elements * load.dtype.itemsize for elements in (*starts, count)))
