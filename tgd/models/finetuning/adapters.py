"""Reads and writes an adapter as PEFT does: a folder with a config and a safetensors file."""

from __future__ import annotations

import os
import re
from pathlib import Path

from tgd.client import files
from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.models.decoder import AdapterNotes, Decoder
from tgd.models.families import Family
from tgd.models.finetuning.conversion import converted
from tgd.models.finetuning.folders import draft_folder, write_json
from tgd.models.finetuning.lora import adaptable, attach, low_rank_for
from tgd.models.finetuning.peft_config import CONFIG, AdapterConfig
from tgd.models.finetuning.peft_names import FACTORS, PREFIX, name_in_file, own_name, peft_name, weight_names
from tgd.models.hub import ModelFiles
from tgd.models.layers.linear import Projection
from tgd.models.layers.low_rank import LowRank
from tgd.models.matrices import Matrix, Packed
from tgd.models.weights import HEAD
from tgd.runtime import dtypes
from tgd.runtime.errors import FormatError

_WEIGHTS, _PICKLED = "adapter_model.safetensors", "adapter_model.bin"


def save_adapter(model: Decoder, folder: str | os.PathLike[str]) -> None:
    """Writes the model's adapter in PEFT's format, for `tgd.models.load(adapter=)` or `PeftModel.from_pretrained`.

    It replaces an earlier adapter in the folder only once the new one is whole. Other files there are left alone.
    """
    if not (notes := model.adapter_notes):
        raise ValueError("the model has no adapter to save: tgd.models.add_lora gives it one")
    tensors: dict[str, Tensor] = {}
    for name, layer in adaptable(model).items():
        if isinstance(term := layer.adapter, LowRank):
            tensors |= {PREFIX + name + suffix: factor for suffix, factor in zip(FACTORS, (term.a, term.b))}
    weights = dict(model.stored_weights()) | {HEAD: model.head} if notes.weights else {}
    for name in notes.weights:
        weight = weights[own_name(name)]
        tensors[PREFIX + name] = weight.unpack() if isinstance(weight, Packed) else weight
    with draft_folder(Path(folder).expanduser()) as draft:
        files.save(tensors, draft / _WEIGHTS, {"format": "pt"})
        write_json(draft / CONFIG, notes.config | {"base_model_name_or_path": model.origin.name})


class StoredAdapter:
    """An adapter in a folder or on the Hub. Its config has been checked."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._files = ModelFiles(name, holds=CONFIG)
        self.name = self._files.name
        self._settings = self._files.settings(CONFIG, is_required=True)
        self._config = AdapterConfig.read(self._settings, self.name)
        if not self._files.find(_WEIGHTS) and self._files.find(_PICKLED):
            raise FormatError(
                f"{self.name} has no {_WEIGHTS}, only {_PICKLED}. tgd does not read PyTorch's pickles: "
                "load the adapter in PEFT, and call save_pretrained"
            )
        self._path = self._files.require(_WEIGHTS)

    def tensors(self, device: Device) -> dict[str, Tensor]:
        """By their names in PEFT, and still in the file."""
        stored = files.load(self._path, device)
        tensors = {name_in_file(key): tensor for key, tensor in stored.items()}
        if len(tensors) < len(stored):
            raise FormatError(f"{self._path} has one tensor under two names")
        if strange := [name for name, tensor in tensors.items() if not tensor.dtype.is_float]:
            raise FormatError(f"the adapter {self.name} has {strange[0]} as {tensors[strange[0]].dtype}, not as floats")
        return tensors

    def replace_weights(self, weights: dict[str, Matrix], family: Family, device: Device) -> None:
        """Puts the whole weights that the adapter has, as from `modules_to_save`, in the place of the model's."""
        stored = self.tensors(device)
        whole: dict[str, Matrix] = {own_name(name): stored[name] for name in stored if not name.endswith(FACTORS)}
        keys = {family.own_name(key).removeprefix(family.prefix): key for key in weights}
        embedding = family.prefix + family.embedding
        if family.tie_word_embeddings and (tables := [name for name in (embedding, HEAD) if name in whole]):
            # A module that PEFT copies is tied no more. Any other table is the one that both modules share.
            shared = [whole[name] for name in tables if not self._config.is_replaced(name)]
            base = shared[0] if shared else weights.get(keys.get(family.embedding) or keys.get(HEAD, HEAD))
            whole = ({} if base is None else {embedding: base, HEAD: base}) | whole
            family.tie_word_embeddings = whole.get(embedding) is whole.get(HEAD)
        for name, tensor in whole.items():
            key = keys.get(name.removeprefix(family.prefix), name)
            if family.role(name) and tensor.shape[:1] != (family.vocab_size,):
                raise self._misfit(f"its {name} is {list(tensor.shape)}, and the model has {family.vocab_size} tokens")
            weights[key] = tensor
            for part in ("scales", "codes"):  # of `quantize=`, which would win over the floats
                weights.pop(f"{key}.{part}", None)

    def add_to(self, model: Decoder, device: Device) -> None:
        """To a model that was built after `replace_weights`. Nothing is sent to a device."""
        tensors = self.tensors(device)
        try:
            layers = {name: layer for name, layer in adaptable(model).items() if self._config.is_target(name)}
            self._check_all_are_used(model, tensors, layers)
            terms = {layer: self._term(model, name, layer, tensors) for name, layer in layers.items()}
        except re.error as error:
            raise FormatError(
                f"{CONFIG} of {self.name} has a bad regular expression, {error.pattern!r}: {error}"
            ) from None
        if not terms:
            raise self._misfit("its target_modules name none of the model's linear layers")
        attach(model, terms, AdapterNotes(self._settings, [name for name in tensors if not name.endswith(FACTORS)]))

    def _check_all_are_used(self, model: Decoder, tensors: dict[str, Tensor], layers: dict[str, Projection]) -> None:
        factors = {name + suffix for name in layers for suffix in FACTORS}
        weights = weight_names(model)
        for name in tensors:
            if ".experts." in name or re.search(r"(mlp|moe)\.gate\.", name):
                raise FormatError(
                    f"the adapter {self.name} has {name}, and tgd does not adapt experts or their routers"
                )
            if ".lora_embedding_" in name:
                raise FormatError(f"the adapter {self.name} has {name}, and tgd adapts only linear layers")
            if name not in factors and own_name(name) not in weights:
                raise self._misfit(f"it has {name}, which belongs to none of the layers that it targets")
        whole = set(map(own_name, tensors))
        if lacking := sorted(n for n in weights - whole if self._config.is_replaced(peft_name(model, n))):
            raise self._misfit(f"it lacks {lacking[0]}, which is in its modules_to_save")

    def _term(self, model: Decoder, name: str, layer: Projection, tensors: dict[str, Tensor]) -> LowRank:
        rank, alpha = self._config.rank_and_alpha(name)
        factors = []
        for suffix, shape in zip(FACTORS, ([rank, layer.inputs], [layer.outputs, rank])):
            if (factor := tensors.get(name + suffix)) is None:
                raise self._misfit(f"it targets {name}, and lacks {name + suffix}")
            if list(factor.shape) != shape:
                raise self._misfit(f"its {name + suffix} is {list(factor.shape)}, and a rank of {rank} needs {shape}")
            factors.append(converted(factor, dtypes.float32, name + suffix))
        return low_rank_for(model, layer, factors[0], factors[1], alpha / rank, self._config.lora_dropout)

    def _misfit(self, reason: str) -> FormatError:
        base = self._settings.get("base_model_name_or_path")
        made_for = f". It was made for {base}" if base else ""
        return FormatError(f"the adapter {self.name} does not fit this model: {reason}{made_for}")
