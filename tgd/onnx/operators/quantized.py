"""Linear quantisation, and products of 8-bit integers."""

from __future__ import annotations

from typing import Any

from tgd.client.tensor import Tensor
from tgd.onnx.operators.registry import operator
from tgd.onnx.operators.shapes import axis_of
from tgd.onnx.operators.spatial import conv
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, which is for all of `x`, for each slice along an axis, or for each block along it."""
    if parameter.numel() == 1:
        return parameter.reshape()
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis_of(axis, x.ndim))) if parameter.ndim == 1 else parameter


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.int() if zero is None else x.int() - _spread(zero, x, axis, block_size).int()


def _saturated(x: Tensor, zero: Tensor | int, dtype: DType) -> Tensor:
    return (x.float().round() + zero).clip(dtype.min, dtype.max).cast(dtype)


@operator("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Tensor:
    exact = precision or scale.dtype
    ratios = x.cast(exact) / _spread(scale, x, axis, block_size).cast(exact)
    if zero is None:
        return _saturated(ratios, 0, output_dtype or dtypes.uint8)
    return _saturated(ratios, _spread(zero, x, axis, block_size), zero.dtype)


@operator("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    values = _centred(x, zero, axis, block_size).float() * _spread(scale, x, axis, block_size).float()
    return values.cast(output_dtype or scale.dtype)


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    rows = _centred(a, a_zero, -2)
    if b_zero is None or b.ndim == 1:
        return rows @ _centred(b, b_zero, -1)
    # Centred, a weight would be precomputed at four times its size.
    return rows @ b - rows.sum(-1, keepdim=True, dtype=dtypes.int32) * _spread(b_zero, b, -1).int()


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    factor = _spread(a_scale, a, -2).float() * _spread(b_scale, b, -1).float() / _spread(scale, sums, -2).float()
    return _saturated(sums * factor, _spread(zero, sums, -2), zero.dtype)


@operator("ConvInteger")
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **window: Any
) -> Tensor:
    return conv(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **window)


@operator("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = conv(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), bias, **window)
    factor = x_scale.reshape() * _spread(weight_scale, sums, 1) / scale.reshape()
    return _saturated(sums * factor, zero.reshape(), zero.dtype)
