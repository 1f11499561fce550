"""Folders of tiny models and tokenizers whose settings are drawn at random, in all the spellings that are published."""

import json

import tokenizers
from support.models import save_tiny_model
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

TEXTS = [
    "Hello there, it's 2024 !",
    " two  spaces  12\n\nand lines ",
    "<s>a</s> b <|endoftext|>c<unk>",
    "cafe\N{COMBINING ACUTE ACCENT} in 東京 <extra> x<pad> <tool>the<new> <image>",
]
GPT2 = {"vocab_size": 100, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 48, "eos_token_id": 1}
ROPES = [
    {},
    {"rope_type": "default", "factor": 3.0},
    {"type": "linear", "factor": 2.0},
    {"rope_type": "linear", "type": "yarn", "factor": 4.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"type": "yarn", "factor": 4.0},
    {"rope_type": "yarn", "factor": 2.0, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5},
    {"rope_type": "yarn", "factor": 3.0, "attention_factor": 0.8},
    {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.5, 2.0], "long_factor": [1.5, 2.0, 4.0, 8.0]},
]
FLAG = [True, False]
GEMMA = {
    "query_pre_attn_scalar": [3, 8],
    "attn_logit_softcapping": [2.0, None],
    "final_logit_softcapping": [3.0, None],
}
DRAWN = [
    *("rope_parameters", "original_max_position_embeddings", "partial_rotary_factor"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern"),
    *("attention_bias", "mlp_bias", "qkv_bias", "tie_word_embeddings", "rms_norm_eps", "layer_norm_epsilon"),
    *("hidden_activation", "norm_topk_prob", "_sliding_window_pattern", *GEMMA),
]


def some(random, choices, chance=0.5):
    """One of the values for each of some of the keys."""
    return {key: random.choice(values) for key, values in choices.items() if random.random() < chance}


def write(path, contents):
    path.write_text(json.dumps(contents))


def draw_model(folder, random, kind, context=48):
    """All biases that the family can have and an output layer are stored, whatever the config then says."""
    stored = {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 2, "head_dim": 8}
    stored |= {"max_position_embeddings": context} | _shapes(random, kind)
    save_tiny_model(folder, kind, tie_word_embeddings=False, **(GPT2 if kind == "gpt2" else stored))
    whole = json.loads((folder / "config.json").read_text())
    config = whole.get("text_config", whole)
    for key in DRAWN:
        config.pop(key, None)
    config |= some(random, {"tie_word_embeddings": FLAG, "repetition_penalty": [1.5]})
    if kind == "gpt2":
        choices = {"scale_attn_weights": FLAG, "scale_attn_by_inverse_layer_idx": FLAG, "layer_norm_epsilon": [0.1]}
        config |= some(random, choices | {"num_attention_heads": [2], "activation_function": ["gelu", "gelu_new"]})
    else:
        activations = dict.fromkeys(("hidden_act", "hidden_activation"), ("swish", "gelu", "gelu_pytorch_tanh"))
        config |= some(random, {"attention_bias": FLAG, "mlp_bias": FLAG, "rms_norm_eps": [0.1], **activations})
        config |= (_gemma3_rope if "gemma3" in kind else _phi3_rope if kind == "phi3" else _rope)(random)
        config |= {} if kind == "llama" else _windows(random, kind)
        config |= some(random, GEMMA if "gemma" in kind else {"norm_topk_prob": FLAG, "qkv_bias": FLAG}, 0.7)
    write(folder / "config.json", whole)
    (folder / "generation_config.json").unlink()
    if random.random() < 0.8:
        write(
            folder / "generation_config.json", some(random, {"eos_token_id": [1, [1, 7]], "repetition_penalty": [1.3]})
        )


def _shapes(random, kind):
    """The settings that decide which weights there are."""
    choices = {"num_key_value_heads": [1, 4]}
    if kind == "mixtral" or kind.endswith("moe"):
        choices |= {"num_experts_per_tok": [1, 3, 4], "mlp_only_layers": [[0], [1]], "decoder_sparse_step": [1, 2]}
    return some(random, choices, 0.4)


def _scaling(random):
    scaling = random.choice(ROPES)
    is_stretched = scaling.get("rope_type", scaling.get("type")) in ("yarn", "llama3", "longrope")
    original = {"original_max_position_embeddings": [16, 24]} if is_stretched else {}
    return scaling | some(random, {"rope_theta": [50.0, 1e6], **original})


def _rope(random):
    choices = {
        "rope_parameters": [_scaling(random)],
        "rope_scaling": [_scaling(random), _scaling(random), None],
        "rope_theta": [300],
    }
    return some(random, choices, 0.7) | some(random, {"original_max_position_embeddings": [24]}, 0.2)


def _gemma3_rope(random):
    by_type = {"full_attention": _scaling(random), "sliding_attention": _scaling(random)}
    choices = {
        "rope_parameters": [by_type],
        "rope_scaling": [{"rope_type": "linear", "factor": 8.0}, None],
        "rope_theta": [300],
        "rope_local_base_freq": [20],
    }
    return some(random, choices)


def _phi3_rope(random):
    pairs = random.choice([2, 3, 4])
    factors = {key: [random.uniform(1, 5) for _ in range(pairs)] for key in ("short_factor", "long_factor")}
    scaling = factors | {"type": random.choice(["longrope", "su", "yarn"])}
    scaling |= some(random, {"factor": [6.0], "attention_factor": [1.2], "original_max_position_embeddings": [30]}, 0.3)
    choices = {"rope_scaling": [scaling], "original_max_position_embeddings": [16, 20, 24], "rope_theta": [300]}
    return some(random, choices, 0.8) | {"partial_rotary_factor": pairs / 4}


def _windows(random, kind):
    if "gemma" in kind:
        types = random.choices(["full_attention", "sliding_attention"], k=2)
        return {"sliding_window": 5} | some(random, {"layer_types": [types], "sliding_window_pattern": [1, 2]})
    config = some(random, {"sliding_window": [5, 5, None], "use_sliding_window": [True, True, False]}, 0.8)
    has_window = config.get("sliding_window", 1) and (kind == "mistral" or config.get("use_sliding_window"))
    if kind == "qwen2_moe" and not has_window:
        return {}
    if kind in ("phi3", "mixtral", "qwen3_moe") or (kind == "mistral" and not has_window):  # these take no layer_types
        return config
    types = [random.choice(["full_attention", "sliding_attention"][: 1 + bool(has_window)]) for _ in range(2)]
    return config | some(random, {"layer_types": [types], "max_window_layers": [0, 1]})


def draw_tokenizer(folder, random):
    """Its tokenizer.json need not agree with its class, nor the files that name special tokens with each other."""
    is_bytes = random.random() < 0.5
    tokenizer = _byte_level(random) if is_bytes else _sentencepiece(random)
    tokenizer.add_tokens(
        random.sample([_token(random, text) for text in ("<s>", "</s>", "<tool>")], random.randint(0, 3))
    )
    if random.random() < 0.5:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))

    def as_dict(text):
        return _token(random, text).__getstate__()

    names = ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizer", "LlamaTokenizerFast"]
    names += ["GemmaTokenizer"]
    kinds = ["llama", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gpt2", "gemma2", "phi3"]
    write(folder / "config.json", {"model_type": random.choice(kinds)})
    flags = ("add_prefix_space", "legacy", "add_bos_token", "add_eos_token", "clean_up_tokenization_spaces")
    listed = {str(id): token.__getstate__() for id, token in tokenizer.get_added_tokens_decoder().items()}
    choices = {
        "tokenizer_class": names,
        "bos_token": ["<s>", None, {"__type": "AddedToken", **as_dict("<s>")}],
        "eos_token": ["</s>", "<|endoftext|>"],
        "pad_token": ["<pad>", None],
        "image_token": ["<image>"],
        "additional_special_tokens": [["<extra>"], []],
        "extra_special_tokens": [{}, {"tool_token": "<tool>"}, ["<new>"]],
        "added_tokens_decoder": [listed, listed | {str(tokenizer.get_vocab_size()): as_dict("<new>")}],
        "split_special_tokens": [True, False, False],
        **{flag: [True, False] for flag in flags},
    }
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ pad_token }}{{ image_token }}{{ tool_token }}"
    write(folder / "tokenizer_config.json", some(random, choices) | {"chat_template": template})
    older = {
        "bos_token": ["<tool>", as_dict("<s>")],
        "eos_token": [as_dict("</s>")],
        "additional_special_tokens": [["<new>"]],
    }
    files = {"special_tokens_map.json": [some(random, older)], "added_tokens.json": [{"<extra>": 900, "<pad>": 901}]}
    for name, contents in some(random, files).items():
        write(folder / name, contents)


def _token(random, text):
    return AddedToken(text, **{flag: random.random() < 0.4 for flag in ("lstrip", "rstrip", "normalized", "special")})


def _bpe(alphabet, merges, **options):
    words = dict.fromkeys(["<unk>", "<s>", "</s>", *alphabet, *map("".join, merges)])
    return tokenizers.Tokenizer(tokenizers.models.BPE({word: id for id, word in enumerate(words)}, merges, **options))


def _merges(space):
    return [(space, space), (space, "t"), ("h", "e"), (f"{space}t", "he"), ("2", "0"), (space, "1"), ("'", "s")]


def _byte_level(random):
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), _merges("Ġ"))
    steps = [pre_tokenizers.Digits(True)] * random.randint(0, 1) + [pre_tokenizers.ByteLevel(random.random() < 0.3)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(random):
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcehst012'<>/"]
    tokenizer = _bpe(alphabet, _merges("▁"), byte_fallback=random.random() < 0.8, unk_token="<unk>")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
