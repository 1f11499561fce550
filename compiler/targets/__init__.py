"""The language that each Target's kernels are printed in."""

from tgd.compiler.targets.c import C
from tgd.compiler.targets.cuda import CUDA
from tgd.compiler.targets.opencl import OPENCL

__all__ = ["DIALECTS", "OPENCL"]

DIALECTS = {dialect.format: dialect for dialect in (C, CUDA, OPENCL)}
