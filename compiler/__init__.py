"""The compiler: a graph of tensor operations in, ExecItems out. It touches no socket and no device."""

from tgd.compiler.ir.ops import AxisType, KernelInfo, Op, Opt, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.compiler.rewrite import PatternMatcher, UPat, graph_rewrite
from tgd.compiler.sizes import Variable
from tgd.compiler.tracking import track_rewrites

__all__ = [
    "AxisType",
    "KernelInfo",
    "Op",
    "Opt",
    "OptOps",
    "PatternMatcher",
    "UOp",
    "UPat",
    "Variable",
    "graph_rewrite",
    "track_rewrites",
]
