"""Views, strides and updates in place, in random programs that run on the CPU as well."""

import random

import pytest
import torch
from support.torch_models import assert_close, assert_same


def _view(x, draw):
    axis = draw.randrange(x.ndim) if x.ndim else None
    size = 1 if axis is None else x.shape[axis]
    start = draw.randrange(size)
    views = [lambda: x.unsqueeze(draw.randint(0, x.ndim)), x.squeeze, x.detach, lambda: x.reshape(-1), x.contiguous]
    if axis is not None:
        key = (slice(None),) * axis
        views += [
            lambda: x[(*key, slice(start, draw.randint(start + 1, size), draw.randint(1, 3)))],
            lambda: x[(*key, slice(start, None))],
            lambda: x.select(axis, start),
            lambda: x.permute(draw.sample(range(x.ndim), x.ndim)),
            lambda: x.unfold(axis, width := draw.randint(1, size), draw.randint(width, size)),
            lambda: x.unflatten(axis, (2, -1) if size % 2 == 0 else (1, -1)),
            lambda: x.diagonal() if x.ndim > 1 else x.flip(0),
            lambda: draw.choice(x.chunk(2, axis)),
        ]
    return draw.choice(views)()


def _update(x, other, draw):
    """`other` may overlap it, so it is read through a copy."""
    like = other.flatten()[torch.arange(x.numel(), device=x.device) % other.numel()].view(x.shape)
    updates = [
        lambda: x.add_(like, alpha=2),
        lambda: x.mul_(-1),
        lambda: x.copy_(like.int()),
        lambda: x.copy_(like.cpu()),
        lambda: x.fill_(draw.randint(-5, 5)),
        lambda: x.clamp_(min=-3.0),
        lambda: x.masked_fill_(like > 0, 7),
        lambda: torch.sub(like, x.clone(), out=x),
        lambda: x.add_(other.flatten()[:1].clone().reshape(()).expand(x.shape)),
        lambda: x.view(torch.int32).bitwise_and_(0x7FFFFFFF),
        lambda: x.index_put_((torch.zeros(2, dtype=torch.long),), torch.tensor(1.0), accumulate=True) if x.ndim else x,
    ]
    draw.choice(updates)()


def _program(seed, device):
    draw = random.Random(seed)
    shapes = [[draw.randint(1, 5) for _ in range(draw.randint(1, 3))] for _ in range(2)]
    tensors = [torch.arange(float(torch.Size(shape).numel())).view(shape).to(device) for shape in shapes]
    seen = []
    for _ in range(16):
        x, choice = draw.choice(tensors[-4:]), draw.random()
        if choice < 0.5:
            tensors.append(_view(x, draw))
        elif choice < 0.85:
            _update(x, draw.choice(tensors), draw)
        elif choice < 0.95:
            tensors.append(x.clone() if draw.random() < 0.5 else x * 2)
        else:
            seen.append(x.tolist())
    strides = [[step for size, step in zip(x.shape, x.stride()) if size > 1] for x in tensors]
    return seen, [x.tolist() for x in tensors], strides, [x.storage_offset() for x in tensors]


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 400))])
def test_a_random_program_does_what_it_does_on_the_cpu(seed):
    assert _program(seed, "tgd") == _program(seed, "cpu")


def test_windows_that_overlap_or_are_no_slice():
    def program(x):
        x[1:11].view(2, 5)[:, 1:4].mul_(2)
        return x.unfold(0, 4, 2).sum(1), x.as_strided((3, 3), (2, 3), 1) + 1, x

    assert_same(program, torch.arange(13.0))


def test_gradients_pass_through_views_that_are_updated():
    def program(x):
        y = x.requires_grad_() * 1
        y[1:].t().mul_(x[0, :, None])
        y.diagonal().zero_()
        return y, torch.autograd.grad(y.square().sum(), x)

    assert_same(program, torch.randn(3, 3))


def test_resizing_setting_and_out():
    def program(x):
        view, total, other = x[1:], x.new_empty(0), x.new_empty(0).set_(x)
        x.resize_(2, 4)[1].fill_(9)
        view.neg_()
        torch.sum(x, 0, out=total)
        other.data = other * 2
        return x, view, total, other, x.t_().unsqueeze_(0)

    assert_same(program, torch.arange(4.0))


def test_results_keep_their_operands_memory_format():
    x = torch.randn(2, 3, 4, 5).to("tgd", memory_format=torch.channels_last)
    assert (x * 2).is_contiguous(memory_format=torch.channels_last) and x.contiguous().is_contiguous()
    assert_close(x.contiguous(), x)


def test_parameters_may_be_views_of_one_tensor():
    def program(flat):
        parts = list(flat.split(2))
        torch._foreach_add_(parts, [part * 2 for part in parts])
        return flat

    assert_same(program, torch.arange(6.0))


def test_an_operator_on_lists_reads_what_it_wrote_earlier_in_them():
    def program(x):
        a, b, c = x + 1, x * 2, x - 3
        torch._foreach_add_([a, b], [c, a])
        torch._foreach_addcmul_([c, a], [b, c.view(-1)], [a, b])
        return torch.stack([a, b, c])

    assert_same(program, torch.arange(6.0))
