"""q8_0 and q4_0, against the gguf package."""

import json
import math
import os
import pydoc_data.topics
import resource
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from support.daemons import assert_refused, run_tgd, serving
from support.models import greedy, save_tiny_model
from support.reference import assert_same, in_8_bits

import tgd
from tgd import Tensor
from tgd.models.matrices import Packed, pack
from tgd.models.placement import held_by
from tgd.models.quantizing import quantized
from tgd.runtime import settings

FORMATS = {"q8_0": gguf.GGMLQuantizationType.Q8_0, "q4_0": gguf.GGMLQuantizationType.Q4_0}
SMOL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", list(range(5, 25))
GPT2 = {"kind": "gpt2", "vocab_size": 100, "n_embd": 64, "n_head": 4, "n_layer": 1}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TGD_HOME", str(tmp_path / "home"))


def rounded_by_gguf(model, format):
    """The model, with each matrix whose inputs are whole blocks as gguf gives it back."""
    for name, parameter in model.named_parameters():
        rows = parameter.data.T if name.startswith("transformer.h.") and parameter.ndim == 2 else parameter.data
        if rows.ndim == 2 and rows.shape[1] % 32 == 0 and "wpe" not in name:
            blocks = gguf.quantize(rows.contiguous().numpy(), FORMATS[format])
            rows.copy_(torch.from_numpy(gguf.dequantize(blocks, FORMATS[format])))
    return model


def round_activations(model, split="pipeline"):
    """Has each quantised matrix take its inputs in 8 bits. A tensor split leaves those of GPT-2's c_attn in floats."""

    def hook(_, inputs):
        return torch.from_numpy(in_8_bits(inputs[0].detach().numpy())) if inputs[0].shape[-1] % 32 == 0 else None

    for name, module in model.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D") and not (split == "tensor" and name.endswith("c_attn")):
            module.register_forward_pre_hook(hook)
    return model


@pytest.mark.parametrize("format", FORMATS)
def test_blocks_are_those_of_gguf_and_unpack_to_the_same_bits(cluster, format):
    rng = np.random.default_rng(0)
    rows = np.float32(rng.standard_normal((64, 96)) * 10.0 ** rng.integers(-6, 4, (64, 1)))
    rows[0], rows[1], rows[2, ::2] = 0, -3, -rows[2, 1::2]  # no scale; one value; peaks of both signs
    rows[3] = np.tile([127, *(np.arange(31) - 15.5)], 3)  # halfway between codes
    rows[4] = np.tile([-8, *(np.arange(31) / 2 - 7.5)], 3)
    rows[5:20] = rows[5:20].astype(ml_dtypes.bfloat16)
    scales, codes = pack(rows, format)
    expected = gguf.quantize(rows, FORMATS[format])
    assert np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], -1).tobytes() == expected.tobytes()
    unpacked = Packed(Tensor(scales), Tensor(codes)).unpack()
    np.testing.assert_array_equal(unpacked.numpy(), gguf.dequantize(expected, FORMATS[format]))


@pytest.mark.parametrize("format", FORMATS)
def test_a_token_unpacks_its_weights_inside_the_matmul(cluster, format):
    matrix = Packed(*map(Tensor, pack(np.ones((48, 96)), format)))
    [kernel] = (Tensor(np.ones((1, 96), np.float32)) @ matrix.T).schedule()
    assert {matrix.codes.buffer, matrix.scales.buffer} <= set(kernel.reads)


@pytest.mark.parametrize(
    ("format", "split", "settings"),
    [
        ("q8_0", "pipeline", {"dtype": torch.bfloat16, "shard": "20KB"}),  # its down_proj is not whole blocks
        ("q4_0", "tensor", GPT2),  # whose heads are half a block
        pytest.param("q4_0", "tensor", {"hidden_size": 64, "intermediate_size": 96}, marks=pytest.mark.slow),
        pytest.param("q8_0", "pipeline", GPT2, marks=pytest.mark.slow),
    ],
)
def test_logits_are_those_of_transformers_with_weights_rounded_by_gguf(hosts, tmp_path, format, split, settings):
    reference = rounded_by_gguf(save_tiny_model(tmp_path, **settings), format)
    model = tgd.models.load(tmp_path, hosts[: 2 if split == "tensor" else 1], split=split, quantize=format)
    logits, expected = model(Tensor([PROMPT])).numpy(), reference(torch.tensor([PROMPT])).logits.detach().numpy()
    if model.embedding.panels:
        # Once one activation is rounded the other way, two runs part. So it is the size of the error that has to agree.
        emulated = round_activations(reference, split)(torch.tensor([PROMPT])).logits.detach().numpy()
        assert 0.7 < np.linalg.norm(logits - expected) / np.linalg.norm(emulated - expected) < 1.4
        model.blocks[0].attention_norm.weight.requires_grad = True  # the same panels then multiply floats
        logits = model(Tensor([PROMPT]))
    assert_same(logits, expected, atol=1e-3)


@pytest.mark.slow
def test_a_tensor_split_runs_the_kernels_of_one_device_on_each_part(cluster, hosts, tmp_path):
    save_tiny_model(tmp_path, hidden_size=128, intermediate_size=160, num_hidden_layers=1, vocab_size=101)
    whole, split = (tgd.models.load(tmp_path, hosts[:count], split="tensor", quantize="q8_0") for count in (1, 2))
    for ours, theirs in ((split.blocks[0].down.weight, whole.blocks[0].down.weight), (split.head, whole.head)):
        assert len(ours.panels.parts) == 2
        assert held_by(ours).total() <= 2 * held_by(theirs).total() - ours.codes.nbytes() // 2
        assert np.array_equal(ours.unpack().numpy(), theirs.unpack().numpy())
    tokens = [list(tgd.models.Generator(model).generate(PROMPT, 12)) for model in (whole, split)]
    assert tokens[0] == tokens[1]
    tgd.nn.state.load_state_dict(split, tgd.nn.state.get_state_dict(whole))
    assert split.head.panels and list(tgd.models.Generator(split).generate(PROMPT, 12)) == tokens[0]


def test_the_command_sends_packed_weights(hosts, tmp_path):
    reference = rounded_by_gguf(
        save_tiny_model(tmp_path, hidden_size=128, intermediate_size=256, num_hidden_layers=1), "q4_0"
    )
    command = ("generate", tmp_path, "w1 w2", "--hosts", hosts[0], "--max-tokens", 6, "--json", "--quantize")
    report = json.loads(run_tgd(*command, "q4_0").stdout)
    assert report["token_ids"] == greedy(reference, [5, 6], 6)
    assert report["weight_bytes_sent"] < 0.16 * (tmp_path / "model.safetensors").stat().st_size
    assert_refused(run_tgd(*command, "q5_1"), "q8_0", "q4_0")


def test_a_model_is_quantised_once_unless_it_or_the_cached_file_changes(cluster, tmp_path):
    def codes():
        return tgd.models.load(tmp_path, cluster.devices[:1], quantize="q8_0").embedding.codes.numpy()

    save_tiny_model(tmp_path)
    first = codes()
    [cached] = (settings.cache() / "quantized").iterdir()
    written = cached.stat()
    assert (codes() == first).all()
    assert (cached.stat().st_ino, cached.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    os.truncate(cached, written.st_size - 1)
    assert (codes() == first).all()
    source = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({name: -array for name, array in safetensors.numpy.load_file(source).items()}, source)
    assert (codes() == -first).all()
    assert list(cached.parent.iterdir()) == [cached]


@pytest.fixture
def make_entry(tmp_path):
    """Gives the cached file of one matrix, and notes what was reported meanwhile."""
    safetensors.numpy.save_file({"w": np.float32(np.arange(8192).reshape(64, 128))}, source := tmp_path / "source")

    def make():
        make.reports = {}
        return quantized([source], "q8_0", lambda name: 1, lambda what, *far: make.reports.update({what: far}))

    return make


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_damaged_entry_is_made_again(make_entry, has_checksum):
    whole = (path := make_entry()).read_bytes()
    assert make_entry.reports["quantising"] == (8192 * 34 // 32,) * 2
    flipped = whole[:-5000] + bytes([whole[-5000] ^ 1]) + whole[-4999:]
    for damaged in (flipped, whole[:-4096] + bytes(4096), whole.replace(b'"I8"', b'"U8"'), whole + b"0", b""):
        path.write_bytes(damaged)
        if not has_checksum:
            shutil.rmtree(settings.cache() / "checksums-1")
        assert make_entry().read_bytes() == whole
    make_entry()
    assert "quantising" not in make_entry.reports


def test_a_write_that_fails_midway_names_the_file_and_leaves_nothing(make_entry):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            make_entry()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {settings.cache() / 'quantized'}" in str(raised.value)
    assert not list((settings.cache() / "quantized").iterdir())


def test_a_state_dict_has_ggmls_layout_and_reaches_captured_graphs_when_it_is_loaded(cluster, tmp_path):
    reference = save_tiny_model(tmp_path, num_hidden_layers=1)
    model = tgd.models.load(tmp_path, cluster.devices[:1], quantize="q4_0")
    state, forward, tokens = tgd.nn.state.get_state_dict(model), tgd.jit(model), Tensor([PROMPT])
    before = forward(tokens).numpy()
    expected = pack(reference.lm_head.weight.detach().numpy(), "q4_0")
    for name, part in zip(("head.scales", "head.codes"), expected):
        assert_same(state[name], part, 0, 0)
    assert not [name for name in state if "panels" in name]
    tgd.nn.state.load_state_dict(model, state | {"head.scales": -2 * expected[0]})
    assert_same(forward(tokens), -2 * before)


def test_a_wrong_format_and_an_unwritable_cache_are_named(cluster, tmp_path):
    save_tiny_model(tmp_path)
    with pytest.raises(ValueError, match="q8_0 or q4_0, not to 'q2'"):
        tgd.models.load(tmp_path, quantize="q2")
    (tmp_path / "home").write_text("a file")
    with pytest.raises(OSError, match=r"cannot write .*quantized.*TGD_HOME"):
        tgd.models.load(tmp_path, quantize="q8_0")


@pytest.mark.slow
def test_q8_0_keeps_smollm2s_perplexity_in_little_more_than_half_the_memory(cluster):
    """The text is from the Python language reference."""
    text = " ".join(pydoc_data.topics.topics["objects"].split() + pydoc_data.topics.topics["naming"].split())
    tokens = np.reshape(tgd.models.load_tokenizer(SMOL).encode(text)[:2048], (4, 1, 512)).astype(np.int32)
    figures = {}
    for format in (None, "q8_0", "q4_0"):
        before = cluster.stats()["memory_used"]
        model = tgd.models.load(SMOL, cluster.devices[:1], quantize=format)
        memory = cluster.stats()["memory_used"] - before
        losses = [model(row[:, :-1]).sparse_categorical_crossentropy(row[:, 1:]).item() for row in map(Tensor, tokens)]
        figures[format] = math.exp(np.mean(losses)), memory
        print(f"{format or 'bf16'}: perplexity {figures[format][0]:.3f} in {memory / 1e6:.1f} MB")
        del model
    perplexity, memory = np.divide(figures["q8_0"], figures[None])
    assert abs(perplexity - 1) < 0.02 and memory < 0.6
    assert figures["q4_0"][1] < 0.3 * figures[None][1]


def test_a_cpu_needs_no_room_for_a_matrix_in_floats(tmp_path):
    """The weights take 9 MiB, and two of the largest matrices would take 32 MiB as floats."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1, "max_position_embeddings": 256}
    reference = round_activations(rounded_by_gguf(save_tiny_model(tmp_path / "model", **sizes), "q4_0"))
    prompt = [number % 97 for number in range(200)]
    limited = "--listen", "127.0.0.1:0", "--insecure", "--memory-limit", "28M"
    with serving(*limited, TGD_BACKEND="cpu") as (_, address), tgd.connect(address):
        generator = tgd.models.Generator(tgd.models.load(tmp_path / "model", quantize="q4_0"))
        assert list(generator.generate(prompt, 3)) == greedy(reference, prompt, 3)
