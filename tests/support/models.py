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


def save_tiny_model(folder, kind="llama", dtype=torch.float32, shard="1GB", **settings):
    """Returns the model, in float32 but with the values that were saved."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(settings if kind == "gpt2" else LLAMA | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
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


def attention_by_torch(q, k, v, window=None):
    """Causal, over (batch, length, heads, head size)."""
    q, k, v = (torch.as_tensor(x).transpose(1, 2).double() for x in (q, k, v))
    ages = torch.arange(q.shape[2]).unsqueeze(1) - torch.arange(q.shape[2])
    is_seen = (ages >= 0) & (ages < (window or q.shape[2]))
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_seen, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2).float()
