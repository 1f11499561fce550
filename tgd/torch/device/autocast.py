"""`torch.autocast("tgd")`: products run in 16 bits, and what needs range or precision in float32."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tgd.torch.device.frames import unseen_by_dynamo
from tgd.torch.lazy.types import NAME
from tgd.torch.operators.table import Operator, aten

_KEY = "AutocastPrivateUse1"
_IN_HALF = (
    "addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "convolution einsum linear matmul mm mv prelu scaled_dot_product_attention lstm_cell gru_cell rnn_tanh_cell "
    "rnn_relu_cell"
)
_IN_FLOAT32 = (
    "binary_cross_entropy binary_cross_entropy_with_logits cdist cosine_embedding_loss cosine_similarity "
    "cross_entropy_loss cumprod cumsum exp expm1 group_norm huber_loss kl_div l1_loss layer_norm linalg_vector_norm "
    "log log10 log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss nll_loss nll_loss2d pow prod reciprocal "
    "rsqrt smooth_l1_loss softmax softplus sum triplet_margin_loss"
)
_WITHOUT_AUTOCAST = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))


@unseen_by_dynamo
def _cast_and_run(op: Operator, dtype: torch.dtype | None, *args: Any, **kwargs: Any) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        is_cast = tensor.device.type == NAME and tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if is_cast else tensor

    with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _functional(names: str) -> Iterator[Operator]:
    for packet in (getattr(aten, name) for name in names.split()):
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable:
                yield op


def register() -> list[torch.library.Library]:
    """The registrations last as long as the libraries."""
    library, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, dtype in ((_IN_HALF, None), (_IN_FLOAT32, torch.float32)):
        for op in _functional(names):
            library.impl(op, functools.partial(_cast_and_run, op, dtype), _KEY)
    return [library, fallback]
