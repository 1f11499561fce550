"""Each kind of model, file and sampling, on tiny models."""

import numpy as np
import pytest
import torch
from scipy import stats
from support.models import greedy, save_tiny_model
from support.reference import assert_same

import tgd
from tgd import Tensor
from tgd.models.generation import Sampling

PROMPT = list(range(5, 25))
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama 3, in shards of fp16": {
        "dtype": torch.float16,
        "shard": "20KB",
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32},
    },
    "llama with biases": {
        "attention_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    "mistral": {"kind": "mistral", "sliding_window": 7},
    "qwen2": {"kind": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"kind": "qwen3", "head_dim": 16, "dtype": torch.bfloat16},
    "gpt2": {"kind": "gpt2", "vocab_size": 100, "n_embd": 32, "n_head": 2, "n_layer": 2, "activation_function": "gelu"},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_transformers(hosts, tmp_path, family):
    reference = save_tiny_model(tmp_path, **FAMILIES[family])
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard" in FAMILIES[family])
    tokens = [PROMPT, PROMPT[::-1]]
    assert_same(tgd.models.load(tmp_path, hosts[:1])(Tensor(tokens)), reference(torch.tensor(tokens)).logits, atol=1e-3)


def test_splits_with_idle_devices_give_the_same_logits(hosts, tmp_path):
    """The tensor split has two key heads for three hosts."""
    expected = save_tiny_model(tmp_path, "qwen2")(torch.tensor([PROMPT])).logits
    pipeline = tgd.models.load(tmp_path, hosts, layers=[0, 2, 1])
    assert [block.device for block in pipeline.blocks] == [hosts[1], hosts[1], hosts[2]]
    for model in (pipeline, tgd.models.load(tmp_path, hosts, split="tensor")):
        assert_same(model(Tensor([PROMPT])), expected, atol=1e-3)
    for options in ({"layers": [1, 1]}, {"split": "ring"}, {"split": "tensor", "layers": [1, 1, 1]}):
        with pytest.raises(ValueError, match="layers"):
            tgd.models.load(tmp_path, hosts, **options)


def test_generation_stops_at_a_stop_token_or_when_the_context_is_full(hosts, tmp_path):
    expected = greedy(save_tiny_model(tmp_path, "mistral", sliding_window=7), PROMPT, 48 - len(PROMPT) + 1)
    generator = tgd.models.Generator(tgd.models.load(tmp_path, hosts))
    assert list(generator.generate(PROMPT, 1000)) == expected
    assert list(generator.generate(PROMPT, 1000, stop={expected[3]})) == expected[: expected.index(expected[3]) + 1]
    for prompt in ([], [100], [1] * 49):
        with pytest.raises(ValueError, match="prompt"):
            generator.generate(prompt, 1)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [(Sampling(0.5), [4, 16, 1, 9]), (Sampling(1, top_k=3), [2, 4, 0, 3]), (Sampling(1, top_p=0.6), [0, 4, 0, 3])],
)
def test_sampling_draws_from_the_right_distribution(cluster, sampling, weights):
    Tensor.manual_seed(0)
    logits = Tensor([2.0, 4.0, 1.0, 3.0]).log().expand(8000, 4)
    counts, weights = np.bincount(sampling.pick(logits).numpy().ravel(), minlength=4), np.array(weights)
    assert not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], 8000 * weights[weights > 0] / weights.sum()).pvalue > 0.01
