"""Published and exported models against onnxruntime. The first run downloads about 700 MB."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from support.daemons import serving
from support.onnx_models import assert_agree, export, floats, reference

import tgd.onnx

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
FAMILIES = {
    "convnext": {"hidden_sizes": [16, 32, 32, 32], "depths": [1, 1, 1, 1]},
    "dinov2": SMALL | {"image_size": 32, "patch_size": 8},  # whose positions are resized
    "segformer": {"depths": [1, 1, 1, 1]},
    "swin": {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
    "deberta-v2": SMALL | {"vocab_size": 100, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "llama": SMALL | {"vocab_size": 100, "num_key_value_heads": 2, "use_cache": False},
}


def text(batch, length, vocabulary=30000):
    """Each row has one more token of padding than the last."""
    return {
        "input_ids": np.random.default_rng(length).integers(vocabulary, size=(batch, length)),
        "attention_mask": np.int64(np.arange(length) < length - np.arange(batch)[:, None]),
    }


def check(path, cases, devices=None, split=None):
    model, expected = tgd.onnx.load(path, devices, split=split), reference(path)
    for inputs in cases:
        assert_agree(model(inputs), expected(inputs), atol=1e-3)


@pytest.mark.parametrize(
    ("split", "shapes"),
    [
        (None, [(3, 20)]),
        pytest.param(None, [(1, 1), (1, 7), (2, 128), (8, 33)], marks=pytest.mark.slow),
        pytest.param("batch", [(1, 7), (2, 9), (7, 20)], marks=pytest.mark.slow),
        pytest.param("pipeline", [(1, 7), (3, 20)], marks=pytest.mark.slow),
    ],
)
def test_minilm(hosts, split, shapes):
    cases = [text(*shape) | {"token_type_ids": text(*shape, 2)["input_ids"]} for shape in shapes]
    check(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), cases, hosts if split else hosts[0], split)


@pytest.mark.slow
@pytest.mark.parametrize("opset", [None, 11])
def test_resnet_50(hosts, tmp_path, opset):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    cases = [{"pixel_values": floats(batch, 3, 224, 224)} for batch in (2, 1, 5)]
    path = export(tmp_path / "resnet.onnx", model, cases[0], opset)
    check(path, cases, hosts[0])
    check(path, cases[:1], hosts[:2], "pipeline" if opset else "batch")


@pytest.mark.slow
@pytest.mark.parametrize("opset", [None, 14])
def test_gpt2_also_on_daemons_that_hold_it_only_together(hosts, tmp_path, opset):
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    cases = [text(*shape, 50257) for shape in [(2, 7), (1, 1), (3, 20), (1, 128)]]
    path = export(tmp_path / "gpt2.onnx", model, cases[0], opset, use_cache=False)
    check(path, cases, hosts[0])
    limited = ("--listen", "127.0.0.1:0", "--insecure", "--memory-limit", "300M")
    with (
        serving(*limited) as (_, a),
        serving(*limited) as (_, b),
        serving(*limited) as (_, c),
        tgd.connect(a, b, c) as three,
    ):
        check(path, cases[:1], three.devices)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_other_families_with_random_weights(cluster, tmp_path, kind):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **FAMILIES[kind]))
    if "vocab_size" in FAMILIES[kind]:
        cases = [text(2, 7, 100), text(3, 70, 100)]
    else:
        cases = [{"pixel_values": floats(batch, 3, 64, 64)} for batch in (2, 3)]
    check(export(tmp_path / "model.onnx", model, cases[0], 17 if kind == "swin" else None), cases)
