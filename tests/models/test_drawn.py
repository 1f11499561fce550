"""Tiny models and tokenizers with settings drawn at random, against transformers on the same folder."""

import json
from random import Random

import pytest
import torch
import transformers
from support.drawn_models import TEXTS, draw_model, draw_tokenizer
from support.reference import assert_same

import tgd
from tgd import Tensor
from tgd.models.families import read_family

PROMPT = [5, 9, 7, 9, *range(20, 36)]
KINDS = ["gemma3_text", "qwen2_moe", "phi3", "gemma2", "mixtral", "qwen3_moe", "gemma3"]
KINDS += ["qwen2", "llama", "mistral", "qwen3", "gpt2"]


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.filterwarnings("ignore:the model's rope_scaling", "ignore:Generator.*captured anew")
@pytest.mark.parametrize("seed", seeds(2, 48))
def test_logits_and_tokens_are_those_of_transformers(hosts, tmp_path, seed):
    """Each family takes each split in turn. A long prompt goes round the cache of a layer that has a window."""
    random, (turn, kind) = Random(seed), divmod(seed, len(KINDS))
    is_long = KINDS[kind] != "gpt2" and random.random() < 0.3
    tokens = random.choices(range(100), k=random.choice([185, 300])) if is_long else PROMPT
    draw_model(tmp_path, random, KINDS[kind], 400 if is_long else 48)
    reference, prompt = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor([tokens])
    model = tgd.models.load(tmp_path, hosts[: 2 if turn % 3 else 1], split="tensor" if turn % 3 == 1 else "pipeline")
    assert_same(model(Tensor([tokens])), reference(prompt).logits, atol=1e-3)
    expected = reference.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16)[0, len(tokens) :]
    stop = tgd.models.load_tokenizer(tmp_path).stop_tokens()
    assert list(tgd.models.Generator(model).generate(tokens, 16, stop)) == expected.tolist()


@pytest.mark.parametrize("seed", seeds(50, 900))
def test_text_is_cut_and_joined_as_by_transformers(tmp_path, seed):
    draw_tokenizer(tmp_path, Random(seed))
    reference, tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path), tgd.models.load_tokenizer(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(text) == (ids := reference.encode(text))
        assert "".join(tokenizer.stream([], ids)) == reference.decode(ids, skip_special_tokens=True)
        chat = reference.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        assert tokenizer.encode(text, as_chat=True) == chat["input_ids"]


@pytest.mark.filterwarnings("ignore:the model's rope_scaling")
@pytest.mark.parametrize("seed", seeds(0, 220))
def test_rotary_frequencies_are_those_of_transformers(tmp_path, seed):
    """It needs no kernels, so it can take many more draws."""
    draw_model(tmp_path, Random(seed), KINDS[seed % (len(KINDS) - 1)])
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).get_decoder()
    config = read_family(json.loads((tmp_path / "config.json").read_text()), "drawn")
    for layer in range(config.layers):
        kind = f"{reference.config.layer_types[layer]}_" if hasattr(reference.rotary_emb, "layer_types") else ""
        assert_same(torch.tensor(config.rope(layer).frequencies()), getattr(reference.rotary_emb, f"{kind}inv_freq"))
        assert config.rope(layer).gain == pytest.approx(getattr(reference.rotary_emb, f"{kind}attention_scaling"))
