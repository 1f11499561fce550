"""Models that llama.cpp converted and quantised, against its logits and those of the models that they were."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from support.daemons import assert_refused, run_tgd
from support.gguf_models import peer
from support.gguf_models.files import FIXTURES, PROMPT, TEXTS, fixture, references, rewritten

import tgd
from tgd.models.matrices import Packed
from tgd.models.progress import silent
from tgd.models.sources import open_source

IN_FLOATS = sorted(key.removeprefix("transformers/") for key in references() if key.startswith("transformers/"))
QUANTIZED = sorted(path.stem for path in FIXTURES.glob("*-Q*.gguf"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In standard deviations of the logits. llama.cpp has GELU in 16 bits, and rounds activations to 8 for blocks.
EXACT, IN_HALVES, IN_BYTES = 1e-4, 3e-3, 0.1


def assert_near(logits, expected, tolerance):
    assert np.abs(logits - expected).max() < tolerance * expected.std()


def assert_logits_of(name, logits):
    assert_near(logits, references()[f"llama.cpp/{name}"], IN_BYTES if name in QUANTIZED else IN_HALVES)
    if name in IN_FLOATS:
        assert_near(logits, references()[f"transformers/{name}"], EXACT)


def logits_in_transformers(path, device):
    """Of the config and the tensors that the source gives, with no family of tgd's in between."""
    source = open_source(path)
    settings = json.loads(json.dumps(source.config()))
    tensors = source.tensors(None, device, None, silent)
    state = {name: torch.tensor(tensor.numpy()).float() for name, tensor in tensors.items()}
    for name in [name.removesuffix(".gate_proj.weight") for name in state if ".experts.gate_proj" in name]:
        state[f"{name}.gate_up_proj"] = torch.cat([state.pop(f"{name}.{x}_proj.weight") for x in ("gate", "up")], 1)
        state[f"{name}.down_proj"] = state.pop(f"{name}.down_proj.weight")
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    missing, unused = model.load_state_dict(state, strict=False)
    assert [type(model).__name__] == settings["architectures"]
    assert (missing, unused) == (["lm_head.weight"] * settings["tie_word_embeddings"], [])
    return model(torch.tensor([PROMPT])).logits[0, -1].detach().numpy()


@pytest.mark.parametrize("name", IN_FLOATS)
def test_a_file_gives_the_model_that_was_converted(cluster, name):
    assert_logits_of(name, logits_in_transformers(fixture(name), cluster.devices[0]))


@pytest.mark.parametrize(
    ("name", "split"),
    [
        pytest.param(name, split, marks=[pytest.mark.slow] * ((name, split) != ("wide-Q4_K_M", "pipeline")))
        for name in IN_FLOATS + QUANTIZED
        for split in ("pipeline", "tensor")
    ],
)
def test_it_runs_over_two_hosts(hosts, name, split):
    model = tgd.models.load(fixture(name), hosts[:2], split=split)
    assert isinstance(model.embedding, Packed) == (name in QUANTIZED)
    assert_logits_of(name, model(tgd.Tensor([PROMPT])).numpy()[0, -1])


def test_keys_that_the_converter_seldom_writes_are_followed(tmp_path):
    def config(name, **keys):
        keys = {f"{name}.{key.replace('__', '.')}": value for key, value in keys.items()}
        return open_source(rewritten(fixture(name), tmp_path / "model.gguf", keys)).config()

    yarn = config("qwen2", rope__scaling__attn_factor=2.0, rope__scaling__yarn_beta_fast=16.0)["rope_parameters"]
    assert (yarn["attention_factor"], yarn["beta_fast"]) == (pytest.approx(2 * (1 + np.log(8) / 10)), 16)
    assert config("qwen3", rope__scaling__type="none")["rope_parameters"]["rope_type"] == "default"
    old = config("qwen3", rope__scaling__type=None, rope__scaling__factor=None, rope__scale_linear=4.0)
    assert old["rope_parameters"] == {"rope_type": "linear", "rope_theta": 10000, "factor": 4}
    assert config("phi3", attention__sliding_window=7)["sliding_window"] == 7
    kinds = config("gemma2", attention__sliding_window_pattern=[False, True])["layer_types"]
    assert kinds == ["full_attention", "sliding_attention"]


def test_the_command_takes_a_lone_file_and_its_sampling_settings(hosts, tmp_path):
    keys = {"general.sampling.penalty_repeat": 1.5, "general.sampling.top_k": 20, "general.sampling.mirostat": 2}
    path = rewritten(fixture("wide-Q4_K_M"), tmp_path / "model.gguf", keys)
    settings = open_source(path).generation_config()
    assert (settings["repetition_penalty"], settings["top_k"]) == (1.5, 20)
    assert_refused(run_tgd("generate", path, "a", "--temperature", 1, "--hosts", hosts[0].host), "mirostat")


@pytest.mark.slow
@pytest.mark.skipif(not peer.IS_BUILT, reason="`make peers` builds llama.cpp")
def test_smollm2_in_a_mix_of_formats_answers_as_in_llama_cpp(hosts, tmp_path):
    path = peer.quantize(peer.LLAMA / "model.gguf", tmp_path / "SmolLM2-Q4_K_M.gguf", "Q4_K_M")
    question, tokenizer = "What is the capital of France?", tgd.models.load_tokenizer(path)
    prompt = tokenizer.encode(question, as_chat=True)
    assert prompt == tgd.models.load_tokenizer(SMOLLM2).encode(question, as_chat=True)
    assert list(map(tokenizer.encode, TEXTS)) == peer.tokens(path, TEXTS)
    addresses = f"{hosts[0].host}#0,{hosts[1].host}#0"
    report = json.loads(run_tgd("generate", path, question, "--chat", "--json", "--hosts", addresses).stdout)
    assert "Paris" in report["text"] and report["finish_reason"] == "stop"
    assert report["weight_bytes_sent"] < 1.01 * path.stat().st_size
    for made, token in enumerate(report["token_ids"][:8]):
        logits = peer.logits(path, prompt + report["token_ids"][:made])
        assert logits.max() - logits[token] < IN_BYTES * logits.std()


@pytest.mark.slow
@pytest.mark.skipif(not peer.IS_BUILT, reason="`make peers` builds llama.cpp")
def test_smollm2_in_floats_has_the_logits_of_its_safetensors(hosts, tmp_path):
    path = shutil.copy(peer.LLAMA / "model.gguf", tmp_path)
    tokens = tgd.Tensor([tgd.models.load_tokenizer(path).encode(TEXTS[0])], hosts[0])
    ours, expected = (tgd.models.load(name, hosts[:1])(tokens).numpy() for name in (path, SMOLLM2))
    assert_near(ours, expected, EXACT)
