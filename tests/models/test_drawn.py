"""Tiny models and tokenizers with settings drawn at random, against transformers on the same folder."""

from random import Random

import pytest
import torch
import transformers
from support.drawn_models import TEXTS, draw_model, draw_tokenizer
from support.reference import assert_same

import tgd
from tgd import Tensor

PROMPT = [5, 9, 7, 9, *range(20, 36)]
KINDS = ["qwen2", "llama", "mistral", "qwen3", "gpt2"]


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.filterwarnings("ignore:the model's rope_scaling", "ignore:Generator.*captured anew")
@pytest.mark.parametrize("seed", seeds(2, 100))
def test_logits_and_tokens_are_those_of_transformers(hosts, tmp_path, seed):
    draw_model(tmp_path, Random(seed), KINDS[seed % len(KINDS)])
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model, prompt = tgd.models.load(tmp_path, hosts[:1]), torch.tensor([PROMPT])
    assert_same(model(Tensor([PROMPT])), reference(prompt).logits, atol=1e-3)
    expected = reference.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16)[0, len(PROMPT) :]
    stop = tgd.models.load_tokenizer(tmp_path).stop_tokens()
    assert list(tgd.models.Generator(model).generate(PROMPT, 16, stop)) == expected.tolist()


@pytest.mark.parametrize("seed", seeds(50, 900))
def test_text_is_cut_and_joined_as_by_transformers(tmp_path, seed):
    draw_tokenizer(tmp_path, Random(seed))
    reference, tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path), tgd.models.load_tokenizer(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(text) == (ids := reference.encode(text))
        assert "".join(tokenizer.stream([], ids)) == reference.decode(ids, skip_special_tokens=True)
        chat = reference.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        assert tokenizer.encode(text, as_chat=True) == chat["input_ids"]
