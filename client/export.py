"""A computation's kernels as CUDA C, to read or to build elsewhere."""

from __future__ import annotations

import msgspec

from tgd.client.lazy.realize import schedules
from tgd.client.tensor import Tensor
from tgd.compiler.ir.ops import Op
from tgd.compiler.kernel.pipeline import Compiled, compile_kernel
from tgd.compiler.render.printer import Function, program_source
from tgd.runtime.devices import CUDA_C, DeviceInfo, Target
from tgd.runtime.expr import Apply, Expr, Var

# What every CUDA device allows.
_NVIDIA = DeviceInfo(
    name="a CUDA device",
    kind="gpu",
    driver="",
    formats=(),
    memory_total=0,
    max_allocation=0,
    alignment=256,
    compute_units=64,
    vector_width=1,
    max_work_group=1024,
    max_work_items=(1024, 1024, 64),
    local_memory=48 << 10,
    max_argument_bytes=4096,
    has_float64=True,
    native=Target(CUDA_C, "", (), lanes=1, registers=255, cache=48 << 10),
)


def export_cuda(*tensors: Tensor, compute_capability: int = 0) -> str:
    """The source of the kernels that realizing the tensors would run, each under a comment with its launch sizes.

    Given a `compute_capability`, such as 80, matrix products use that GPU's tensor cores.
    """
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise TypeError("export_cuda takes tensors")
    info = msgspec.structs.replace(_NVIDIA, compute_capability=compute_capability)
    found = schedules([tensor._node for tensor in tensors])
    kernels = dict.fromkeys(ast for schedule in found for ast in schedule.kernels.values())
    return program_source(_with_launch(compile_kernel(ast, info)) for ast in kernels)


def _with_launch(kernel: Compiled) -> Function:
    names = {node.to_expr(): f"arg{at}" for at, (node, _) in enumerate(kernel.parameters) if node.op is Op.VARIABLE}
    sizes = zip(kernel.global_size, kernel.local_size)
    grid = ", ".join(
        str(total // n) if isinstance(total, int) else f"{_spell(total, names)} / {n}" for total, n in sizes
    )
    comment = f"// <<<dim3({grid}), dim3({', '.join(map(str, kernel.local_size))})>>>"
    return kernel.function._replace(source=f"{comment}\n{kernel.function.source}")


def _spell(size: Expr, names: dict[Expr, str]) -> str:
    if not isinstance(size, Apply):
        return names[size] if isinstance(size, Var) else str(size)
    left, sign, right = _spell(size.left, names), size.operator.replace("//", "/"), _spell(size.right, names)
    return f"{sign}({left}, {right})" if sign.isalpha() else f"({left} {sign} {right})"
