"""Gives a model's linear layers adapters to train."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from numbers import Integral, Real

import msgspec

from tgd.client.tensor import Tensor
from tgd.models.decoder import AdapterNotes, Decoder
from tgd.models.finetuning.peft_config import ALL_LINEAR, AdapterConfig, is_named
from tgd.models.finetuning.peft_names import modules_of, peft_name
from tgd.models.layers.linear import Projection
from tgd.models.layers.low_rank import LowRank
from tgd.models.weights import place
from tgd.nn.state import get_parameters


def add_lora(
    model: Decoder,
    rank: int = 8,
    alpha: float = 16,
    targets: Iterable[str] | str | None = None,
    *,
    dropout: float = 0.0,
) -> list[Tensor]:
    """Freezes the model's weights, adds a LoRA adapter to it, and returns the adapter's tensors, for an optimizer.

    A targeted layer with weights W computes `x @ W.T + alpha / rank * x @ A.T @ B.T`, where A has `rank` rows. B starts
    at zero, so the model's output is unchanged until it is trained. A and B are float32, on the devices of their layer.

    `targets` lists layers by the last parts of their names in transformers, such as `q_proj` or `0.mlp.up_proj`. A
    string is one such name, or a regular expression for whole names. The default is every linear layer of the blocks.
    `dropout` is the share of an adapter's inputs that are zeroed under `Tensor.train()`.
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"add_lora takes a model from tgd.models.load, not a {type(model).__name__}")
    if not isinstance(rank, Integral) or rank < 1:
        raise ValueError(f"the rank is a whole number, 1 or more, not {rank!r}")
    if not isinstance(alpha, Real) or not 0 < alpha < math.inf:
        raise ValueError(f"alpha is a positive number, not {alpha!r}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is a probability from 0 up to 1, not {dropout!r}")
    if model.adapter_notes:
        raise ValueError("the model has an adapter already: train that one, or merge it with tgd.models.save and load")
    layers, rank, terms = _chosen(model, targets), int(rank), []
    for layer in layers:
        device, bound = model.first_device, 1 / math.sqrt(layer.inputs)
        a = Tensor.uniform(rank, layer.inputs, low=-bound, high=bound, device=device)
        b = Tensor.zeros(layer.outputs, rank, device=device)
        terms.append(low_rank_for(model, layer, a, b, alpha / rank, dropout))
    Tensor.realize(*(parameters := get_parameters(terms)))  # the model is as it was if they do not fit
    config = AdapterConfig(
        "LORA",
        "CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else float(alpha),
        lora_dropout=float(dropout),
        rank_pattern={},
        alpha_pattern={},
        use_rslora=False,
        target_modules=_target_modules(model, layers),
    )
    settings = msgspec.structs.asdict(config) | {"fan_in_fan_out": layers[0].is_transposed}
    attach(model, dict(zip(layers, terms)), AdapterNotes(settings, {}))
    return [parameter.requires_grad_() for parameter in parameters]


def low_rank_for(model: Decoder, layer: Projection, a: Tensor, b: Tensor, scale: float, dropout: float) -> LowRank:
    """With each matrix where the layer's weights are, and split as they are."""
    home = next(iter(get_parameters(layer)), model.head).device
    axis = layer.axis if home == layer.device else None
    a, b = place(a, home, 1 if axis == 1 else None, layer.unit), place(b, home, 0 if axis == 0 else None, layer.unit)
    return LowRank(a, b, scale, dropout)


def attach(model: Decoder, terms: dict[Projection, LowRank], notes: AdapterNotes) -> None:
    for weight in get_parameters(model):
        if weight.requires_grad is not False:
            weight.requires_grad_(False).grad = None
    for layer, term in terms.items():
        layer.adapter = term
    model.adapter_notes = notes


def adaptable(model: Decoder) -> dict[str, Projection]:
    """The layers that can take an adapter, by their names in PEFT."""
    return {peft_name(model, name): layer for name, layer in model.linears().items() if not layer.is_router}


def _chosen(model: Decoder, targets: Iterable[str] | str | None) -> list[Projection]:
    layers = adaptable(model)
    if targets is None or targets == ALL_LINEAR:
        return [layer for name, layer in layers.items() if name != "lm_head"]
    if isinstance(targets, str):
        choices: list[list[str] | str] = [[targets] if re.fullmatch(r"[\w.]+", targets) else targets]
    elif not (choices := [[target] for target in targets]):
        raise ValueError("targets is empty: name some layers, such as q_proj, or leave it out for all of them")
    modules, found = modules_of(model), set()
    offered = ", ".join(_short_names(layers, modules - layers.keys()))
    for choice in choices:
        shown = repr(choice if isinstance(choice, str) else choice[0])
        try:
            named = {module for module in modules if is_named(module, choice)}
        except re.error as error:
            raise ValueError(f"the target {shown} is not a regular expression: {error}") from None
        if not named:
            raise ValueError(f"the target {shown} names no layer of this model, which has {offered}")
        if others := sorted(named - layers.keys()):
            raise ValueError(
                f"the target {shown} names {others[0]}, which cannot take an adapter. These can: {offered}"
            )
        found.update(named)
    return [layer for name, layer in layers.items() if name in found]


def _target_modules(model: Decoder, chosen: list[Projection]) -> list[str]:
    """Short names, as other programs expect them, wherever those name the same layers."""
    layers, modules = adaptable(model), modules_of(model)
    full = [peft_name(model, layer.name) for layer in chosen]
    short = _short_names(full, modules - layers.keys())
    is_whole_model = all(name == layer.name for name, layer in layers.items())  # or PEFT's has a part for images too
    return short if is_whole_model and {name for name in modules if is_named(name, short)} == set(full) else full


def _short_names(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """The last part of each name, or the last two where one of the other modules, an expert's matrix, ends alike."""
    taken = {other.rpartition(".")[2] for other in others}
    parts = (name.split(".") for name in names)
    return list(dict.fromkeys(".".join(each[-2 if each[-1] in taken else -1 :]) for each in parts))
