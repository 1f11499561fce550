"""Adapters that PEFT wrote: each setting is followed or refused."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from support.adapters import FAMILIES, in_peft, logits_of, save_with_peft
from support.daemons import assert_refused, run_tgd
from support.models import greedy, save_tiny_model
from support.reference import assert_same

import tgd
from tgd import nn
from tgd.models import load, save, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
Q = "base_model.model.model.layers.0.self_attn.q_proj"
LAYERS = {"target_modules": ["q_proj", "model.layers.1.mlp.down_proj"], "layers_to_transform": [0]}
SLOW = {
    "all linear": {"target_modules": "all-linear", "exclude_modules": ["k_proj", "0.mlp.up_proj"]},
    "regular expressions": {"target_modules": r".*\.(q|v)_proj", "exclude_modules": r".*\.1\..*v_proj"},
    "a pattern of layers": {"target_modules": ["q_proj"], "layers_to_transform": 1, "layers_pattern": "layers"},
    "ranks": {"rank_pattern": {r"1\..*q_proj": 2, "q_proj": 6}, "init_lora_weights": "gaussian"},
    "the tied output layer": {"target_modules": ["lm_head"]},
    "a copy of the output layer": {"modules_to_save": ["lm_head"]},
    "a copy of the embedding": {"modules_to_save": ["embed_tokens", "norm", "input_layernorm"]},
    "copies of both": {"modules_to_save": ["embed_tokens", "lm_head", "1.mlp"], "target_modules": "all-linear"},
    "all biases": {"kind": "gpt2", "bias": "all"},
    "its layers' biases": {"kind": "qwen2", "bias": "lora_only"},
    "a copy of Gemma's norm": {"kind": "gemma2", "modules_to_save": ["norm"]},
    "transposed layers": {"kind": "gpt2", "target_modules": "all-linear", "fan_in_fan_out": True},
}


@pytest.fixture(scope="module")
def written(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    settings = {"use_rslora": True, "alpha_pattern": {"down_proj": 3}, "lora_dropout": 0.5}
    return folder, save_with_peft(llama, folder, **LAYERS, **settings)


@pytest.fixture
def adapter(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "an adapter")


def test_it_has_pefts_logits_and_only_the_adapter_is_left_to_train(llama, written, adapter, hosts):
    (config := adapter / "adapter_config.json").write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    model = load(llama, hosts[:2], None, adapter)
    assert_same(logits_of(model), logits_of(written[1]), atol=1e-3)
    assert [p.shape for p in nn.optim.SGD(nn.state.get_parameters(model)).params] == [
        (4, 32),
        (32, 4),
        (4, 64),
        (32, 4),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", SLOW)
def test_settings_are_followed_and_saved_again(hosts, tmp_path, case):
    settings = dict(SLOW[case])
    kind = settings.pop("kind", "llama")
    save_tiny_model(base := tmp_path / "base", kind, **FAMILIES[kind])
    expected = logits_of(save_with_peft(base, tmp_path / "theirs", **settings))
    model = load(base, hosts[:1], adapter=tmp_path / "theirs")
    save_adapter(model, tmp_path / "ours")
    save(model, tmp_path / "merged")
    for each in (model, in_peft(base, tmp_path / "ours"), load(tmp_path / "merged", hosts[:1])):
        assert_same(tgd.Tensor(logits_of(each)), expected, atol=1e-3)


def test_an_adapter_in_bfloat16_is_trained_in_float32(llama, adapter, hosts):
    tensors = safetensors.torch.load_file(path := adapter / "adapter_model.safetensors")
    safetensors.torch.save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, path)
    term = load(llama, hosts[:1], adapter=adapter).linears()["model.layers.0.self_attn.q_proj"].adapter
    assert term.a.dtype is tgd.dtypes.float32
    assert_same(term.a, tensors[f"{Q}.lora_A.weight"].bfloat16().float(), 0, 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(({key: True}, key) for key in ("use_dora", "lora_bias", "use_qalora", "ensure_weight_tying", "of_next_year")),
        *(({key: [1]}, key) for key in ("trainable_token_indices", "alora_invocation_tokens", "layer_replication")),
        *(({"init_lora_weights": start}, start) for start in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"r": 0}, r"\$\.r"),
        ({"lora_alpha": float("inf")}, "lora_alpha"),
        ({"r": 8}, r"is \[4, 32\], and a rank of 8 needs \[8, 32\]"),
        ({"layers_to_transform": [0, 1]}, "lacks model.layers.1.self_attn.q_proj.lora_A"),
        ({"target_modules": ["q_proj"]}, "down_proj.lora_A.weight, which belongs to none"),
        ({"target_modules": ".*q_proj"}, "layers_to_transform"),
        ({"rank_pattern": {"(": 2}}, "bad regular expression"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(llama, adapter, hosts, settings, words):
    (config := adapter / "adapter_config.json").write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(tgd.FormatError, match=words):
        load(llama, hosts[:1], adapter=adapter)


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        (f"{Q}.lora_magnitude_vector", [32], "lora_magnitude_vector"),
        (f"{Q}.base_layer.bias", [32], "q_proj.base_layer.bias"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", [4, 100], "lora_embedding_A.*only linear layers"),
        ("base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight", [4, 32], "does not adapt experts"),
        ("base_model.model.lm_head.weight", [102, 32], r"\[102, 32\], and the model has 100 tokens"),
    ],
)
def test_no_stored_tensor_is_left_unused(llama, adapter, hosts, name, shape, words):
    tensors = safetensors.torch.load_file(path := adapter / "adapter_model.safetensors")
    safetensors.torch.save_file(tensors | {name: torch.ones(shape)}, path)
    with pytest.raises(tgd.FormatError, match=words):
        load(llama, hosts[:1], adapter=adapter)


def test_what_is_not_an_adapter_is_refused(llama, adapter, hosts):
    def assert_says(words, name=llama, adapter=adapter):
        with pytest.raises(tgd.FormatError, match=words):
            load(name, hosts[:1], adapter=adapter)

    assert_says("has no adapter_config.json", adapter=llama)
    assert_says("is an adapter, not a model", adapter, None)
    (path := adapter / "adapter_model.safetensors").write_bytes(path.read_bytes()[:-9])
    assert_says("is damaged")
    assert_says("give the folder that holds .*adapter_config.json", adapter=path)
    path.rename(path.with_suffix(".bin"))
    assert_says("only adapter_model.bin")
    (adapter / "adapter_config.json").unlink()
    (path := adapter / "lora-F16.gguf").write_bytes(b"GGUF")
    for name in (path, adapter):
        assert_says("tgd takes an adapter only in PEFT's format", adapter=name)


@pytest.mark.slow
def test_the_command_takes_an_adapter_by_its_name_on_the_hub(llama, written, hosts, tmp_path):
    """The Hub's cache has it, so nothing is downloaded."""
    repository, revision = tmp_path / "models--someone--adapter", "0" * 40
    shutil.copytree(written[0], repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    command = "generate", llama, "w1 w2", "--hosts", f"{hosts[0].host}#0", "--max-tokens", 5, "--json"
    flags = "--adapter", "someone/adapter", "--dtype", "float32"
    result = run_tgd(*command, *flags, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert json.loads(result.stdout)["token_ids"] == greedy(written[1], [5, 6], 5)
    assert_refused(run_tgd(*command, "--adapter", llama), "has no adapter_config.json")
