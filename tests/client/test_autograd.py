import copy
import gc

import pytest
import torch
from support.reference import assert_same, floats

from tgd import Tensor
from tgd.compiler.ir.uop import toposort

M, V = floats(4, 4), floats(4)


def both(array):
    return Tensor(array, requires_grad=True), torch.tensor(array, requires_grad=True)


@pytest.mark.parametrize("reads_first", [False, True])
def test_backward_accumulates_and_survives_a_read(cluster, reads_first):
    for w in (pair := both(M)):
        for scale in (2, 3):
            hidden = (w @ w).tanh()
            loss = (hidden * w.exp() * scale).sum()
            if reads_first:
                hidden.tolist(), loss.item()
            loss.backward()
    assert_same(pair[0].grad, pair[1].grad)


def test_a_gradient_crosses_hosts(hosts):
    ours, theirs = both(M)
    ((ours * 2).to(hosts[1]).sin().to(hosts[2]) ** 2).sum().backward()
    ((theirs * 2).sin() ** 2).sum().backward()
    assert ours.grad.device is hosts[0]
    assert_same(ours.grad, theirs.grad)


def test_second_derivatives(cluster):
    image, kernel = floats(1, 1, 5, 5), floats(1, 1, 2, 2)
    (x, tx), (w, tw) = both(image), both(kernel)
    [slope] = x.conv2d(w, stride=2).tanh().sum().gradient(x)
    [expected] = torch.autograd.grad(torch.conv2d(tx, tw, stride=2).tanh().sum(), tx, create_graph=True)
    for ours, theirs in zip(
        slope.square().sum().gradient(x, w), torch.autograd.grad(expected.square().sum(), (tx, tw))
    ):
        assert_same(ours, theirs)


def test_parameters_with_equal_values_have_their_own_gradients(cluster):
    a, b = (Tensor.ones(2, requires_grad=True) for _ in range(2))
    (a * 2 + b * 3 + a.detach()).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [3, 3])


def test_a_gradient_uses_the_values_of_the_forward_pass(cluster):
    w, x = Tensor(V, requires_grad=True), Tensor(V * 2)
    loss = (w * w * x).sum()
    loss.item()
    x[:2] = 0
    w.assign(w.detach() + 1).realize(x)
    assert_same(loss.gradient(w, materialize_grads=True)[0], V * 0)  # it is a new version
    loss.backward()
    assert_same(w.grad, 4 * V * V)


def test_gradient_needs_no_flag_on_a_lazy_graph(cluster):
    x = Tensor(V)
    assert_same((x * x).gradient(x, gradient=Tensor(V))[0], 2 * V * V)


def test_a_target_whose_uses_are_not_all_known_is_refused(cluster):
    a, b = Tensor.ones(2), Tensor.ones(2).realize()
    assert [grad.tolist() for grad in (a * 2 + b * 3).sum().gradient(a, b)] == [[2, 2], [3, 3]]
    x, w = Tensor(V), Tensor(V, requires_grad=True)
    for used, target in (((x * 2).realize() + x, x), (w.exp(), w.exp()), (w, w.clone())):
        with pytest.raises(ValueError, match="requires_grad"):
            used.sum().gradient(target)


def test_two_forward_passes_that_share_nodes_each_have_their_backward(cluster):
    for w in (pair := both(M)):
        losses = (w @ w).square().sum(), (w @ w).sum()
        losses[0].backward()
        assert all(loss.item() for loss in losses)
        losses[1].backward()
    assert_same(pair[0].grad, pair[1].grad, atol=1e-4)


def test_accumulated_gradients_and_averages_keep_no_history(cluster):
    w, average, used = Tensor(M, requires_grad=True), Tensor.zeros(4, 4, requires_grad=False), []
    for _ in range(12):
        (Tensor(floats(64, 4)) @ w).tanh().sum().backward()
        w.assign(w * 0.9).realize()
        average.assign(average * 0.9 + w).realize()
        used.append(cluster.stats()["memory_used"])
    assert used[-1] <= used[4]


def test_a_freed_graph_is_an_error_and_not_a_wrong_gradient(cluster):
    for retain in (True, False):
        w = Tensor(V, requires_grad=True)
        hidden = w.exp()
        hidden.sum().backward(retain_graph=retain)
        hidden.realize()
        if retain:
            (hidden + w).sum().backward()
            assert_same(w.grad, 2 * torch.tensor(V).exp() + 1)
        else:
            with pytest.raises(ValueError, match="retain_graph"):
                (hidden + w).sum().backward()


def test_kept_losses_do_not_keep_their_graphs(cluster):
    w, losses = Tensor(floats(64, 64), requires_grad=True), []
    gc.collect()
    before = cluster.stats()["memory_used"]
    for _ in range(20):
        loss = (Tensor(floats(64, 64)) @ w).square().mean()
        loss.item()
        losses.append(loss.backward())
        w.grad = None
    assert cluster.stats()["memory_used"] - before == 20 * 4


def test_mistakes_with_gradients(cluster):
    w = Tensor(V, requires_grad=True)
    for mistake in (w.backward, Tensor(V).sum().backward, lambda: w.sum().gradient(Tensor(V))):
        with pytest.raises(ValueError):
            mistake()
    with pytest.raises(TypeError):
        Tensor([1], requires_grad=True)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (copy.deepcopy, [2, 3, 5]),
        (Tensor.detach, [2, 3, 5]),
        (Tensor, [2, 3, 5]),
        (Tensor.clone, [10, 3, 5]),
        (Tensor.contiguous, [10, 3, 5]),
        (lambda p: p * 1, [10, 3, 5]),
        (lambda p: p.reshape(1)[:], [10, 3, 5]),
    ],
)
def test_copies_have_gradients_of_their_own(cluster, make, expected):
    for p in (Tensor([1.0]), Tensor.ones(1).realize()):
        q, r = make(p), make(p)
        loss = (p * 2 + q * 3 + r * 5).sum()
        assert [grad.item() for grad in loss.gradient(p, q, r)] == expected
        assert loss.gradient(q)[0].item() == 3


def test_a_gradient_passes_through_clones_of_clones_which_do_not_pile_up(cluster):
    p = Tensor([1.0])
    last = middle = p.clone()
    for _ in range(100):
        last = last.clone()
    assert len(toposort([last.uop])) == 2
    assert [grad.item() for grad in (p * 2 + middle * 3 + last * 5).sum().gradient(p, middle, last)] == [10, 8, 5]


def test_targets_that_cannot_be_told_apart_are_refused(cluster):
    x = Tensor([1.0])
    a, b, same = (x * 2).realize(), x * 3, Tensor(x.uop)
    assert (a * 3).sum().gradient(a)[0].item() == 3
    twin = (x * 3).realize()
    for loss, targets in ((b + twin, [b]), (x + same, [x, same])):
        with pytest.raises(ValueError, match=r"computed from others|one value"):
            loss.sum().gradient(*targets)


def test_a_use_of_a_target_in_an_update_in_place_is_not_overlooked(cluster):
    total, x = Tensor(V), Tensor(V * 2)
    total.assign(total + x).realize()
    with pytest.raises(ValueError, match="has been computed"):
        (total * x).sum().gradient(x)


def test_each_gradient_is_a_tensor_of_its_own(cluster):
    a, b, seed = Tensor([1.0]), Tensor([2.0]), Tensor([3.0])
    first, second = (a + b).gradient(a, b, gradient=seed)
    first *= 2
    assert [t.item() for t in (first, second, seed)] == [6, 3, 3]
