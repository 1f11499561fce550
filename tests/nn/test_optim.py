import gc

import numpy as np
import pytest
import torch
from support.examples import load_example
from support.reference import assert_same, floats

import tgd
from tgd import Tensor, nn

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("error::RuntimeWarning")]

WEIGHTS, BATCHES = [floats(4, 8), floats(8, 2)], floats(6, 5, 4)


def trainer(library, name, options, hosts=None):
    """The weights, an optimizer and a step, in either library. In ours the second layer is on another host."""
    if library is torch:
        weights = [torch.tensor(array, requires_grad=True) for array in WEIGHTS]
        optimizer, clip = getattr(torch.optim, name)(weights, lr=0.05, **options), torch.nn.utils.clip_grad_norm_
    else:
        weights = [Tensor(array, device) for array, device in zip(WEIGHTS, hosts)]
        optimizer, clip = getattr(nn.optim, name)(weights, lr=0.05, **options), nn.clip_grad_norm_

    def step(x):
        optimizer.zero_grad()
        loss = ((x @ weights[0]).tanh().to(weights[1].device) @ weights[1]).square().mean()
        loss.backward()
        norm = clip(weights, 3.0)
        optimizer.step()
        return loss, norm

    return weights, optimizer, step


@pytest.mark.parametrize("wrap", [lambda step: step, tgd.jit], ids=["eager", "jitted"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
def test_training_follows_pytorch_with_a_changing_rate(hosts, wrap, name, options):
    ours, optimizer, step = trainer(tgd, name, options, hosts)
    theirs, reference, reference_step = trainer(torch, name, options)
    step, got, expected = wrap(step), [], []
    for number, batch in enumerate(BATCHES):
        optimizer.lr = reference.param_groups[0]["lr"] = 0.05 / (1 + number)
        got += step(Tensor(batch))
        expected += reference_step(torch.tensor(batch))
    for mine, correct in zip([*got, *ours, ours[0].grad], [*expected, *theirs, theirs[0].grad]):
        assert_same(mine, correct)


def test_a_whole_step_is_one_replay_in_place(cluster, hosts):
    weights, _, step = trainer(tgd, "AdamW", {}, hosts)
    step = tgd.jit(step)
    step(Tensor(BATCHES[0]))
    buffer, before = weights[0].buffer, cluster.stats()
    for batch in BATCHES:
        step(Tensor(batch))[0].item()
    after = cluster.stats()
    assert [after[key] - before[key] for key in ("messages_sent", "compiles")] == [2 * len(BATCHES), 0]
    assert weights[0].buffer is buffer


def test_a_parameter_that_was_moved_is_trained(hosts):
    w = Tensor([1.0], requires_grad=True).to(hosts[1])
    optimizer = nn.optim.SGD([w], lr=0.25)
    (w * 2).sum().backward()
    optimizer.step()
    assert w.item() == 0.5


def test_a_checkpoint_resumes_the_same_run(hosts, tmp_path):
    weights, optimizer, step = trainer(tgd, "AdamW", {}, hosts)
    step(Tensor(BATCHES[0]))
    saved = {"model": [w.detach() for w in weights], "optimizer": optimizer.state_dict()}
    expected = [step(Tensor(batch))[0].item() for batch in BATCHES[1:]]
    for name, state in saved.items():
        tgd.save(nn.state.get_state_dict(state), tmp_path / name)
    weights, optimizer, step = trainer(tgd, "AdamW", {}, hosts)
    nn.state.load_state_dict(weights, tgd.load(tmp_path / "model"))
    optimizer.load_state_dict(tgd.load(tmp_path / "optimizer"))
    assert [step(Tensor(batch))[0].item() for batch in BATCHES[1:]] == expected


@pytest.mark.parametrize("wrap", [lambda step: step, tgd.jit], ids=["eager", "jitted"])
def test_steps_leave_nothing_behind(cluster, hosts, wrap):
    step, marks = wrap(trainer(tgd, "AdamW", {}, hosts)[2]), []
    for _ in range(2):
        for _ in range(30):
            step(Tensor(BATCHES[0]))
        gc.collect()
        marks.append((cluster.stats()["memory_used"], sum(type(o) is tgd.UOp for o in gc.get_objects())))
    assert marks[1][0] <= marks[0][0] and marks[1][1] <= marks[0][1]


def test_the_digits_example_starts_as_pytorch_does_and_learns():
    digits = load_example("train_digits")
    Tensor.manual_seed(0)
    model, data, layers = digits.Net(), digits.load_data(), torch.nn
    twin = layers.Sequential(
        *(
            layers.Conv2d(1, 16, 3, padding=1),
            layers.ReLU(),
            layers.Conv2d(16, 32, 3, padding=1),
            layers.BatchNorm2d(32),
        ),
        *(layers.ReLU(), layers.MaxPool2d(2), layers.Flatten(), layers.Linear(512, 10)),
    )
    twin.load_state_dict({name: torch.from_dlpack(t) for name, t in nn.state.get_state_dict(model.layers).items()})
    optimizer, expected = torch.optim.AdamW(twin.parameters()), []
    for _, (rate, images, labels) in zip(range(20), digits.batches(data)):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = layers.functional.cross_entropy(twin(torch.tensor(images)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    losses = list(digits.train(model, data))
    np.testing.assert_allclose(losses[:20], expected, rtol=0, atol=1e-3)
    assert digits.accuracy(model, data) >= 0.97


@pytest.mark.parametrize(("dtype", "wrap"), [("bfloat16", lambda step: step), ("float16", tgd.jit)])
def test_small_steps_on_half_weights_add_up_as_in_float32(tmp_path, dtype, wrap):
    def start(dtype):
        w = Tensor([1.0, -3.0], dtype=dtype)
        optimizer = nn.optim.AdamW([w], lr=4e-4)

        def step():
            w.grad = w.ones_like()
            optimizer.step()

        return w, optimizer, wrap(step)

    theirs = torch.tensor([1.0, -3.0], requires_grad=True)
    reference, theirs.grad = torch.optim.AdamW([theirs], lr=4e-4), torch.ones(2)
    w, optimizer, step = start(dtype)
    for number in range(40):
        if number == 20:  # into weights that take their type from the file
            nn.save_checkpoint(tmp_path / "run", [w], optimizer)
            w, optimizer, step = start("float32")
            nn.load_checkpoint(tmp_path / "run", [w], optimizer)
        step(), reference.step()
    assert_same(optimizer.state_dict()["masters.0"], theirs, atol=1e-5)
    assert w.float().tolist() == theirs.to(getattr(torch, dtype)).tolist() != [1, -3]
    w[0] = 8.0  # which the master copy must not undo
    step()
    assert w.float().tolist()[0] == 8


@pytest.mark.parametrize("wrap", [lambda step: step, tgd.jit], ids=["eager", "jitted"])
def test_a_parameter_counts_only_the_steps_at_which_it_has_a_gradient(wrap):
    def trained(weights, optimizer, wrap):
        @wrap
        def step(used):
            optimizer.zero_grad()
            sum(w * w for w in weights[:used]).sum().backward()
            optimizer.step()

        for used in (1, 1, 1, 2, 1, 2):
            step(used)
        return weights

    ours, theirs = [Tensor([1.0]), Tensor([2.0])], [torch.tensor([v], requires_grad=True) for v in (1.0, 2.0)]
    expected = trained(theirs, torch.optim.Adam(theirs, 0.1), lambda step: step)
    for mine, correct in zip(trained(ours, nn.optim.Adam(ours, 0.1), wrap), expected):
        assert_same(mine, correct)


def test_clipping_keeps_a_float16_gradient_whose_scale_that_type_cannot_hold():
    w = Tensor([1.0], dtype="float16", requires_grad=True)
    w.grad = Tensor([2.0**15], dtype="float16")
    assert nn.clip_grad_norm_(w, 2.0**-12).item() == 2**15 and w.grad.tolist() == [2**-12]
