"""What changes as a sequence grows: the caches of layers with a window, and LongRoPE's frequencies."""

from random import Random

import pytest
import torch
from support.daemons import serving
from support.models import greedy, save_tiny_model

import tgd
from tgd.models.cache_size import CacheSize
from tgd.models.placement import share_out

LIMITED = "--listen", "127.0.0.1:0", "--insecure", "--memory-limit"


def test_a_layer_with_a_window_keeps_that_and_a_chunk(hosts, tmp_path):
    save_tiny_model(tmp_path, "gemma2", sliding_window=100)
    model = tgd.models.load(tmp_path, hosts[:1])
    size = CacheSize.of(model, 4096)
    assert [size.pages(window) for window in model.windows] == [10, 65, 10]
    assert CacheSize.of(model, 200).pages(100) == 5


@pytest.mark.slow
def test_with_windows_a_sequence_fits_whose_whole_cache_would_not(tmp_path):
    sizes, prompt = {"max_position_embeddings": 1 << 20, "head_dim": 64}, Random(0).choices(range(100), k=600)
    expected = greedy(save_tiny_model(tmp_path / "window", "mistral", sliding_window=50, **sizes), prompt, 9)
    save_tiny_model(tmp_path / "none", "mistral", sliding_window=None, **sizes)
    with serving(*LIMITED, "32M") as (_, address), tgd.connect(address):
        with pytest.raises(tgd.OutOfMemory, match="a cache of 1048576 positions"):
            tgd.models.load(tmp_path / "none", positions=1 << 20)
        tokens = tgd.models.Generator(tgd.models.load(tmp_path / "window", positions=1 << 20)).generate(prompt, 10**6)
        assert [token for _, token in zip(expected, tokens)] == expected


def test_layers_of_different_sizes_are_shared_out_so_that_they_fit(hosts, tmp_path, monkeypatch):
    """The last two layers have a cache of 128 MiB each, and the others next to none."""
    types = ["sliding_attention"] * 4 + ["full_attention"] * 2
    save_tiny_model(tmp_path, "gemma2", num_hidden_layers=6, layer_types=types)
    model = tgd.models.load(tmp_path, hosts[:1])
    monkeypatch.setattr("tgd.models.placement.working_bytes", lambda *_: 0)
    assert share_out(model, CacheSize.of(model, 1 << 20), dict.fromkeys(hosts[:2], 200 << 20), hosts[0]) == [5, 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["phi3", "llama"])
def test_longrope_changes_its_frequencies_where_transformers_does(hosts, tmp_path, kind):
    """Phi-3 then computes its cache again, and Llama does not. The longest prompt passes the limit in its 2nd chunk."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 9.0], "rope_theta": 1e4}
    sizes = {"max_position_embeddings": 200, "original_max_position_embeddings": 140}
    reference = save_tiny_model(
        tmp_path, kind, rope_parameters=rope | {"original_max_position_embeddings": 140}, **sizes
    )
    generator = tgd.models.Generator(tgd.models.load(tmp_path, hosts[:1]))
    for length in (135, 140, 141, 160):
        prompt = torch.tensor([Random(length).choices(range(2, 100), k=length)])
        expected = reference.generate(prompt, max_new_tokens=12, eos_token_id=None)[0, length:]
        assert list(generator.generate(prompt[0].tolist(), 12)) == expected.tolist()
