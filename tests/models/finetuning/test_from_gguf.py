"""Adapters over, and folders from, the files that llama.cpp wrote."""

import numpy as np
import pytest
import torch
import transformers
from support.adapters import in_peft, in_transformers, logits_of, randomize
from support.gguf_models.files import PROMPT, TEXTS, fixture, references
from support.reference import assert_same

import tgd
from tgd.models import add_lora, load, load_tokenizer, save, save_adapter

pytestmark = pytest.mark.slow
IN_FLOATS = sorted(key.removeprefix("transformers/") for key in references() if key.startswith("transformers/"))


@pytest.mark.parametrize("name", IN_FLOATS)
def test_the_saved_folder_is_the_model_that_was_converted(hosts, tmp_path, name):
    save(load(fixture(name), hosts[:1]), tmp_path)
    logits, expected = in_transformers(tmp_path)(torch.tensor([PROMPT])).logits, references()[f"transformers/{name}"]
    np.testing.assert_allclose(logits[0, -1].detach(), expected, atol=1e-4 * expected.std())
    original, saved = load_tokenizer(fixture(name)), load_tokenizer(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert saved.encode(TEXTS[0]) == theirs.encode(TEXTS[0]) == original.encode(TEXTS[0])
    assert saved.stop_tokens() == original.stop_tokens()


@pytest.mark.parametrize("name", ["wide-Q4_K_M", "gpt2-Q8_0", "mixtral-Q5_1"])
def test_an_adapter_over_blocks_is_one_over_their_floats(hosts, tmp_path, name):
    model = load(fixture(name), hosts[:2], split="tensor")
    save(model, tmp_path / "base")
    randomize(add_lora(model, rank=4, alpha=4))
    save_adapter(model, tmp_path / "adapter")
    save(model, tmp_path / "merged")
    expected = logits_of(in_peft(tmp_path / "base", tmp_path / "adapter"))
    unpacked = load(fixture(name), hosts[:1], "float32", tmp_path / "adapter")
    assert {weight.dtype for _, weight in unpacked.stored_weights()} == {tgd.dtypes.float32}
    for each in (model, unpacked, in_transformers(tmp_path / "merged")):
        assert_same(logits_of(each), expected, atol=1e-3)
