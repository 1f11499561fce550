"""The language models and the text that the benchmarks share.

`python -m benchmarks.workloads` writes the model of a billion weights, if it is not there yet.
"""

import json
import pydoc_data.topics
import shutil
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

import tgd
from benchmarks.support.harness import by_turns
from tgd.models.sources import open_source

PEERS = Path(__file__).parents[2] / ".peers"
MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
FORMATS = {"bf16": None, "q8_0": "q8_0", "q4_0": "q4_0"}  # each with its value for `quantize`
_WIDTH, _INNER, _LAYERS, _HEADS, _KEY_HEADS, _VOCABULARY = 2048, 5632, 20, 32, 4, 49152
_CONTEXT = 512  # a few cores take minutes to fill a longer one


def prose(count: int) -> list[int]:
    """So many of SmolLM2's tokens, from the Python language reference."""
    topics = pydoc_data.topics.topics
    words = [word for topic in ("objects", "naming", "execmodel") for word in topics[topic].split()]
    tokens = tgd.models.load_tokenizer(MODEL).encode(" ".join(words))
    assert len(tokens) >= count
    return tokens[:count]


def smollm2_folder() -> Path:
    """With the weights in it, for where the hub cannot be reached."""
    open_source(MODEL).download()
    return Path(hf_hub_download(MODEL, "config.json")).parent


def decoding_rates(generators: Sequence[tgd.models.Generator], prompt: list[int], tokens: int) -> list[float]:
    """In tokens a second, by turns. A turn's first call takes up what was worked out ahead during the pause."""
    rounds, calls = 7, 3
    streams = [each.generate(prompt, (rounds + 1) * (calls + 1) * tokens + 2) for each in generators]
    works = [lambda stream=stream: [next(stream) for _ in range(tokens)] for stream in streams]
    return [tokens / seconds for seconds in by_turns(*works, rounds=rounds, repeats=calls, lead_in=1)]


def billion() -> Path:
    """The folder of a Llama with 1.08 billion random weights: 20 of TinyLlama's blocks, and SmolLM2's tokenizer."""
    if not (folder := PEERS / "billion").exists():
        (draft := folder.with_suffix(".draft")).mkdir(parents=True, exist_ok=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(MODEL, name), draft / name)
        config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text()) | {
            "hidden_size": _WIDTH,
            "intermediate_size": _INNER,
            "num_hidden_layers": _LAYERS,
            "num_attention_heads": _HEADS,
            "num_key_value_heads": _KEY_HEADS,
            "max_position_embeddings": _CONTEXT,
            "tie_word_embeddings": False,
        }
        (draft / "config.json").write_text(json.dumps(config))
        safetensors.numpy.save_file(_random_weights(), draft / "model.safetensors", {"format": "pt"})
        draft.rename(folder)
    return folder


def _random_weights() -> dict[str, np.ndarray]:
    keys = _WIDTH // _HEADS * _KEY_HEADS
    block = {
        "input_layernorm": (_WIDTH,),
        "self_attn.q_proj": (_WIDTH, _WIDTH),
        "self_attn.k_proj": (keys, _WIDTH),
        "self_attn.v_proj": (keys, _WIDTH),
        "self_attn.o_proj": (_WIDTH, _WIDTH),
        "post_attention_layernorm": (_WIDTH,),
        "mlp.gate_proj": (_INNER, _WIDTH),
        "mlp.up_proj": (_INNER, _WIDTH),
        "mlp.down_proj": (_WIDTH, _INNER),
    }
    shapes = {"model.embed_tokens": (_VOCABULARY, _WIDTH), "model.norm": (_WIDTH,), "lm_head": (_VOCABULARY, _WIDTH)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(_LAYERS) for name, shape in block.items()}
    generator = np.random.default_rng(0)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        is_norm = len(shape) == 1
        return (0.02 * generator.standard_normal(shape, np.float32) + is_norm).astype(ml_dtypes.bfloat16)

    return {f"{name}.weight": draw(shape) for name, shape in shapes.items()}


if __name__ == "__main__":
    billion()
