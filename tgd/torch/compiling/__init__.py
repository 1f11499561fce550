"""`torch.compile(model, backend="tgd")`. PyTorch finds `backend` through an entry point."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy

from tgd.torch.compiling.calls import CompiledGraph
from tgd.torch.operators import LOWERINGS
from tgd.torch.operators.table import Operator, named

_MORE_DECOMPOSED = (
    "native_layer_norm native_group_norm_backward native_batch_norm native_batch_norm_backward "
    "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training _native_batch_norm_legit.no_stats "
    "_native_batch_norm_legit.default _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward "
    "elu hardtanh leaky_relu embedding_dense_backward linalg_vector_norm"
)


def backend(module: torch.fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
    if settings:
        raise ValueError(f'the backend "tgd" has no {" and no ".join(settings)}: leave that out of torch.compile')
    compile = aot_autograd(
        inference_compiler=functools.partial(_forward, is_for_inference=True),
        fw_compiler=_forward,
        bw_compiler=lambda graph, _: CompiledGraph(graph),
        decompositions=_decompositions(),
        partition_fn=_partition,
    )
    with sdpa_kernel(SDPBackend.MATH):  # rather than the CPU's own fused kernel
        return compile(module, examples)


def _partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint keeps its random numbers, since PyTorch can draw them again only on its own devices."""
    for node in joint.graph.nodes:
        op = node.args[0].target if node.target is operator.getitem else node.target
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def _forward(graph: torch.fx.GraphModule, examples: object, is_for_inference: bool = False) -> CompiledGraph:
    known = torch._guards.TracingContext.get().fw_metadata
    weights = frozenset(known.static_input_indices)
    if not is_for_inference:
        return CompiledGraph(graph, weights, saved_from=known.num_forward)
    return CompiledGraph(graph, weights, fixed=frozenset(at for at in weights if not known.input_info[at].mutates_data))


@functools.cache
def _decompositions() -> dict[Operator, Callable[..., Any]]:
    """They leave a graph of operators that have lowerings, which is what sizes that vary need."""
    more = {op: decomposition_table[op] for op in named(_MORE_DECOMPOSED) if op in decomposition_table}
    return {
        op: function
        for op, function in (more | dict(core_aten_decompositions().items())).items()
        if op not in LOWERINGS
    }
