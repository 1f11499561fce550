"""Picks options for a kernel from its strides and the device's limits."""

from tgd.compiler.heuristics import cpu, gpu
from tgd.compiler.heuristics.builder import OptsBuilder
from tgd.compiler.ir.ops import AxisType, Opt
from tgd.compiler.ir.uop import UOp
from tgd.runtime.devices import DeviceInfo


def choose_opts(loops: UOp, info: DeviceInfo) -> list[Opt]:
    builder = OptsBuilder(loops, info)
    # A kernel that has a shape of its own is run as it was written.
    if not builder.analysis.scratches and not builder.analysis.of_type(
        AxisType.LOCAL, AxisType.UPCAST, AxisType.UNROLL
    ):
        (cpu if info.kind == "cpu" else gpu).shape(builder)
    return builder.opts
