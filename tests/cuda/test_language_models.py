"""Llamas on the CUDA back end, against transformers."""

import gguf
import numpy as np
import pytest
import torch
from support.models import greedy, save_tiny_model

import tgd
from tgd import Tensor, Variable
from tgd.runtime.devices import MATMULS


def test_a_tiny_llama_gives_the_tokens_of_transformers(hosts, tmp_path):
    reference = save_tiny_model(tmp_path, num_hidden_layers=2)
    generator = tgd.models.Generator(tgd.models.load(tmp_path, hosts[:2]))
    assert list(generator.generate([5, 6, 7], 8)) == greedy(reference, [5, 6, 7], 8)


@pytest.mark.parametrize("format", [None, "q4_0"])
def test_a_long_prompt_is_multiplied_in_16_bits_and_is_as_close_as_pytorch_is_in_those(hosts, tmp_path, format):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 128}
    reference = save_tiny_model(tmp_path, dtype=torch.bfloat16, **sizes)
    model = tgd.models.load(tmp_path, hosts[:1], quantize=format)
    if not (half := (caches := model.new_caches(128))[0].prompt_type):
        pytest.skip("this card's library does not multiply bfloat16")
    for weight in reference.parameters() if format else ():
        if weight.ndim == 2:
            weight.data = torch.tensor(as_stored(weight.detach().numpy(), format))
    tokens, start, length = np.arange(101)[None] % 97, Variable("start", 0, 127), Variable("length", 1, 96)

    def prefill(padded, start, length):
        return model(padded[:, :length], start, caches)

    items = model(Tensor(tokens)[:, : length.bind(96)], start.bind(0), model.new_caches(128)).schedule()
    products = [item for item in items if item.program and item.program.format == MATMULS]
    assert len(products) == 10 and '"left":{"argument":1,"dtype":"float32"' not in products[0].program.source
    replay, padded = tgd.jit(prefill), np.pad(tokens, ((0, 0), (0, 96)))
    parts = [replay(Tensor(padded[:, at : at + 96]), start.bind(at), length.bind(n)) for at, n in ((0, 77), (77, 23))]
    logits = np.concatenate([part.numpy() for part in (*parts, model(Tensor(tokens[:, 100:]), 100, caches))], 1)
    with torch.inference_mode():
        exact = reference(torch.tensor(tokens)).logits.numpy()
        coarse = reference.to(getattr(torch, half.name))(torch.tensor(tokens)).logits.float().numpy()
    assert np.linalg.norm(logits - exact) < np.linalg.norm(coarse - exact)


def as_stored(weights, format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    return gguf.dequantize(gguf.quantize(weights, kind), kind)
