"""Has llama.cpp write tests/fixtures/gguf, from tiny random models. It needs `make peers`.

    PYTHONPATH=tests python -m support.gguf_models.make_fixtures

references.npz holds llama.cpp's tokens for TEXTS, and the logits after PROMPT: llama.cpp's for every model, and for
those in floats also transformers', from the model before it was converted.
"""

import io
import json
import pydoc_data.topics
import sys
import tempfile
from pathlib import Path

from support.gguf_models import peer

sys.path[:0] = [str(peer.LLAMA / "vendor" / "llama.cpp" / name) for name in ("", "gguf-py")]
peer.library()

import conversion  # noqa: E402
import gguf  # noqa: E402
import numpy as np  # noqa: E402
import sentencepiece  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from support.gguf_models.files import FIXTURES, PROMPT, TEXTS, contents, fixture, joined, rewritten  # noqa: E402

from tgd.models.sources.gguf.pre_tokenizers import PRE_TOKENIZERS  # noqa: E402

VOCABULARY = 320
PROSE = pydoc_data.topics.topics["objects"].splitlines()
CORPUS = PROSE + TEXTS[:5] * 20
CHAT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
TEMPLATES = {"default": "{{ bos_token }}" + CHAT, "tool_use": "{{ tools | tojson }}" + CHAT}
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
COMMON = SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 64, "tie_word_embeddings": True}
SHORT = {"original_max_position_embeddings": 8}
EXPERTS = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5, "final_logit_softcapping": 4.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 0.2, "high_freq_factor": 1.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 3.0, 6.0]}
GPT2 = {"n_embd": 32, "n_head": 4, "n_layer": 1, "n_positions": 16, "n_ctx": 16}
WIDE = {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
# Each has its model_type, its settings, and the converter's options.
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3 | SHORT, "attention_bias": True, "mlp_bias": True}, {}),
    "mistral": ("mistral", {"tie_word_embeddings": False, "head_dim": 16}, {"split_max_tensors": 8}),
    "mixtral": ("mixtral", {"num_hidden_layers": 1, "num_local_experts": 4}, {}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SHORT}, {"fuse_qkv": True}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}, {}),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 24, "tie_word_embeddings": False}, {}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}, {}),
    "gemma3": ("gemma3_text", GEMMA | {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 6}, {}),
    "phi3": ("phi3", SHORT | {"rope_parameters": LONG | {"partial_rotary_factor": 0.75}}, {}),
    "gpt2": ("gpt2", GPT2, {}),
    "wide": ("llama", WIDE, {}),
}
MODELS["gemma3"][1].update(
    num_attention_heads=2,
    num_key_value_heads=1,
    rope_parameters={
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
)
QUANTIZED = {"wide": "Q4_K_M", "gpt2": "Q8_0", "mixtral": "Q5_1"}


def save_sentencepiece(folder, size):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    options |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
    options |= {"control_symbols": ["<|im_start|>", "<|im_end|>", "<|endoftext|>"], "user_defined_symbols": ["<tool>"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS if size > VOCABULARY else PROSE),
        model_writer=(model := io.BytesIO()),
        vocab_size=size,
        character_coverage=0.995,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return {"tokenizer_class": "LlamaTokenizer"}


def save_byte_level(folder, size):
    """It is trained on lines that are not split, so a wrong way to split a text changes the tokens."""
    tokenizer, as_bytes = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = as_bytes(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    options = {"special_tokens": specials, "initial_alphabet": as_bytes.alphabet(), "max_token_length": 6}
    tokenizer.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=size - 3, **options))
    tokenizer.add_tokens(["<tool>"])  # which leaves two rows of the embedding unused
    tokenizer.save(str(folder / "tokenizer.json"))
    return {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": specials[0], "bos_token": specials[1]}


def convert(name, folder, target, size=VOCABULARY):
    """Returns transformers' model. With another size, only the vocabulary is converted."""
    kind, settings, options = MODELS[name]
    is_byte_level = kind.startswith(("qwen", "gpt2"))
    ids = {"bos_token_id": 1, "eos_token_id": 0 if is_byte_level else 2, "pad_token_id": None}
    settings = (COMMON if kind != "gpt2" else {}) | settings | ids | {"vocab_size": size}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for key, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and key.endswith("weight") and not kind.startswith("gemma")
        spread = 0.2 if parameter.ndim == 1 else 1.5 / settings.get("hidden_size", 32) ** 0.5
        parameter.data = torch.normal(float(is_gain), spread, parameter.shape).half().float()
    model.save_pretrained(folder)
    tokenizer = (save_byte_level if is_byte_level else save_sentencepiece)(folder, size)
    templates = [{"name": key, "template": text} for key, text in TEMPLATES.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"chat_template": templates}))
    converter = conversion.get_model_class(model.config.architectures[0])
    converter.get_vocab_base_pre = lambda *_: "qwen2"  # it knows only published vocabularies
    with torch.inference_mode():
        job = converter(folder, gguf.LlamaFileType.MOSTLY_F16, target, model_name=name, **options)
        job.write() if size == VOCABULARY else job.write_vocab()
    return model


def logits_of_models(scratch):
    for name in MODELS:
        target = scratch / "wide.gguf" if name == "wide" else fixture(name)
        model = convert(name, scratch / name, target)
        if name in QUANTIZED:
            packed = peer.quantize(target, fixture(f"{name}-{QUANTIZED[name]}"), QUANTIZED[name])
            yield f"llama.cpp/{packed.stem}", peer.logits(packed, PROMPT)
        if name != "wide":
            first = target if target.exists() else min(FIXTURES.glob(f"{name}-0*"))
            yield f"llama.cpp/{first.stem}", peer.logits(first, PROMPT)
            yield f"transformers/{first.stem}", model(torch.tensor([PROMPT])).logits[0, -1].detach().numpy()


def tokens_of_vocabularies(scratch):
    convert("qwen3", scratch / "byte-level", fixture("byte-level"), size=900)
    convert("llama", scratch / "sentencepiece", fixture("sentencepiece"), size=700)
    equal = [-1000.0] * len(contents(fixture("sentencepiece"))[0]["tokenizer.ggml.tokens"])
    cases = {name: ("byte-level", {"tokenizer.ggml.pre": name}) for name in PRE_TOKENIZERS} | {
        "sentencepiece": ("sentencepiece", {}),
        "equal scores": ("sentencepiece", {"tokenizer.ggml.scores": equal}),
        "no space": ("sentencepiece", {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_eos_token": True}),
        "phi-3": ("sentencepiece", {"general.name": "Phi-3 Mini"}),
    }
    for case, (name, keys) in cases.items():
        tokens = peer.tokens(rewritten(fixture(name), scratch / "changed.gguf", keys), TEXTS)
        yield f"tokens/{case}", np.array(joined(tokens), np.int16)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = dict(logits_of_models(Path(scratch))) | dict(tokens_of_vocabularies(Path(scratch)))
    np.savez_compressed(FIXTURES / "references.npz", **found)
