"""PEFT as the reference for adapters. It is imported when first used, since that takes seconds."""

import importlib
import warnings

import numpy as np
import torch
import transformers

from tgd import Tensor

TOKENS = [list(range(5, 17))]
SMALL = {"num_hidden_layers": 2, "intermediate_size": 64}
EXPERTS = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": SMALL | {"tie_word_embeddings": True},
    "mistral": SMALL | {"sliding_window": 7},
    "qwen2": SMALL,
    "qwen3": SMALL | {"head_dim": 16},
    "gpt2": {"vocab_size": 100, "n_embd": 32, "n_head": 2, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 1},
    "gemma2": SMALL | {"head_dim": 16, "sliding_window": 7},
    "gemma3_text": SMALL | {"head_dim": 16, "sliding_window": 7},
    "gemma3": SMALL | {"head_dim": 16, "final_logit_softcapping": 2.0},
    "phi3": SMALL | {"pad_token_id": 0},
    "mixtral": SMALL | {"num_local_experts": 4},
    "qwen2_moe": SMALL | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": SMALL | EXPERTS | {"mlp_only_layers": [0], "head_dim": 16},
}


def in_transformers(folder):
    """The model, which has to have found each of its weights in the folder, and no others."""
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(notes.values()), notes
    return model


def in_peft(folder, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword|fan_in_fan_out)")
        return importlib.import_module("peft").PeftModel.from_pretrained(in_transformers(folder), adapter)


def save_with_peft(folder, adapter, **settings):
    """An adapter in which all that could be trained is random. It returns that as PEFT loads it again."""
    peft = importlib.import_module("peft")
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 4} | settings)
        model = peft.get_peft_model(in_transformers(folder), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.2)
        model.save_pretrained(adapter)
        return in_peft(folder, adapter)


def randomize(parameters):
    """As if they had been trained."""
    random = np.random.default_rng(0)
    for parameter in parameters:
        values = random.normal(0, 0.1, parameter.shape).astype(np.float32)
        parameter.replace(Tensor(values, parameter.device).shard_like(parameter)).realize()


def logits_of(model):
    if isinstance(model, torch.nn.Module):
        return model(torch.tensor(TOKENS)).logits.detach()
    return model(Tensor(TOKENS, model.first_device)).detach()
