"""GGUF files of random weights, with SmolLM2's tokenizer. The blocks are drawn as bits, so no quantiser is needed."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.support.workloads import MODEL
from tgd.models.formats import WEIGHT_FORMATS

_DEVIATION = 0.02  # of the weights


class Shape(NamedTuple):
    """A Llama, or with `experts`, a Qwen3 mixture whose experts each have `inner` features."""

    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int = 49152  # at least SmolLM2's
    experts: int = 0
    active: int = 0
    context: int = 512
    # Its deviation. If it is small beside what the layers add, each of many layers magnifies the rounding of the last.
    embedding: float = _DEVIATION


def write_random_gguf(path: Path, shape: Shape, format: str) -> Path:
    """In one of WEIGHT_FORMATS with float16 scales, or in the mixture of two that llama.cpp calls Q4_K_M."""
    draft, random = path.with_suffix(".draft"), np.random.default_rng(0)
    writer = gguf.GGUFWriter(draft, "qwen3moe" if shape.experts else "llama")
    _add_settings(writer, shape)
    _add_tokenizer(writer, shape.vocabulary)
    tensors = [(name, sizes, _format_of(name, sizes, format)) for name, sizes in _tensors(shape).items()]
    for name, sizes, kind in tensors:
        block, size = gguf.GGML_QUANT_SIZES[raw := gguf.GGMLQuantizationType[kind]]
        writer.add_tensor_info(f"{name}.weight", sizes, np.dtype("f"), math.prod(sizes) // block * size, raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, sizes, kind in tensors:
        if kind == "F32":
            writer.write_tensor_data(_DEVIATION * random.standard_normal(sizes, np.float32) + (len(sizes) == 1))
        else:
            deviation = shape.embedding if name == "token_embd" else _DEVIATION
            writer.write_tensor_data(_blocks(random, kind, math.prod(sizes), deviation))
    writer.close()
    return draft.replace(path)


def _add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.active)
        writer.add_expert_feed_forward_length(shape.inner)


def _add_tokenizer(writer: gguf.GGUFWriter, vocabulary: int) -> None:
    stored = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    tokens = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get)
    special, spare = {token["content"] for token in stored["added_tokens"]}, range(len(tokens), vocabulary)
    kinds = [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + [f"[PAD{number}]" for number in spare])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(spare))
    writer.add_token_merges(stored["model"]["merges"])
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))


def _tensors(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, inner, head = shape.width, shape.inner, shape.width // shape.heads
    keys, table = (shape.key_heads * head, width), (shape.vocabulary, width)
    block = {"attn_norm": (width,), "attn_q": (width, width), "attn_k": keys, "attn_v": keys}
    block |= {"attn_output": (width, width), "ffn_norm": (width,)}
    mlp = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if shape.experts:
        block |= {"attn_q_norm": (head,), "attn_k_norm": (head,), "ffn_gate_inp": (shape.experts, width)}
        mlp = {f"{name}_exps": (shape.experts, *sizes) for name, sizes in mlp.items()}
    blocks = {f"blk.{n}.{name}": sizes for n in range(shape.layers) for name, sizes in (block | mlp).items()}
    return {"token_embd": table, **blocks, "output_norm": (width,), "output": table}


def _format_of(name: str, sizes: tuple[int, ...], format: str) -> str:
    """Q4_K_M has six bits for the output layer, and in half of the layers for the values and the MLP's last matrix."""
    if len(sizes) == 1 or name.endswith("ffn_gate_inp"):
        return "F32"
    if format != "Q4_K_M":
        return format
    is_sensitive = ("attn_v" in name or "ffn_down" in name) and int(name.split(".")[1]) % 2 == 0
    return "Q6_K" if is_sensitive or name == "output" else "Q4_K"


def _blocks(random: np.random.Generator, name: str, weights: int, deviation: float) -> np.ndarray:
    """The scales have random signs and a size that gives the weights their deviation. A second scale centres them."""
    format, kind = WEIGHT_FORMATS[name], gguf.GGMLQuantizationType[name]

    def draw(count: int, scales: np.ndarray) -> np.ndarray:
        bits = random.bit_generator.random_raw(-(-count * format.size // 8))
        blocks = bits.view(np.uint8)[: count * format.size].reshape(count, format.size)
        stored = blocks[:, format.scale_bytes.start : format.scale_bytes.stop].view(np.uint16)
        stored[:] = np.float16(scales).view(np.uint16) ^ stored[:, :1] & 0x8000
        return blocks

    def signless(scales: np.ndarray) -> np.ndarray:
        blocks = draw(256, scales)
        return gguf.dequantize(blocks, kind) * np.where(blocks[:, [format.scale_bytes.start + 1]] & 0x80, -1, 1)

    scales = np.ones(format.scale_count)
    if format.scale_count == 2:
        first, second = (signless(each).mean() for each in np.eye(2))
        scales[1] = -first / second
    return draw(weights // format.block, scales * deviation / signless(scales).std())
