"""The fused operators that PyTorch's layers call on any device that is not a CPU. Here the compiler does the fusing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional

from tgd.torch.operators.table import aten, composes, replaces


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@replaces("_thnn_fused_lstm_cell")
def _lstm_cell(of_input: Tensor, of_state: Tensor, cell: Tensor, input_bias: Any = None, state_bias: Any = None) -> Any:
    gates = _biased(of_input, input_bias) + _biased(of_state, state_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


@replaces("_thnn_fused_gru_cell")
def _gru_cell(of_input: Tensor, of_state: Tensor, state: Tensor, input_bias: Any = None, state_bias: Any = None) -> Any:
    new, old = _biased(of_input, input_bias).chunk(3, 1), _biased(of_state, state_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (state - candidate), candidate


@replaces("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
    norm = torch.norm_except_dim(direction, 2, axis)
    return direction * (length / norm), norm


@composes("_weight_norm_interface_backward")
def _weight_norm_backward(gradient: Tensor, direction: Tensor, length: Tensor, norm: Tensor, axis: int) -> Any:
    """For a graph that was compiled for the CPU."""
    unit = direction / norm
    along = (gradient * unit).sum_to_size(norm.shape)
    return ((gradient - unit * along) * (length / norm)).to(direction.dtype), along.to(length.dtype)


@composes("native_batch_norm")
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, is_training: bool, *rest: Any) -> Any:
    """As on the CPU, it saves no statistics unless it has computed them."""
    result, *saved = decomposition_table[aten.native_batch_norm.default](
        x, weight, bias, mean, variance, is_training, *rest
    )
    return result, *(each if is_training else each.new_empty(0) for each in saved)


composes("_native_batch_norm_legit.default")(_batch_norm)


@composes("rrelu_with_noise.default")
def _random_leak(x: Tensor, noise: Tensor, low: Any = 1 / 8, high: Any = 1 / 3, is_training: bool = False) -> Tensor:
    if not is_training:
        return functional.leaky_relu(x, (low + high) / 2)
    return x * noise.copy_(torch.where(x > 0, 1, torch.empty_like(x).uniform_(low, high)))


@composes("_native_multi_head_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    query, key, value = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = query @ key.mT * (width // heads) ** -0.5
    if mask is not None:  # of type 1, it marks each sequence's padding
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if averages_weights else weights) if needs_weights else None


@composes("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    projections, (uses_gelu, norms_first, epsilon) = args[:4], args[4:7]
    first_norm, second_norm, up, down = (args[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type = (*args[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return functional.linear((functional.gelu if uses_gelu else functional.relu)(functional.linear(x, *up)), *down)

    for part, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + part(functional.layer_norm(x, (width,), *norm, epsilon))
        else:
            x = functional.layer_norm(x + part(x), (width,), *norm, epsilon)
    return x


# Told this, `TransformerEncoder` keeps its padding and makes no nested tensor.
composes("_nested_tensor_from_mask_left_aligned")(lambda x, mask: False)


@composes("_trilinear")
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    product = None
    for factor, new_axes in zip((a, b, c), axes):
        for axis in sorted(new_axes):
            factor = factor.unsqueeze(axis)
        product = factor if product is None else product * factor
    assert product is not None
    return product.sum(axes[3]) if axes[3] else product


@replaces("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *given: Any) -> tuple[Tensor, ...]:
    defaults: tuple[Any, ...] = False, 0, False, None, False, -1
    by_frequency, mode, _, weights, has_last_offset, padding = (*given, *defaults[len(given) :])
    count, places = len(offsets) - has_last_offset, torch.arange(len(indices), device=table.device)
    bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    bags = torch.where(indices == padding, count, bags)  # one more bag takes what is left out
    rows = torch.embedding(table, indices, padding, by_frequency)
    rows = rows if weights is None else rows * weights[:, None]
    reduce = ("sum", "mean", "amax")[mode]
    result = table.new_zeros(count + 1, table.shape[1])
    result = result.scatter_reduce(0, bags[:, None].expand_as(rows), rows, reduce, include_self=False)[:count]
    sizes = offsets.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags, dtype=offsets.dtype))[:count]
    return result, bags, sizes, sizes


@composes("embedding_renorm_.default")
def _limit_rows(table: Tensor, indices: Tensor, limit: float, p: float) -> Tensor:
    rows = table[indices]
    norms = torch.linalg.vector_norm(rows, p, -1, keepdim=True)
    return table.index_put_((indices,), torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows))


@replaces("_pdist_forward")
def _pairwise_distances(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)
