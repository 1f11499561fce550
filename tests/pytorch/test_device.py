"""What a program expects of any of PyTorch's devices."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.daemons import python
from support.torch_models import LanguageModel, assert_close, assert_same, perceptron, with_gradients
from torch import nn

import tgd


def test_a_tensor_is_a_plain_one_that_names_its_device():
    x = torch.tensor([1.0, 2.0], device="tgd:3")
    assert (type(x), str(x.device), (x * 2).tolist()) == (torch.Tensor, "tgd:3", [2, 4])
    assert repr(torch.arange(2).to("tgd")) == "tensor([0, 1], device='tgd:0')"
    assert torch.tgd.device_count() == 6


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_each_type_comes_back_as_it_went(dtype):
    x = (torch.rand(3, 4, 2) * 3).to(dtype).permute(2, 0, 1)
    back = x.to("tgd").to("cpu", non_blocking=True)
    assert torch.equal(back, x) and back.stride() == x.stride()
    assert torch.equal(x.to("tgd")[1, ::2].cpu(), x[1, ::2])


def test_types_mix_as_on_the_cpu():
    def program(whole, real):
        half = real.bfloat16()
        return whole / 2, whole * 1.5, whole // 2, half * 0.1, half * real[0], whole > 0.5, whole.sum(), (real > 0) + 1

    assert_same(program, torch.arange(-2, 3, dtype=torch.int32), torch.randn(5), tolerance=0)


def test_only_a_read_waits_or_computes(cluster):
    x = torch.ones(8, device="tgd")
    x.sum().item()
    before = cluster.stats()
    y = ((x * 2 + 1).exp() - x).sum()
    assert cluster.stats() == before
    assert y.item() == pytest.approx(8 * (torch.e**3 - 1))
    assert [cluster.stats()[name] - before[name] for name in ("kernels", "messages_sent")] == [1, 1]


def test_a_copy_between_hosts_does_not_pass_the_client_and_has_a_gradient(cluster):
    x = torch.randn(64, 1024).to("tgd:1").requires_grad_()
    before = cluster.stats()
    total = (x.to("tgd:4") ** 2).sum()
    total.backward()
    total.item()
    after = cluster.stats()
    assert after["peer_bytes"] - before["peer_bytes"] == 2 * x.nbytes
    assert after["bytes_received"] - before["bytes_received"] < 1000
    assert x.grad.device == x.device
    assert_close(x.grad, 2 * x)


def test_tied_weights_stay_tied_there_and_back():
    model = LanguageModel()
    weight = model.head.weight
    for device in ("tgd:1", "tgd:2", torch.bfloat16, "cpu"):
        model.to(device)
        assert model.head.weight is model.embedding.weight is weight
    assert (weight.device.type, weight.dtype) == ("cpu", torch.bfloat16)


@pytest.mark.parametrize("location", [None, "cpu", "tgd:2"])
def test_saving_keeps_values_devices_and_sharing(location):
    x = torch.arange(12.0).view(3, 4).to("tgd:1") * 2
    torch.save({"whole": x, "part": x.t()[1:], "half": x.bfloat16()}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
    assert {str(tensor.device) for tensor in loaded.values()} == {location or "tgd:1"}
    assert_close([loaded["whole"], loaded["half"]], [x, x.bfloat16()])
    loaded["part"].zero_()
    assert loaded["whole"].sum().item() == 24


def test_copies_of_a_model_are_apart_from_it():
    model, x = perceptron(4, 4).to("tgd"), torch.ones(4, device="tgd")
    expected, fresh = model(x).cpu(), perceptron(4, 4).to("tgd")
    fresh.load_state_dict(model.state_dict())
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh]
    nn.init.zeros_(model[0].weight)
    assert_close([twin(x) for twin in twins], [expected] * 3)


def test_a_seed_repeats_the_draws_and_each_draw_differs():
    def draws():
        x = torch.ones(64, device="tgd")
        return torch.stack([torch.rand_like(x), torch.rand_like(x), nn.functional.dropout(x), x.normal_()]).cpu()

    first = draws()
    state = torch.tgd.get_rng_state()
    second = draws()
    torch.tgd.set_rng_state(state)
    assert torch.equal(draws(), second) and not (first[0] == second[0]).any() and not (first[0] == first[1]).any()
    torch.manual_seed(0)
    assert torch.equal(draws(), first)
    given = [torch.randn(4, device="tgd", generator=torch.Generator().manual_seed(seed)).tolist() for seed in (1, 1, 2)]
    assert given[0] == given[1] != given[2]


def test_draws_have_their_distributions():
    def drawn(device):
        def blank():
            return torch.empty(40_000, device=device)

        weights = torch.tensor([1.0, 0, 3, 4], device=device)
        return [
            blank().uniform_(-1, 3),
            blank().normal_(2, 0.5),
            blank().bernoulli_(0.3),
            blank().exponential_(2),
            blank().geometric_(0.6),
            blank().log_normal_(0, 0.3),
            blank().cauchy_(1, 2).atan(),
            nn.init.trunc_normal_(blank(), a=-1, b=2),
            torch.randint(-3, 2, (40_000,), device=device),
            nn.functional.dropout(blank().fill_(1), 0.2),
            torch.distributions.Gamma(blank().fill_(0.4), 2).sample(),
            torch.distributions.Beta(blank().fill_(3), 0.8).sample(),
            torch.multinomial(weights, 40_000, replacement=True),
            torch.multinomial(weights.expand(40_000, 4), 1),
        ]

    for ours, theirs in zip(drawn("tgd"), drawn("cpu"), strict=True):
        ours, theirs = ours.cpu().flatten().float().sort()[0], theirs.flatten().float().sort()[0]
        gaps = torch.searchsorted(ours, theirs, right=True) - torch.searchsorted(theirs, theirs, right=True)
        assert gaps.abs().max() / len(ours) < 0.015  # Kolmogorov and Smirnov's test
    assert sorted(order := torch.randperm(9, device="tgd").tolist()) == list(range(9)) != order


def test_inference_mode_and_no_grad():
    model, x = perceptron(4, 4, 2).to("tgd"), torch.ones(3, 4, device="tgd")
    with torch.inference_mode():
        fast = model(x).mul_(1)
    with torch.no_grad():
        plain = model(x)
    assert fast.is_inference() and not plain.is_inference() and not plain.requires_grad
    assert_close([fast, plain], [model(x)] * 2)


def test_autograd_sees_a_change_of_what_it_has_saved():
    y = torch.ones(3, device="tgd", requires_grad=True).exp()
    y[1:].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_half_precision(dtype, tolerance):
    assert_same(with_gradients, LanguageModel(1).to(dtype), torch.randint(32, (2, 8)), tolerance=tolerance)


def test_autocast():
    def program(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return with_gradients(model, x)

    assert_same(program, perceptron(8, 8, 2), torch.randn(4, 8), tolerance=1e-2)


def test_an_operator_that_is_lacking_is_named_and_runs_on_the_cpu_only_if_asked():
    x = torch.randn(3, 3)
    with pytest.raises(NotImplementedError, match="aten::_linalg_svd"):
        torch.linalg.svdvals(x.to("tgd"))
    with pytest.raises(NotImplementedError, match=r"aten::exp.*complex64"):
        x.cfloat().to("tgd").exp()
    with tgd.torch.cpu_fallback():
        assert torch.linalg.svdvals(x.to("tgd")).device.type == "tgd"
        assert_same(lambda x: torch.autograd.grad(torch.linalg.svdvals(x.requires_grad_())[0], x), x)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x: x + torch.ones(3), RuntimeError, "tgd:0 and cpu"),
        (lambda x: x + x.to("tgd:1"), RuntimeError, "tgd:0 and tgd:1"),
        (lambda x: x.to("tgd:6"), ValueError, "no tgd:6"),
        (lambda x: x + x[:2], RuntimeError, "broadcast"),
        (lambda x: x.add_(x[:, None]), RuntimeError, "broadcast shape"),
        (lambda x: x.long().mul_(0.5), RuntimeError, "can't be cast"),
        (lambda x: x.expand(2, 3).add_(1), RuntimeError, "single memory location"),
        (lambda x: x[None] @ x[:, None].double(), RuntimeError, "dtype"),
        (lambda x: x[x.long() * 3].tolist(), IndexError, "out of range for size 3"),
        (lambda x: nn.functional.embedding(-x.long(), x[:, None]).tolist(), IndexError, "embedding"),
        (lambda x: nn.functional.cross_entropy(x[None], x[:1].long() * 3).item(), IndexError, "target"),
        (lambda x: torch.multinomial(x * 0, 1).item(), RuntimeError, "multinomial"),
    ],
)
def test_a_mistake_is_named_and_spoils_nothing(mistake, error, words):
    x = torch.ones(3, device="tgd")
    with pytest.raises(error, match=words):
        mistake(x)
    assert (x + torch.tensor(1.0))[torch.tensor([0, -1])].tolist() == [2, 2]


def test_sizes_that_depend_on_values():
    def program(x):
        x[x < -1] = 0
        x[x > 1] *= 2
        return x, x.nonzero(), x[x > 0], x.round().unique(return_counts=True)

    assert_same(program, torch.randn(4, 5))


def test_threads_train_side_by_side():
    model, x = perceptron(4, 4, 2), torch.randn(3, 4)
    expected = with_gradients(copy.deepcopy(model), x)

    def work(device):
        return [with_gradients(copy.deepcopy(model).to(device), x.to(device)) for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(work, ["tgd:0", "tgd:1", "tgd:2"])), [[expected] * 3] * 3)


def test_memory_may_be_pinned():
    assert torch.arange(4).pin_memory().to("tgd", non_blocking=True).tolist() == [0, 1, 2, 3]


def test_tensors_end_with_their_cluster():
    with tgd.local():
        x = torch.ones(2, device="tgd") * 2
    with pytest.raises(tgd.Error, match="closed"):
        (x + 1).tolist()
    with pytest.raises((RuntimeError, tgd.Error), match=r"closed|different clusters"):
        torch.ones(2, device="tgd") + x


def test_with_no_cluster_it_starts_a_daemon_and_tgd_alone_imports_no_torch():
    script = """
import sys, tgd
assert tgd.Tensor and "torch" not in sys.modules
import torch, tgd.torch
x = torch.ones(2, device="tgd", requires_grad=True)
(x * 3).sum().backward()
print(x.grad.tolist())
"""
    with python(script) as process:
        assert process.communicate()[0] == "[3.0, 3.0]\n"
    assert process.returncode == 0


def test_neither_ctrl_c_nor_an_error_in_a_hook_ends_the_process():
    script = """
import signal, torch, tgd.torch
x = torch.ones(2, device="tgd", requires_grad=True)
(y := x * 2).register_hook(lambda gradient: 1 / 0)
try:
    y.sum().backward()
except ZeroDivisionError:
    print("raised")
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + turn * 1e-5)
        for _ in range(100):
            torch.autograd.grad(x.view(2, 1).t().t().t().view(2), x, x)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
print(x.tolist())
"""
    with python(script) as process:
        assert process.communicate()[0] == "raised\n[1.0, 1.0]\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, tgd takes its place")
def test_libraries_do_not_take_it_for_the_machines_accelerator():
    assert not torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator(check_available=True) is None


def test_the_accelerators_functions_reach_it(cluster):
    x, before = torch.ones(8, device="tgd").exp(), cluster.stats()["kernels"]
    torch.accelerator.synchronize()
    assert cluster.stats()["kernels"] > before
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    assert x.nbytes < torch.accelerator.get_memory_info(1)[1] == cluster.devices[1].memory_total


def test_a_storage_can_be_made_on_the_device():
    made = [torch.UntypedStorage([1, 2], device="tgd:1"), torch.UntypedStorage([1, 2]).to(device=torch.device("tgd:1"))]
    assert [(str(storage.device), storage.tolist()) for storage in made] == [("tgd:1", [1, 2])] * 2


def test_a_lazy_module_gets_its_weights_on_the_device():
    model, x = nn.LazyLinear(2).to("tgd"), torch.randn(3, 4)
    assert_close(model(x.to("tgd")), model.cpu()(x))
