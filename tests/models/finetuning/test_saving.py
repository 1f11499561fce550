"""`tgd.models.save`, and `dtype=` at load."""

import errno
import json
import resource
import shutil
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support.adapters import FAMILIES, in_peft, in_transformers, logits_of, randomize
from support.models import save_tiny_model
from support.reference import assert_same

import tgd
from tgd import nn
from tgd.models import add_lora, load, save, save_adapter
from tgd.models.finetuning import saving

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")


def weights_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(path).items()}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_equal_weights(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_a_model_is_saved_as_it_was_loaded(hosts, tmp_path, split):
    save_tiny_model(base := tmp_path / "base", "qwen2", torch.bfloat16, **FAMILIES["qwen2"])
    (base / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}")
    (base / "generation_config.json").write_text('{"eos_token_id": [1, 3], "repetition_penalty": 1.5}')
    save(load(base, hosts[:2], split=split), saved := tmp_path / "new/model", shard_bytes=20_000)
    assert_equal_weights(weights_in(saved), weights_in(base))
    assert len(list(saved.glob("model-*-of-*.safetensors"))) > 1
    assert in_transformers(saved).generation_config.repetition_penalty == 1.5
    assert transformers.AutoConfig.from_pretrained(saved).dtype is torch.bfloat16
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (saved / name).read_bytes() == (base / name).read_bytes()
    assert_same(load(saved, hosts[:1]).head, weights_in(base)["lm_head.weight"], 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gemma3"])  # which loses its vision
def test_each_family_is_saved_under_the_names_that_it_came_with(hosts, tmp_path, family):
    save_tiny_model(base := tmp_path / "base", family, torch.bfloat16, **FAMILIES[family])
    save(load(base, hosts[:2], split="tensor"), tmp_path / "saved")
    assert_equal_weights(weights_in(tmp_path / "saved"), weights_in(base))


def test_an_adapter_on_a_tied_output_layer_is_merged_into_that_alone(llama, hosts, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_PIECE", 50 * 32)
    model = load(llama, hosts[:1])
    randomize(add_lora(model, rank=4, targets=["q_proj", "lm_head"]))
    save_adapter(model, tmp_path / "adapter")
    save(model, tmp_path / "merged")
    expected = logits_of(in_peft(llama, tmp_path / "adapter"))
    np.testing.assert_allclose(logits_of(in_transformers(tmp_path / "merged")), expected, atol=1e-4)
    with pytest.raises(ValueError, match="holds an adapter"):
        save(model, tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_quantised_weights_are_saved_as_the_floats_that_they_stand_for(hosts, tmp_path, monkeypatch, family):
    monkeypatch.setattr(saving, "_PIECE", 1000)
    save_tiny_model(base := tmp_path / "base", family, **FAMILIES[family])
    save(load(base, hosts[:2], quantize="q4_0"), tmp_path / "saved")
    expected, kind = weights_in(base), gguf.GGMLQuantizationType.Q4_0
    for name, weight in expected.items():
        if weight.ndim == 2 and "wpe" not in name:
            rows = weight.T if ".c_" in name else weight
            rows[:] = torch.tensor(gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), kind), kind))
    assert_equal_weights(weights_in(tmp_path / "saved"), expected)


def test_it_replaces_the_model_that_it_came_from_and_nothing_else(llama, hosts, tmp_path):
    save(load(llama, hosts[:1]), tmp_path, shard_bytes=40_000)
    (tmp_path / "notes.txt").write_text("mine")
    model = load(tmp_path, hosts[:1])
    model.embedding.replace(tgd.Tensor(np.ones((100, 32), np.float32), hosts[0]))
    save(model, tmp_path, dtype="float16")
    names = ["config.json", "generation_config.json", "model.safetensors", "notes.txt", "tokenizer.json"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    expected = weights_in(llama) | {"model.embed_tokens.weight": torch.ones(100, 32)}
    assert_equal_weights(weights_in(tmp_path), {name: weight.half() for name, weight in expected.items()})
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"


def test_a_full_disk_leaves_the_folder_as_it_was(llama, hosts, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    model, before, limits = load(folder, hosts[:1]), contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        for target in (folder, tmp_path / "new"):
            with pytest.raises(OSError, match=f"too large: '{target}'"):
                save(model, target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing", [2, 6])
def test_files_are_put_back_if_one_cannot_be_moved(llama, hosts, tmp_path, monkeypatch, failing):
    model, before = load(shutil.copytree(llama, tmp_path, dirs_exist_ok=True), hosts[:1]), contents(tmp_path)
    rename, calls = Path.rename, iter(range(100))

    def rename_or_fail(source, target):
        if next(calls) == failing:
            raise OSError(errno.EIO, "the disk failed")
        rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(OSError, match="the disk failed"):
        save(model, tmp_path, dtype="float16")
    assert contents(tmp_path) == before


def test_weights_are_saved_even_if_their_first_folder_is_gone(llama, hosts, tmp_path):
    model = load(shutil.copytree(llama, tmp_path / "first"), hosts[:1])
    shutil.rmtree(tmp_path / "first")
    with pytest.warns(UserWarning, match="without its tokenizer"):
        save(model, tmp_path)
    assert_equal_weights(weights_in(tmp_path), weights_in(llama))


@pytest.mark.slow
def test_the_client_holds_only_a_piece_of_the_weights(hosts, tmp_path):
    save_tiny_model(tmp_path / "base", vocab_size=1 << 20, num_hidden_layers=1, tie_word_embeddings=True)
    model = load(tmp_path / "base", hosts[:1])
    tracemalloc.start()
    try:
        save(model, tmp_path / "saved")
        assert tracemalloc.get_traced_memory()[1] < model.embedding.nbytes() / 2
    finally:
        tracemalloc.stop()
    assert_equal_weights(weights_in(tmp_path / "saved"), weights_in(tmp_path / "base"))


@pytest.mark.parametrize(
    ("stored", "wanted"), [("bfloat16", "float32"), ("float32", "bfloat16"), ("bfloat16", "float16")]
)
def test_dtype_converts_the_weights_as_pytorch_does(hosts, tmp_path, stored, wanted):
    save_tiny_model(base := tmp_path / "base", dtype=getattr(torch, stored), **FAMILIES["llama"])
    model = load(base, hosts[:2], wanted, split="tensor")
    assert {w.dtype.name for w in nn.state.get_parameters(model) if w.requires_grad is not False} == {wanted}
    save(model, tmp_path / "saved")
    expected = {name: weight.to(getattr(torch, wanted)) for name, weight in weights_in(base).items()}
    assert_equal_weights(weights_in(tmp_path / "saved"), expected)


def test_a_type_that_cannot_hold_the_weights_is_refused(llama, hosts, tmp_path):
    for dtype in ("int8", "auto", "float64"):
        with pytest.raises(ValueError, match=f"dtype is .*not '{dtype}'"):
            load(llama, hosts[:1], dtype)
    weights = weights_in(shutil.copytree(llama, tmp_path, dirs_exist_ok=True))
    weights["model.norm.weight"][3] = 1e5
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    for convert in (lambda: load(tmp_path, dtype="float16"), lambda: save(load(tmp_path), tmp_path, dtype="float16")):
        with pytest.raises(ValueError, match=r"model\.norm\.weight has values too large for float16"):
            convert()
