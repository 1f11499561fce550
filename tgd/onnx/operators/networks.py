"""Matrix products and normalisations. Statistics are taken in at least float32, whatever `stash_type` says."""

from __future__ import annotations

from typing import Literal

from tgd.client.tensor import Tensor
from tgd.onnx.operators.elementwise import widened
from tgd.onnx.operators.registry import ONE_OUTPUT, Call, operator
from tgd.onnx.operators.shapes import axis_of

operator("MatMul")(lambda a, b: a @ b)
operator("Einsum")(lambda *operands, equation: Tensor.einsum(equation, *operands))


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    rows = a.transpose(-1, -2) if transA and a.ndim > 1 else a
    result = widened(rows) @ widened(b.T if transB else b)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta:
        result = result + (widened(c) if beta == 1 else widened(c) * beta).expand(result.shape)
    return result.cast(a.dtype)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return widened(values).reshape(-1, *[1] * (x.ndim - 2))


@operator("BatchNormalization", ONE_OUTPUT)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> Tensor:
    """It folds into a product and a sum, whose factors are precomputed, in the kernel that makes `x`."""
    factor = _by_channel(scale, x) * (_by_channel(variance, x) + epsilon).rsqrt()
    return (x * factor + (_by_channel(bias, x) - _by_channel(mean, x) * factor)).cast(x.dtype)


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    normalized = widened(x).layernorm(range(2, x.ndim), epsilon)
    return (normalized * _by_channel(scale, x) + _by_channel(bias, x)).cast(x.dtype)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, call: Call, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if call.opset < 21:  # when they were given for each group, not for each channel
        scale, bias = (part.repeat_interleave(int(x.shape[1]) // num_groups) for part in (scale, bias))
    normalized = widened(x).reshape(x.shape[0], num_groups, -1).layernorm(-1, epsilon).reshape(x.shape)
    return (normalized * _by_channel(scale, x) + _by_channel(bias, x)).cast(x.dtype)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    axes, exact = range(axis_of(axis, x.ndim), x.ndim), widened(x)
    mean = exact.mean(axes, keepdim=True)
    factor = ((exact - mean).square().mean(axes, keepdim=True) + epsilon).rsqrt()
    scaled = ((exact - mean) * factor).cast(x.dtype) * scale
    return scaled if bias is None else scaled + bias, mean.float(), factor.float()


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return x.rmsnorm(range(axis_of(axis, x.ndim), x.ndim), epsilon).cast(scale.dtype) * scale


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = widened(x).abs().sum(axis, keepdim=True) if p == 1 else widened(x).norm(2, axis, keepdim=True)
    return norm.eq(0).where(0, x / norm).cast(x.dtype)


@operator("LRN")
def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = widened(x).square().movedim(1, -1).pad(((size - 1) // 2, size // 2)).unfold(-1, size, 1)
    return (x / (bias + alpha * squares.mean(-1).movedim(-1, 1)) ** beta).cast(x.dtype)
