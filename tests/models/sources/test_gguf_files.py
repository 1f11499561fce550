"""GGUF files as people have them: renamed, in shards, cut short, damaged, or with what tgd cannot follow."""

import random
import shutil
import struct

import gguf
import numpy as np
import pytest
from support.gguf_models.files import FIXTURES, contents, fixture, rewritten

import tgd
from tgd.models.sources import open_source

LLAMA = fixture("llama")
WHOLE = LLAMA.read_bytes()
SHARDS = sorted(FIXTURES.glob("mistral-*.gguf"))


def opened(path):
    source = open_source(path)
    return source.config(), source.generation_config(), source.vocabulary().encode("a b", True)


def with_number(after, layout, number, skip=0):
    """The file, with this number in the place of one that follows some bytes of its header."""
    at = WHOLE.index(after) + len(after) + skip
    return WHOLE[:at] + struct.pack(layout, number) + WHOLE[at + struct.calcsize(layout) :]


def test_a_file_is_known_by_its_contents_whatever_its_name(tmp_path):
    for name in ("sha256-0a1b", "a model:Q4.GGUF", "lone-00001-of-00002.gguf"):
        assert opened(shutil.copy(LLAMA, tmp_path / name)) == opened(LLAMA)
    with pytest.raises(tgd.FormatError, match=r"there is no file .*absent\.gguf"):
        open_source(tmp_path / "absent.gguf")


DAMAGES = {
    "does not start with GGUF": b"version https://git-lfs.github.com/spec/v1\n",
    "not a GGUF file": b"",
    "version 1 of GGUF": with_number(b"GGUF", "<I", 1),
    "big-endian": with_number(b"GGUF", ">I", 3),
    "claims 1,099,511,627,776 tensors": with_number(b"GGUF", "<Q", 1 << 40, skip=4),
    "claims 18,446,744,073,709,551,615 keys": with_number(b"GGUF", "<Q", 2**64 - 1, skip=12),
    "header runs past the end": with_number(b"GGUF", "<Q", 2**63, skip=20),
    "arrays claim 4,29": with_number(b"tokenizer.ggml.tokens", "<Q", 1 << 32, skip=8),
    "unknown type 9": with_number(b"tokenizer.ggml.tokens", "<I", 9, skip=4),
    "token_embd.weight has 1,000 dimensions": with_number(b"token_embd.weight", "<I", 1000),
    "token_embd.weight has the empty shape": with_number(b"token_embd.weight", "<Q", 0, skip=4),
    "overlaps token_embd.weight": with_number(b"token_embd.weight", "<Q", 1 << 60, skip=12),
    "not whole blocks of Q4_K": with_number(b"token_embd.weight", "<I", 12, skip=20),
    "does not start at a multiple of 32": with_number(b"token_embd.weight", "<Q", 1, skip=24),
    "no tensor has the 9,600 bytes between token_embd.weight and": with_number(b"token_embd.weight", "<I", 8, skip=20),
    "tensors end at byte": WHOLE[:-40],
    "truncated": WHOLE[:3000],
    "tensor 'blk.0.ffn_up.weight' twice": WHOLE.replace(b"blk.1.ffn_up.weight", b"blk.0.ffn_up.weight"),
    "token_embd.weight as IQ2_XXS": with_number(b"token_embd.weight", "<I", 16, skip=20),
    "token_embd.weight as type 99": with_number(b"token_embd.weight", "<I", 99, skip=20),
}


@pytest.mark.parametrize("words", DAMAGES)
def test_damage_is_named(tmp_path, words):
    (path := tmp_path / "model.gguf").write_bytes(DAMAGES[words])
    with pytest.raises(tgd.FormatError, match=rf"model\.gguf.*{words}"):
        opened(path)


def test_bytes_after_the_last_tensor_are_told_of(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(WHOLE + bytes(32))
    with pytest.warns(UserWarning, match=r"model\.gguf may be damaged: it has 32 bytes after its last tensor"):
        assert opened(path) == opened(LLAMA)


@pytest.mark.filterwarnings("ignore:.*after its last tensor")
def test_damage_anywhere_in_the_header_gives_no_other_error(tmp_path):
    draw, path, refused = random.Random(0), tmp_path / "model.gguf", 0
    places = [*range(WHOLE.index(b"<0x01>")), *range(WHOLE.index(b"bos_token_id"), gguf.GGUFReader(LLAMA).data_offset)]
    for at in draw.sample(places, 300):
        path.write_bytes(WHOLE[:at] + draw.randbytes(1) + WHOLE[at + 1 :])
        try:
            opened(path)
        except tgd.FormatError:
            refused += 1
    assert refused > 150


def test_shards_are_all_there_and_in_their_places(tmp_path):
    first, second, third = (shutil.copy(path, tmp_path) for path in SHARDS)
    assert open_source(first).config()["num_hidden_layers"] == 2
    for words, path in [
        (f"is shard 2 of 3: give the first, {SHARDS[0].name}", second),
        ("has to end in -00001-of-00003.gguf", shutil.copy(first, tmp_path / "renamed.gguf")),
    ]:
        with pytest.raises(tgd.FormatError, match=words):
            open_source(path)
    shutil.move(third, second)
    with pytest.raises(tgd.FormatError, match=f"{SHARDS[2].name} is missing"):
        open_source(first)
    shutil.copy(SHARDS[2], third)
    with pytest.raises(tgd.FormatError, match=f"{SHARDS[1].name} is not shard 2"):
        open_source(first)


def test_a_shard_without_its_output_layer_does_not_tie_the_model(tmp_path):
    for shard in SHARDS:
        rewritten(shard, tmp_path / shard.name, {"general.architecture": "llama"}, {"output.weight": None})
    with pytest.raises(tgd.FormatError, match="should have 21 tensors, not 20"):
        open_source(tmp_path / SHARDS[0].name)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.architecture": "mamba"}, "'mamba'; tgd runs"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.attention.clamp_kqv": 8.0}, "llama.attention.clamp_kqv"),
        ({"llama.attention.value_length": 4}, "llama.attention.value_length"),
        ({"llama.attention.head_count": [4, 2]}, "llama.attention.head_count"),
        ({"llama.attention.head_count_kv": 3}, r"keys of .*model\.gguf .* can run: its heads do not divide"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, "llama.attention.layer_norm_rms_epsilon"),
        ({"llama.attention.layer_norm_rms_epsilon": -1e-5}, "llama.attention.layer_norm_rms_epsilon"),
        ({"llama.rope.scaling.factor": float("inf")}, "llama.rope.scaling.factor"),
        ({"llama.attention.key_length": 1 << 31, "llama.attention.value_length": None}, "attn_output"),
        ({"llama.block_count": 1 << 40}, "it has 2 blocks"),
        ({"llama.context_length": None}, "lacks the key llama.context_length"),
        ({"llama.expert_count": 1 << 31}, "ffn_gate_inp"),
        ({"llama.rope.dimension_count": 4}, "llama.rope.dimension_count"),
        ({"llama.rope.scaling.type": "dynamic"}, "'dynamic'"),
        ({"llama.something_new": 1}, "llama.something_new"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(tmp_path, keys, words):
    with pytest.raises(tgd.FormatError, match=words):
        open_source(rewritten(LLAMA, tmp_path / "model.gguf", keys)).config()


def test_keys_that_change_nothing_are_passed_over(tmp_path):
    keys = {"llama.attention.causal": True, "llama.expert_count": 0, "someone.url": "x", "general.alignment": 256}
    assert opened(rewritten(LLAMA, tmp_path / "model.gguf", keys)) == opened(LLAMA)


def test_a_tensor_that_is_missing_or_would_go_unused_is_named(cluster, tmp_path):
    gains = contents(LLAMA)[1]["output_norm.weight"]
    for words, tensors in [
        ("blk.0.attn_q_norm.weight", {"blk.0.attn_q_norm.weight": gains}),
        ("blk.2.attn_norm.weight", {"blk.2.attn_norm.weight": gains}),
        ("lack layers.1.mlp.up_proj.weight", {"blk.1.ffn_up.weight": None}),
        ("blk.0.attn_k.weight does not fit", {"blk.0.attn_k.weight": np.zeros((3, 32), np.float16)}),
    ]:
        path = rewritten(LLAMA, tmp_path / "model.gguf", tensors=tensors | {"rope_freqs.weight": None})
        with pytest.raises(tgd.FormatError, match=words):
            tgd.models.load(path, cluster.devices[:1])
    with pytest.raises(ValueError, match="quantize is for safetensors"):
        tgd.models.load(fixture("qwen2"), cluster.devices[:1], quantize="q8_0")
