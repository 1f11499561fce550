"""Has a kernel take as images the buffers that it only reads, or only writes, in whole pixels of four float32."""

from __future__ import annotations

from tgd.compiler.ir.ops import VOID, Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import KernelAnalysis, is_aligned, size_in_bytes
from tgd.compiler.kernel.passes.expand import lanes_from
from tgd.compiler.kernel.ranges import rebuild
from tgd.compiler.simplify import simplify
from tgd.runtime import dtypes
from tgd.runtime.devices import IMAGE_WIDTH, PIXEL, DeviceInfo

_MAX_IMAGES = 8  # OpenCL promises that a kernel can write this many


def use_images(ast: UOp, info: DeviceInfo) -> UOp:
    analysis = KernelAnalysis(ast)

    def suits(param: UOp) -> bool:
        users = [node for node in analysis.nodes if param in node.src]
        return (
            param.dtype is dtypes.float32
            and size_in_bytes(param) <= info.max_image_rows * IMAGE_WIDTH * PIXEL
            and {user.op for user in users} in ({Op.LOAD}, {Op.STORE})
            and all(user.arg >= 4 and is_aligned(user) for user in users)
        )

    params = [node for node in analysis.nodes if node.op is Op.PARAM and suits(node)][:_MAX_IMAGES]

    def change(original: UOp, node: UOp) -> UOp:
        if original in params:
            return UOp(Op.PARAM, node.dtype, (), node.arg._replace(is_image=True))
        if not original.src or original.src[0] not in params:
            return node
        image, index, *rest = node.src
        pixels = [(index // 4 + number, 4 * number) for number in range(node.arg // 4)]
        if node.op is Op.STORE:
            stores = (UOp(Op.STORE, VOID, (image, at, lanes_from(rest[0], n, 4), *rest[1:]), 4) for at, n in pixels)
            return UOp(Op.GROUP, VOID, tuple(stores))
        loads = [UOp(Op.LOAD, node.dtype, (image, at, *rest), 4) for at, _ in pixels]
        lanes = tuple(lanes_from(load, lane, 1) for load in loads for lane in range(4))
        return UOp(Op.VECTOR, node.dtype, lanes) if loads[1:] else loads[0]

    return simplify(rebuild(analysis.nodes, change))
