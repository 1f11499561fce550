"""Each kind of model, file and sampling, on tiny models."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from scipy import stats
from support.models import greedy, save_tiny_model
from support.reference import assert_same

import tgd
from tgd import Tensor
from tgd.models.sampling import Sampling, draw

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
SPLIT = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("qwen2", "gemma3_text", "phi3", "qwen2_moe")]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_transformers(hosts, tmp_path, family):
    reference = save_tiny_model(tmp_path, **FAMILIES[family])
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard" in FAMILIES[family])
    tokens = [PROMPT, PROMPT[::-1]]
    assert_same(tgd.models.load(tmp_path, hosts[:1])(Tensor(tokens)), reference(torch.tensor(tokens)).logits, atol=1e-3)


def change_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def test_a_stored_head_is_used_unless_it_is_the_embedding(hosts, tmp_path):
    save_tiny_model(tmp_path)
    change_config(tmp_path, tie_word_embeddings=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight
    assert_same(tgd.models.load(tmp_path, hosts[:1]).head, expected, 0, 0)
    tensors = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    safetensors.torch.save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    model = tgd.models.load(tmp_path, hosts[:1])
    assert model.head is model.embedding


def test_rope_scaling_wins_and_says_what_it_drops(hosts, tmp_path):
    save_tiny_model(tmp_path, "qwen3", head_dim=8, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    change_config(tmp_path, rope_scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32})
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).model.rotary_emb
    with pytest.warns(UserWarning, match="rope_theta is 10000 and not 1000000"):
        model = tgd.models.load(tmp_path, hosts[:1])
    assert_same(model.blocks[0].rotary.frequencies, expected.inv_freq)
    assert (model.blocks[0].rotary.gain, model.context) == (pytest.approx(expected.attention_scaling), 128)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters differ"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 32 layers"),
        ({"layer_types": ["chunked_attention"] * 32}, "chunked_attention"),
        ({"per_layer_config": {"0": {"sliding_window": 4}}}, "per_layer_config"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]}}, "have to be 64 numbers"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5.0}}, "rope_parameters have rope_theta"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok is 9, and it has 8"),
        ({"model_type": "phi3", "sliding_window": 9, "layer_types": ["full_attention"] * 32}, "layer_types disagree"),
        ({"is_causal": False}, "is_causal"),
        ({"transformers_weights": "../other.safetensors"}, "transformers_weights"),
        ({}, "only pytorch_model.bin"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(cluster, tmp_path, settings, words):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"} | settings))
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(tgd.FormatError, match=words):
        tgd.models.load(tmp_path)
    with pytest.raises(tgd.FormatError, match="is a PyTorch pickle"):
        tgd.models.load(tmp_path / "pytorch_model.bin")


def test_splits_with_idle_devices_give_the_same_logits(hosts, tmp_path):
    """The tensor split has two key heads for three hosts."""
    expected = save_tiny_model(tmp_path, "qwen2")(torch.tensor([PROMPT])).logits
    pipeline = tgd.models.load(tmp_path, hosts, layers=[0, 2, 1])
    assert [block.device for block in pipeline.blocks] == [hosts[1], hosts[1], hosts[2]]
    for model in (pipeline, tgd.models.load(tmp_path, hosts, split="tensor")):
        assert_same(model(Tensor([PROMPT])), expected, atol=1e-3)
    for options in ({"layers": [1, 1]}, {"split": "ring"}, {"split": "tensor", "layers": [1, 1, 1]}):
        with pytest.raises(ValueError, match="layers" if "layers" in options else "'ring'"):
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
    [
        (Sampling(0.5), [4, 16, 1, 9]),
        (Sampling(1, top_k=3), [2, 4, 0, 3]),
        (Sampling(1, top_p=0.6), [0, 4, 0, 3]),
        (Sampling(1, min_p=0.4), [2, 4, 0, 3]),
    ],
)
def test_sampling_draws_from_the_right_distribution(cluster, sampling, weights):
    logits = Tensor([2.0, 4.0, 1.0, 3.0]).log().expand(8000, 4)
    settings = Tensor(
        [sampling.settings(1 - chance) for chance in np.random.default_rng(0).random(8000)], dtype="float32"
    )
    counts, weights = np.bincount(draw(logits, settings).numpy().ravel(), minlength=4), np.array(weights)
    assert not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], 8000 * weights[weights > 0] / weights.sum()).pvalue > 0.01


@pytest.mark.parametrize("family", ["gpt2", "mixtral", *SPLIT])
def test_a_model_lists_its_linear_layers_and_weights_as_transformers_has_them(hosts, tmp_path, family):
    reference = save_tiny_model(tmp_path, **FAMILIES.get(family, {"kind": family, "num_hidden_layers": 1}))
    model = tgd.models.load(tmp_path, hosts[:2], split="pipeline" if family in ("gpt2", "mixtral") else "tensor")
    kinds = torch.nn.Linear, transformers.pytorch_utils.Conv1D
    expected = {name: module.weight.shape for name, module in reference.named_modules() if isinstance(module, kinds)}
    linears = [each for each in model.linears().values() if not each.is_router]
    assert {each.name: (each.outputs, each.inputs)[:: -1 if each.is_transposed else 1] for each in linears} == expected
    stored, listed = {}, dict(model.stored_weights())
    for path in tmp_path.glob("*.safetensors"):
        stored |= safetensors.torch.load_file(path)
    assert listed.keys() == stored.keys()
    for name, weight in listed.items():
        assert_same(weight.numpy().astype(np.float32), stored[name].float().numpy(), atol=1e-6)
