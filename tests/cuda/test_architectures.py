"""NVRTC itself builds the kernels of an 8B Llama for each generation of cards, as tgd would make them there."""

import re

import msgspec
import numpy as np
import pytest
from support.blocks import packed, random_blocks
from support.building import ARCHITECTURES, build_log

from benchmarks.support.random_llama import LLAMA_8B, random_llama
from tgd import Cluster, Tensor, Variable, opt_in
from tgd.client.lazy.plans import Planner
from tgd.models.matrices import Rows
from tgd.runtime.backends.cuda.cards import features_of
from tgd.runtime.devices import CUDA_C


@pytest.fixture(params=ARCHITECTURES)
def card(request, hosts, monkeypatch):
    """The first device, passing for one of that architecture with an H100's number of cores."""
    capability, info = int(request.param[3:]), hosts[0].info
    native = msgspec.structs.replace(info.native, architecture=request.param, features=features_of(capability))
    info = msgspec.structs.replace(info, native=native, compute_capability=capability, compute_units=132)
    monkeypatch.setattr(hosts[0], "info", info)
    monkeypatch.setitem(Cluster.of(hosts[0])._caches, Planner, Planner(Cluster.of(hosts[0])))
    return hosts[0]


def built(items):
    """The source, and what the assembler says of it."""
    [program] = {item.program for item in items if item.program and item.program.format == CUDA_C}
    return program.source, build_log(program.source, program.device.info.target.architecture)


@pytest.mark.parametrize("format", ["bf16", "q8_0", "q4_0"])
def test_a_llama_builds_and_decodes_with_no_register_spilled(card, format):
    model = random_llama(card, LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 4096}, format, is_drawn=False)
    tokens, at = Tensor(np.zeros((1, 512), np.int32), card), Variable("at", 0, 2047).bind(3)
    source, log = built(model(tokens[:, :1], at, model.new_caches(2048)).argmax(-1).schedule())
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    assert "__shfl_xor_sync" in source and ("__dp4a" in source) == (format != "bf16")
    built(model.hidden(tokens[:, : Variable("length", 1, 512).bind(9)], at, model.new_caches(2048)).schedule())


@pytest.mark.parametrize("name", ["Q5_0", "Q4_K", "Q6_K", "IQ4_XS"])
def test_products_with_blocks_build_with_no_register_spilled(card, name):
    stack, x = packed(name, random_blocks(name, 4, 8, 4096), card), Tensor.empty(1, 1, 4096, device=card)
    stack.repack()
    products = Rows(x).times(stack), Rows(x).times_chosen(stack, Tensor([[3, 1]], card))
    source, log = built(Tensor.schedule(*products))
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    assert "__dp4a" in source and ("__byte_perm" in source) == (name == "IQ4_XS")


def test_a_convolution_on_tensor_cores_builds(card):
    with opt_in(tensor_cores=True):
        x, w = (Tensor.empty(shape, dtype="float16", device=card) for shape in ((1, 32, 18, 18), (32, 32, 3, 3)))
        assert "mma.sync" in built(x.conv2d(w).schedule())[0]
