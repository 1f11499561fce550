"""The passes that a kernel goes through, from plain loops to a function and its launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tgd.compiler.heuristics import choose_opts
from tgd.compiler.heuristics.builder import is_native
from tgd.compiler.ir.ops import AxisType, KernelInfo, Opt
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import SCRATCH_ALIGNMENT, KernelAnalysis, extent, static_extent
from tgd.compiler.kernel.estimates import estimate
from tgd.compiler.kernel.groups import lower_groups
from tgd.compiler.kernel.launch import check_limits, fit_grid, grid_of
from tgd.compiler.kernel.matmuls import describe_matmul
from tgd.compiler.kernel.options import apply_opt
from tgd.compiler.kernel.passes.devectorize import SCALARS
from tgd.compiler.kernel.passes.expand import expand
from tgd.compiler.kernel.passes.images import use_images
from tgd.compiler.kernel.passes.legalize import LOWER_TYPES
from tgd.compiler.kernel.passes.register_transposes import load_by_squares
from tgd.compiler.kernel.passes.row_cache import keep_summed_row
from tgd.compiler.kernel.passes.staging import stage_operands
from tgd.compiler.kernel.ranges import tidy_ranges
from tgd.compiler.render.printer import Function, Parameter, parameters_of, program_source, render
from tgd.compiler.rewrite import graph_rewrite
from tgd.compiler.targets import DIALECTS, OPENCL
from tgd.compiler.tracking import note_kernel, track_rewrites
from tgd.runtime import dtypes
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import CompileError
from tgd.runtime.expr import Expr
from tgd.runtime.items import Estimates


class Compiled(NamedTuple):
    function: Function
    parameters: list[Parameter]
    global_size: tuple[Expr, ...]
    local_size: tuple[int, ...]
    estimates: Estimates
    opts: tuple[Opt, ...]


def passes(loops: UOp, info: DeviceInfo, opts: Sequence[Opt]) -> Iterator[tuple[str, UOp]]:
    """A kernel from `tidy_ranges` after each further pass, with the name of the form that it then has."""
    ast = keep_summed_row(loops, opts) if is_native(info) else loops
    for opt in opts:
        ast = apply_opt(ast, opt, info)
    ast = stage_operands(load_by_squares(ast) if is_native(info) else ast, info.target)
    yield "tiled", (ast := fit_grid(ast, info))
    ast = lower_groups(expand(ast), info.target)
    yield "expanded", (ast := use_images(ast, info) if info.max_image_rows else ast)
    yield "lowered", graph_rewrite(ast, LOWER_TYPES)


@track_rewrites
def compile_kernel(ast: UOp, info: DeviceInfo, opts: Sequence[Opt] | None = None) -> Compiled:
    """With the options that the kernel comes with, or else with `opts`, or else with those of the heuristics.

    It uses all that `info` offers, tensor cores and images too. What its Target's language lacks goes to OpenCL C.
    """
    loops = tidy_ranges(ast)
    parameters = parameters_of(loops)
    if not info.has_float64 and any(node.dtype is dtypes.float64 for node in KernelAnalysis(loops).nodes):
        raise CompileError(f"{info.name} has no float64: cast to float32 before the tensor is made")
    if 8 * len(parameters) > info.max_argument_bytes:
        raise CompileError(f"{info.name} takes {info.max_argument_bytes // 8} arguments, not {len(parameters)}")
    name = ast.arg.name or _name(loops)
    if ast.arg == KernelInfo() and opts is None and (product := describe_matmul(loops, name, parameters, info)):
        note_kernel(product.name, product.source, {"loops": loops}, ())
        return Compiled(product, parameters, (1,), (1,), estimate(loops), ())
    opts = ast.arg.opts if ast.arg.opts is not None else choose_opts(loops, info) if opts is None else opts
    forms = dict(passes(loops, info, opts))
    check_limits(forms["expanded"], info)
    grid, dialect = grid_of(forms["expanded"]), DIALECTS.get(info.target.format, OPENCL)
    dialect = OPENCL if grid.items and not dialect.barrier else dialect
    lowered = forms["lowered"] if dialect.computes_on_vectors else graph_rewrite(forms["lowered"], SCALARS)
    lowered = graph_rewrite(lowered, dialect.rules, info.target)
    # A CPU's loads are as fast at any address.
    alignment = min(info.alignment, SCRATCH_ALIGNMENT) if info.kind == "gpu" else 0
    function = render(lowered, name, parameters, dialect, info.target, alignment)
    note_kernel(function.name, program_source([function]), {"loops": loops, **forms}, opts)
    global_size = tuple(size.to_expr() for size in grid.global_size)
    return Compiled(function, parameters, global_size, grid.local_size, estimate(loops), tuple(opts))


def _name(ast: UOp) -> str:
    analysis = KernelAnalysis(ast)
    kind = "map" if not analysis.of_type(AxisType.REDUCE) else "rows" if analysis.of_type(AxisType.LOOP) else "reduce"
    return "_".join([kind, *(f"{'' if static_extent(axis) else 'n'}{extent(axis).hi}" for axis in analysis.axes)])
