"""A GGUF file's tensors, with the names and the layout that transformers has. They stay in the file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tgd.client.cluster import Device
from tgd.client.lazy.values import stored
from tgd.client.tensor import Tensor
from tgd.models.file_views import pick
from tgd.models.formats import FLOAT_TYPES, WEIGHT_FORMATS, Array
from tgd.models.matrices import Matrix, Packed
from tgd.models.sources.gguf.header import Entry
from tgd.runtime import dtypes
from tgd.runtime.errors import FormatError
from tgd.runtime.files.views import Extent


def _weights(block: str, parts: Mapping[str, str], biased: Iterable[str] = ()) -> dict[str, str]:
    """From the name of each tensor in GGUF to its name in transformers. A block's number is left as {}."""
    fields = [(part, "weight") for part in parts] + [(part, "bias") for part in biased]
    return {f"blk.{{}}.{part}.{field}": f"{block}.{{}}.{parts[part]}.{field}" for part, field in fields}


def _like_llama(*groups: Mapping[str, str], biased: Iterable[str] = ()) -> dict[str, str]:
    parts = {"attn_norm": "input_layernorm", "attn_output": "self_attn.o_proj", "ffn_norm": "post_attention_layernorm"}
    # The converter can fuse queries, keys and values of any model.
    parts |= {"attn_qkv": "self_attn.qkv_proj"} | {part: name for group in groups for part, name in group.items()}
    ends = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    return {f"{part}.weight": f"{name}.weight" for part, name in ends.items()} | _weights("model.layers", parts, biased)


_QKV = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"}
_HEAD_NORMS = {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"}
_MLP, _EXPERTS, _SHARED = (
    {f"ffn_{x}{suffix}": f"{module}.{x}_proj" for x in ("gate", "up", "down")}
    for suffix, module in (("", "mlp"), ("_exps", "mlp.experts"), ("_shexp", "mlp.shared_expert"))
)
_EXPERTS["ffn_gate_inp"], _SHARED["ffn_gate_inp_shexp"] = "mlp.gate", "mlp.shared_expert_gate"
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT2 = {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
_GPT2 |= {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
_INPUTS = (*_QKV, "attn_qkv")
_NAMES = {
    "llama": _like_llama(_QKV, _MLP, biased=(*_INPUTS, "attn_output", *_MLP)),
    "mistral": _like_llama(_QKV, _MLP),
    "mixtral": _like_llama(_QKV, _EXPERTS),
    "qwen2": _like_llama(_QKV, _MLP, biased=_INPUTS),
    "qwen2_moe": _like_llama(_QKV, _EXPERTS, _SHARED, biased=_INPUTS),
    "qwen3": _like_llama(_QKV, _HEAD_NORMS, _MLP, biased=(*_INPUTS, "attn_output")),
    "qwen3_moe": _like_llama(_QKV, _HEAD_NORMS, _EXPERTS, biased=(*_INPUTS, "attn_output")),
    "gemma2": _like_llama(_QKV, _MLP, _GEMMA_NORMS),
    "gemma3_text": _like_llama(_QKV, _HEAD_NORMS, _MLP, _GEMMA_NORMS),
    "phi3": _like_llama({"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}),
    "gpt2": _weights("transformer.h", _GPT2, _GPT2)
    | {f"output_norm.{field}": f"transformer.ln_f.{field}" for field in ("weight", "bias")}
    | {"token_embd.weight": "transformer.wte.weight", "position_embd.weight": "transformer.wpe.weight"}
    | {"output.weight": "lm_head.weight"},
}
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_INTERLEAVED = ("llama", "mistral", "mixtral")  # which have the two features that rotate together as neighbours


def named_entries(entries: Iterable[Entry], config: Mapping[str, Any]) -> dict[str, Entry]:
    """By their names in transformers. It refuses a tensor that tgd cannot read, or that the model would not use."""
    names, named = _NAMES[config["model_type"]], {}
    layers = [str(layer) for layer in range(config.get("num_hidden_layers") or config["n_layer"])]
    known = {theirs.format(layer): ours.format(layer) for theirs, ours in names.items() for layer in layers}
    for entry in entries:
        if not entry.is_readable:
            raise FormatError(
                f"{entry.file.path} holds {entry.name} as {entry.type}, a type that tgd does not read.\n"
                f"It reads {', '.join([*FLOAT_TYPES, *WEIGHT_FORMATS])}."
            )
        if entry.name in known:
            named[known[entry.name]] = entry
        elif entry.name not in _IN_CONFIG:
            raise FormatError(
                f"{entry.file.path} has the tensor {entry.name}, which tgd cannot use in a {config['model_type']} model"
            )
    return named


def read_tensors(entries: Mapping[str, Entry], config: Mapping[str, Any], device: Device) -> dict[str, Matrix]:
    tensors: dict[str, Matrix] = {}
    for stored_name, stored_entry in entries.items():
        for name, entry in _unfused(stored_name, stored_entry, config):
            tensor = _in_transformers_layout(name, entry, config, device)
            tensors[name] = tensor if entry.type in FLOAT_TYPES else Packed.of_blocks(tensor, entry.type)
    return tensors


def _unfused(name: str, entry: Entry, config: Mapping[str, Any]) -> Iterator[tuple[str, Entry]]:
    if ".qkv_proj." not in name or config["model_type"] == "phi3":
        yield name, entry
        return
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    if entry.shape[0] != queries + 2 * keys:
        raise _misshapen(entry)
    offset = entry.offset
    for letter, rows in zip("qkv", (queries, keys, keys)):
        part = entry._replace(shape=(rows, *entry.shape[1:]), offset=offset)
        yield name.replace("qkv", letter), part
        offset += part.size


def _in_transformers_layout(name: str, entry: Entry, config: Mapping[str, Any], device: Device) -> Tensor:
    """A quantised one is its bytes, as (..., blocks, bytes in a block)."""
    model_type, is_float = config["model_type"], entry.type in FLOAT_TYPES
    shape, extent = entry.shape, Extent(entry.file, entry.offset, entry.size)
    if name.endswith("shared_expert_gate.weight"):
        shape = 1, shape[-1]
    elif model_type.startswith("gemma") and name.endswith("norm.weight"):
        if not is_float:
            raise FormatError(f"{entry.file.path} holds {entry.name} as {entry.type}, and a norm has to be floats")
        extent = Extent(_Changed(entry, lambda gains: gains - 1), 0, entry.size)
    elif model_type == "gpt2" and is_float and entry.name.startswith("blk."):
        shape, extent = shape[::-1], Extent(_Changed(entry, np.transpose), 0, entry.size)
    if not is_float:
        shape = *shape[:-1], shape[-1] // entry.block[0], entry.block[1]
    tensor = Tensor(stored(extent, shape, FLOAT_TYPES.get(entry.type, dtypes.uint8), device))
    if model_type not in _INTERLEAVED or not re.search(r"\.[qk]_proj\.", name):
        return tensor
    if shape[0] % config["head_dim"]:
        raise _misshapen(entry)
    return pick(tensor, 0, np.arange(shape[0]).reshape(-1, config["head_dim"] // 2, 2).swapaxes(1, 2).ravel())


def _misshapen(entry: Entry) -> FormatError:
    return FormatError(f"{entry.file.path} is damaged: the shape of {entry.name} does not fit the model's heads")


@dataclass(frozen=True, eq=False)
class _Changed:
    """The bytes of a small tensor of floats, after a change that needs it whole."""

    entry: Entry
    change: Callable[[Array], Array]

    def read(self, offset: int, size: int) -> bytes:
        entry = self.entry
        data = np.frombuffer(entry.file.read(entry.offset, entry.size), np.uint8)
        floats = data.view(FLOAT_TYPES[entry.type]).reshape(entry.shape)
        return self.change(floats).astype(floats.dtype, copy=False).tobytes()[offset : offset + size]
