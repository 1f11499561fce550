"""Tiny models with random weights, made and saved by transformers, and its greedy tokens as the reference."""

import tokenizers
import torch
import transformers

WORDS = ["<s>", "</s>", "user", "assistant", *(f"w{number}" for number in range(96))]
LLAMA = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 48,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 12, "sliding_window": 7}
SMALLER = {
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2},
    "phi3": {"pad_token_id": 0},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": EXPERTS,
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}


def tiny_config(kind, **settings):
    if kind == "gemma3":
        text, is_tied = tiny_config("gemma3_text", **settings), settings.get("tie_word_embeddings", True)
        return transformers.Gemma3Config(
            text_config=text, vision_config=VISION, mm_tokens_per_image=4, tie_word_embeddings=is_tied
        )
    sizes = {} if kind == "gpt2" else LLAMA | SMALLER.get(kind, {})
    return transformers.AutoConfig.for_model(kind, **sizes | settings)


def save_tiny_model(folder, kind="llama", dtype=torch.float32, shard="1GB", **settings):
    """Returns the model, in float32 but with the values that were saved."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(kind, **settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=parameter.ndim == 1, std=0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.inference_mode()
def greedy(model, prompt, count):
    """The likeliest tokens one after the other, with no stop at the end of a text."""
    tokens, cache, fed = [], None, prompt
    for _ in range(count):
        output = model(torch.tensor([fed]), past_key_values=cache, use_cache=True)
        cache, fed = output.past_key_values, [int(output.logits[0, -1].argmax())]
        tokens += fed
    return tokens


def attention_by_torch(q, k, v, window=None, cap=None):
    """Causal, over (batch, length, heads, head size)."""
    q, k, v = (torch.as_tensor(x).transpose(1, 2).double() for x in (q, k, v))
    ages = torch.arange(q.shape[2]).unsqueeze(1) - torch.arange(q.shape[2])
    mask = (ages >= 0) & (ages < (window or q.shape[2]))
    if cap:  # a mask of floats is added to the scores
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT / q.shape[3] ** 0.5
        mask = torch.where(mask, cap * torch.tanh(scores / cap) - scores, -torch.inf)
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2).float()


CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_chat_tokenizer(folder, template=CHATML, tags=()):
    """Its tokens are bytes, and a few words. With random weights, a model then splits characters all the time."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ('"', "}"), ('"', ":")]
    words = ["<|im_start|>", "<|im_end|>", *letters, *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*words[:2], *tags])
    saved = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[1], chat_template=template)
    saved.save_pretrained(folder)
    return saved


def save_chat_model(folder, template=CHATML, tags=(), **settings):
    """Returns the model and its tokenizer."""
    model = save_tiny_model(folder, **{"vocab_size": 272, "max_position_embeddings": 1024} | settings)
    return model, save_chat_tokenizer(folder, template, tags)
