"""A GGUF file's keys, as the config.json and the generation_config.json that mean the same to transformers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeAlias

import numpy as np
from msgspec import Meta

from tgd.models.families import read_family
from tgd.models.sources.gguf.header import Entry, Metadata
from tgd.models.sources.gguf.tokens import ending_ids, token_id
from tgd.models.weights import unusable
from tgd.runtime.errors import FormatError

Settings: TypeAlias = dict[str, Any]

_Count = Annotated[int, Meta(gt=0)]
_Natural = Annotated[int, Meta(ge=0)]
_Positive = Annotated[float, Meta(gt=0, le=3e38)]
_Amount = Annotated[float, Meta(ge=0, le=3e38)]

# Keys of an architecture that change no logit, and keys that change none while they have these values.
_HARMLESS = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "pooling_type", "use_parallel_residual")
_IDLE = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_weights_scale": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
_SAMPLING = {
    **{key: key for key in ("top_k", "top_p", "min_p", "penalty_last_n", "mirostat", "xtc_probability")},
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "sequence": "sampling_sequence",
}


def read_config(metadata: Metadata, entries: Mapping[str, Entry]) -> Settings:
    if (kind := metadata.get("general.type", str)) not in (None, "model"):
        raise FormatError(f"{metadata.path} holds no model: its general.type is {kind!r:.60}")
    if (architecture := metadata.require("general.architecture", str)) not in _ARCHITECTURES:
        raise FormatError(
            f"{metadata.path} has the architecture {architecture!r:.60}; tgd runs {', '.join(_ARCHITECTURES)}"
        )
    keys = _Keys(metadata, entries, architecture)
    settings = _ARCHITECTURES[architecture](keys)
    keys.refuse_the_rest()
    tables = {"vocab_size": keys.shape("token_embd.weight")[0], "tie_word_embeddings": "output.weight" not in entries}
    settings |= tables | {f"{role}_token_id": token_id(metadata, role) for role in ("bos", "eos", "pad")}
    try:
        read_family(settings, str(metadata.path))
    except FormatError as error:  # which blames a config.json, and the user has none
        reason = str(error).removeprefix(str(unusable("")))
        raise FormatError(f"the keys of {metadata.path} describe no model that tgd can run: {reason}") from None
    return settings


def read_generation_config(metadata: Metadata) -> Settings:
    settings = {name: metadata.values.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    if settings["repetition_penalty"] in (None, 1):
        del settings["penalty_last_n"]
    settings |= {
        "do_sample": True if settings["temperature"] else None,
        "suppress_tokens": metadata.values.get("tokenizer.ggml.suppress_tokens"),
        "bos_token_id": token_id(metadata, "bos"),
        "eos_token_id": ending_ids(metadata) or None,
    }
    return {key: value for key, value in settings.items() if value is not None}


class _Keys:
    """Those of a file's architecture, without its name. One that is never asked for is refused."""

    def __init__(self, metadata: Metadata, entries: Mapping[str, Entry], architecture: str) -> None:
        self.metadata, self.entries, self.prefix = metadata, entries, f"{architecture}."
        self._asked = set(_HARMLESS)

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        return self.require(key, kind) if self.prefix + key in self.metadata.values else default

    def require(self, key: str, kind: Any = _Count) -> Any:
        self._asked.add(key)
        return self.metadata.require(self.prefix + key, kind)

    def expect(self, key: str, value: float) -> None:
        """For a key that says again what tgd assumes."""
        if self.get(key, float, value) != value:
            raise self.refusal(key)

    def refusal(self, key: str) -> FormatError:
        return self.metadata.refusal(self.prefix + key)

    def refuse_the_rest(self) -> None:
        for name, value in self.metadata.values.items():
            key = name.removeprefix(self.prefix)
            is_unread = key != name and key not in self._asked and value not in _IDLE.get(key, ())
            if is_unread or name.startswith("prism.hadamard."):  # whose weights are stored rotated
                raise self.metadata.refusal(name)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.entries:
            raise FormatError(f"{self.metadata.path} lacks the tensor {name}")
        return self.entries[name].shape

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """A count is believed, and lists of that length are made, only if a tensor in the file bears it out."""
        if (stored := self.shape(name)) != shape:
            raise FormatError(
                f"{self.metadata.path} is damaged: {name} has the shape {list(stored)}, and its keys call for "
                f"{list(shape)}"
            )

    def layers(self) -> int:
        count: int = self.require("block_count")
        found = sum(name.endswith(".attn_output.weight") for name in self.entries)
        if count != found:
            raise FormatError(
                f"{self.metadata.path} is damaged: its block_count is {count:,}, and it has {found} blocks"
            )
        return count

    def has_biases(self, kind: str) -> bool:
        return any(f".{kind}_" in name and name.endswith(".bias") for name in self.entries)

    def factors(self, name: str, count: int) -> list[float] | None:
        if (entry := self.entries.get(name)) is None:
            return None
        self.check_shape(name, (count,))
        if entry.type != "F32":
            raise FormatError(f"{self.metadata.path} holds {name} as {entry.type}, and not as F32")
        return [float(str(factor)) for factor in np.frombuffer(entry.file.read(entry.offset, entry.size), "<f4")]


def _like_llama(keys: _Keys, model_type: str, architecture: str, may_rotate_part: bool = False) -> Settings:
    width, heads, context = (
        keys.require(key) for key in ("embedding_length", "attention.head_count", "context_length")
    )
    head = keys.get("attention.key_length", _Count, width // heads)
    keys.expect("attention.value_length", head)
    keys.check_shape("blk.0.attn_output.weight", (width, heads * head))
    rotated = keys.get("rope.dimension_count", _Count, head)
    if rotated != head and not (may_rotate_part and rotated < head):
        raise keys.refusal("rope.dimension_count")
    rope = _rope(keys, rotated, context)
    if rotated < head:  # the head's size is multiplied by this, and rounded down
        share = rotated / head
        rope["partial_rotary_factor"] = share if int(share * head) == rotated else math.nextafter(share, 1)
    return {
        "model_type": model_type,
        "architectures": [f"{architecture}ForCausalLM"],
        "hidden_size": width,
        "intermediate_size": keys.require("feed_forward_length"),
        "num_hidden_layers": keys.layers(),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", _Count, heads),
        "head_dim": head,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.require("attention.layer_norm_rms_epsilon", _Amount),
        "rope_parameters": rope,
    }


def _rope(keys: _Keys, rotated: int, context: int) -> Settings:
    plain = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", _Positive, 10000.0)}
    kind = keys.get("rope.scaling.type", str, "linear")
    stated = keys.get("rope.scaling.factor", _Amount, keys.get("rope.scale_linear", _Amount))
    factor = 1.0 if kind == "none" else stated or 1.0
    original = keys.get("rope.scaling.original_context_length", _Natural) or context
    gain = keys.get("rope.scaling.attn_factor", _Positive, 1.0)
    # Each divides the frequency of one pair of features. Llama 3's scaling is stored as one list for any length.
    always, short, long = (
        keys.factors(f"rope_{name}.weight", rotated // 2) for name in ("freqs", "factors_short", "factors_long")
    )
    if kind == "yarn" and not (always or short or long):
        return plain | {"factor": factor, "original_max_position_embeddings": original} | _yarn(keys, factor, gain)
    if kind not in ("none", "linear", "longrope"):
        raise keys.refusal("rope.scaling.type")
    if not always and (short or long or kind == "longrope"):
        for name in ("short", "long"):
            keys.shape(f"rope_factors_{name}.weight")
    elif not always and gain == 1:
        return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}
    ones = [1.0] * (rotated // 2)
    return plain | {
        "rope_type": "longrope",
        "short_factor": [factor * each for each in always or short or ones],
        "long_factor": [factor * each for each in always or long or ones],
        "factor": max(context / original, 1.0),
        "original_max_position_embeddings": original,
        "attention_factor": gain,
    }


def _yarn(keys: _Keys, factor: float, gain: float) -> Settings:
    attention = keys.get("rope.scaling.yarn_attn_factor", _Positive)
    if gain != 1:
        attention = gain * (attention or 1 + math.log(max(factor, 1)) / 10)
    settings = {name: keys.get(f"rope.scaling.yarn_{name}", _Amount) for name in ("beta_fast", "beta_slow")}
    settings |= {"truncate": keys.get("rope.scaling.yarn_truncate", bool), "attention_factor": attention}
    return {"rope_type": "yarn"} | {key: value for key, value in settings.items() if value is not None}


def _experts(keys: _Keys, name: str) -> Settings:
    count = keys.require("expert_count")
    keys.check_shape("blk.0.ffn_gate_inp.weight", (count, keys.require("embedding_length")))
    return {name: count, "num_experts_per_tok": keys.require("expert_used_count")}


def _window(keys: _Keys, default: int | None = None) -> Settings:
    return {"sliding_window": keys.get("attention.sliding_window", _Natural, default) or None}


def _llama(keys: _Keys) -> Settings:
    """Mistral's and Mixtral's files have this architecture too."""
    window = _window(keys)
    if keys.get("expert_count", _Natural):
        return _like_llama(keys, "mixtral", "Mixtral") | _experts(keys, "num_local_experts") | window
    if window["sliding_window"]:
        return _like_llama(keys, "mistral", "Mistral") | window
    biases = {"attention_bias": keys.has_biases("attn"), "mlp_bias": keys.has_biases("ffn")}
    return _like_llama(keys, "llama", "Llama") | biases


def _qwen2(keys: _Keys) -> Settings:
    return _like_llama(keys, "qwen2", "Qwen2")


def _qwen3(keys: _Keys) -> Settings:
    return _like_llama(keys, "qwen3", "Qwen3") | {"attention_bias": keys.has_biases("attn")}


def _qwen_experts(keys: _Keys, is_normalised: bool) -> Settings:
    """Older files leave the experts' width to be seen in their tensors."""
    inner = keys.get("expert_feed_forward_length", _Count) or keys.shape("blk.0.ffn_down_exps.weight")[-1]
    is_normalised = keys.get("expert_weights_norm", bool, is_normalised)
    return _experts(keys, "num_experts") | {"moe_intermediate_size": inner, "norm_topk_prob": is_normalised}


def _qwen2_moe(keys: _Keys) -> Settings:
    shared = keys.get("expert_shared_feed_forward_length", _Count) or keys.shape("blk.0.ffn_down_shexp.weight")[-1]
    settings = _like_llama(keys, "qwen2_moe", "Qwen2Moe") | _qwen_experts(keys, is_normalised=False)
    return settings | {"shared_expert_intermediate_size": shared}


def _qwen3_moe(keys: _Keys) -> Settings:
    keys.expect("expert_shared_feed_forward_length", 0)
    settings = _like_llama(keys, "qwen3_moe", "Qwen3Moe") | _qwen_experts(keys, is_normalised=True)
    return settings | {"attention_bias": keys.has_biases("attn")}


def _phi3(keys: _Keys) -> Settings:
    settings = _like_llama(keys, "phi3", "Phi3", may_rotate_part=True) | _window(keys)
    original = keys.get("rope.scaling.original_context_length", _Natural) or settings["max_position_embeddings"]
    return settings | {"original_max_position_embeddings": original}


def _gemma(keys: _Keys, settings: Settings, period: int, layers_of_27b: int) -> Settings:
    """The last layer of each `period` has no window. No key says how queries are scaled, which differs for 27B."""
    layers = settings["num_hidden_layers"]
    slides = keys.get("attention.sliding_window_pattern", _Count | list[bool], period)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides > 0 for layer in range(layers)]
    kinds = ["sliding_attention" if each and settings["sliding_window"] else "full_attention" for each in slides]
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if layers == layers_of_27b else None
    return settings | {"layer_types": kinds, "query_pre_attn_scalar": scalar or settings["head_dim"]}


def _gemma2(keys: _Keys) -> Settings:
    settings = _gemma(keys, _like_llama(keys, "gemma2", "Gemma2") | _window(keys, 4096), 2, 46)
    keys.expect("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return settings | {key: keys.get(key, _Amount, default) or None for key, default in caps.items()}


def _gemma3(keys: _Keys) -> Settings:
    settings = _gemma(keys, _like_llama(keys, "gemma3_text", "Gemma3") | _window(keys), 6, 62)
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", _Positive, 10000.0)}
    return settings | {
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": keys.get("final_logit_softcapping", _Amount) or None,
    }


def _gpt2(keys: _Keys) -> Settings:
    heads = keys.require("attention.head_count")
    keys.expect("attention.head_count_kv", heads)
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": keys.require("embedding_length"),
        "n_inner": keys.require("feed_forward_length"),
        "n_head": heads,
        "n_layer": keys.layers(),
        "n_positions": keys.require("context_length"),
        "layer_norm_epsilon": keys.require("attention.layer_norm_epsilon", _Amount),
    }


_ARCHITECTURES: dict[str, Callable[[_Keys], Settings]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
}
