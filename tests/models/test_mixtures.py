"""Mixtures of experts: what a token reads, where experts lie, and the ways in which they are stored."""

import gguf
import numpy as np
import pytest
import torch
from support.models import greedy, save_tiny_model
from support.reference import assert_same

import tgd
from tgd import Tensor, Variable
from tgd.models.matrices import Packed, Rows
from tgd.nn.state import get_parameters

PROMPT = list(range(5, 25))
COUNTS = {1: [4], 3: [2, 1, 1], 5: [1] * 4}

pytestmark = pytest.mark.filterwarnings("error:.*captured anew")


def test_a_token_reads_only_its_experts_and_a_tie_goes_to_the_first(hosts, tmp_path):
    """A router of zeros finds all experts as good, and those that it leaves out hold NaN."""
    reference = save_tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=1, norm_topk_prob=True)
    mixture, first_two = reference.model.layers[0].mlp, (None, torch.full((1, 2), 0.5), torch.tensor([[0, 1]]))
    mixture.gate.register_forward_hook(lambda *_: first_two)
    expected = reference(torch.tensor([[7]])).logits
    mixture.gate.weight.data.zero_()
    mixture.experts.gate_up_proj.data[2:] = mixture.experts.down_proj.data[2:] = torch.nan
    reference.save_pretrained(tmp_path)
    assert_same(tgd.models.load(tmp_path, hosts[:1])(Tensor([[7]])), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("count", COUNTS)
def test_experts_are_spread_whole_over_devices(cluster, tmp_path, count):
    """Of five devices, one has none."""
    reference, devices = save_tiny_model(tmp_path, "mixtral", num_hidden_layers=2), cluster.devices[:count]
    model = tgd.models.load(tmp_path, devices, split="tensor")
    held = [(experts.down.device, experts.down.shape) for experts in model.blocks[0].mixture.experts]
    assert held == [(device, (number, 32, 48)) for device, number in zip(devices, COUNTS[count])]
    assert list(tgd.models.Generator(model).generate(PROMPT, 16)) == greedy(reference, PROMPT, 16)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_gradients_reach_the_router_the_experts_and_what_comes_before(hosts, tmp_path, count):
    reference = save_tiny_model(tmp_path, "qwen2_moe", num_hidden_layers=1)
    model, theirs = tgd.models.load(tmp_path, hosts[:count], split="tensor"), reference.model.layers[0].mlp
    for weight in get_parameters(model):
        weight.requires_grad = weight.requires_grad is not False
    model(Tensor([PROMPT])).square().mean().backward()
    reference(torch.tensor([PROMPT])).logits.square().mean().backward()
    mixture = model.blocks[0].mixture
    assert_same(model.embedding.grad, reference.model.embed_tokens.weight.grad, atol=1e-4)
    assert_same(mixture.router.weight.grad, theirs.gate.weight.grad, atol=1e-4)
    for experts in mixture.experts:
        assert_same(experts.down.grad, theirs.experts.down_proj.grad[experts.own], atol=1e-4)
        assert_same(experts.up.grad, theirs.experts.gate_up_proj.grad[experts.own, 32:], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("is_stacked", "count"), [(False, 1), (True, 1), (True, 2)])
def test_experts_are_quantised_and_the_router_is_not(hosts, tmp_path, monkeypatch, is_stacked, count):
    """The reference has the weights that gguf gets back, so only the rounding of activations differs."""
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    reference, kind = save_tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=1), gguf.GGMLQuantizationType.Q8_0
    reference.save_pretrained(tmp_path, save_original_format=not is_stacked)
    exact = tgd.models.load(tmp_path, hosts[:count], split="tensor")
    assert_same(exact(Tensor([PROMPT])), reference(torch.tensor([PROMPT])).logits, atol=1e-3)
    for name, weight in reference.named_parameters():
        if weight.ndim > 1 and not name.endswith("gate.weight"):
            weight.data = torch.tensor(gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind))
    model = tgd.models.load(tmp_path, hosts[:count], split="tensor", quantize="q8_0")
    mixture = model.blocks[0].mixture
    assert isinstance(mixture.router.weight, Tensor)
    for experts in mixture.experts:
        assert all(isinstance(stack, Packed) for stack in (experts.gate, experts.up, experts.down))
        assert_same(experts.up.unpack(), reference.model.layers[0].mlp.experts.gate_up_proj[experts.own, 32:], 0, 0)
    expected = reference(torch.tensor([PROMPT])).logits.detach().numpy()
    assert np.median(np.abs(model(Tensor([PROMPT])).numpy() - expected)) < 0.02 * expected.std()


@pytest.mark.parametrize("slots", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_in_tensor_code_too_the_work_is_that_of_the_chosen_experts(cluster, monkeypatch, slots):
    """That is what OpenCL and training use. Here most tokens choose one expert, and some choose another device's."""
    monkeypatch.setattr("tgd.models.matrices.kernel_target", lambda *_: None)
    random = np.random.default_rng(0)
    stack, x = random.standard_normal((32, 48, 64), np.float32), random.standard_normal((1, 90, slots, 64), np.float32)
    chosen = np.int32([[(7, random.choice([-1, 0, 3, 31, 40])) for _ in range(90)]])
    is_held = (chosen >= 0) & (chosen < 32)
    expected = np.einsum("...oi,...i->...o", stack[chosen % 32], x) * is_held[..., None]
    count = Variable("count", 1, 90).bind(77)
    product = Rows(Tensor(x)[:, :count]).times_chosen(Tensor(stack), Tensor(chosen)[:, :count])
    assert_same(product.numpy(), expected[:, :77], atol=1e-4)
    items = Rows(Tensor(x)).times_chosen(Tensor(stack), Tensor(chosen)).schedule()
    assert sum(item.estimates.operations for item in items if item.program) < 4 * (2 * chosen.size * 48 * 64)
