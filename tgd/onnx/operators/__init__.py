"""The operators that tgd runs. Importing a module here registers its own."""

from tgd.onnx.operators import (  # noqa: F401
    control,
    elementwise,
    indexing,
    networks,
    quantized,
    recurrent,
    reductions,
    sampling,
    shapes,
    spatial,
)
from tgd.onnx.operators.registry import NEWEST, OLDEST, OPERATORS, Body, Call, Operator, Where, find_operator

__all__ = ["ARITHMETIC", "NEWEST", "OLDEST", "OPERATORS", "Body", "Call", "Operator", "Where", "find_operator"]

# Exporters work shapes out with these, beside those that only rearrange. They run on the client if it knows the inputs.
_ARITHMETIC = """Abs Add And Cast Ceil Clip CumSum Div Equal Floor Greater GreaterOrEqual Less LessOrEqual Max Min
Mod Mul Neg Not Or Pow Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Round ScatterElements ScatterND
Sign Sqrt Sub Where"""
ARITHMETIC = frozenset(_ARITHMETIC.split())

# The standard defines these by other operators.
_FUNCTIONS = """AffineGrid Attention BlackmanWindow CausalConvWithState CenterCropPad DynamicQuantizeLinear GeGLU
GroupedMatMul HammingWindow HannWindow LinearAttention MeanVarianceNormalization NegativeLogLikelihoodLoss Pack
RotaryEmbedding Shrink SoftmaxCrossEntropyLoss SwiGLU Unpack"""
OPERATORS |= {name: Operator(Where.FUNCTION) for name in _FUNCTIONS.split()}

# The shapes of these operators' results depend on their inputs' values.
_READING = "MelWeightMatrix NonMaxSuppression NonZero Unique"
OPERATORS |= {name: Operator(Where.CLIENT) for name in _READING.split()}
