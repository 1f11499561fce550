"""Layers of common models that PyTorch has no decomposition for, with their gradients."""

import pytest
import torch
from support.torch_models import assert_same, with_gradients
from torch import nn
from torch.nn import functional


def differentiated(function):
    def program(x, *others):
        result = function(x.requires_grad_(), *others)
        return result, torch.autograd.grad(result.sin().sum(), x)

    return program


@pytest.mark.parametrize("targets", [[[1, 2, 0], [2, 2, 1], [0, 0, 0], [1, 1, 1]], [1, 2, 2, 2, 1, 1, 1, 1]])
def test_the_ctc_loss(targets):
    def loss(x, targets):
        """The third target is empty, and the last is too long for its frames."""
        return functional.ctc_loss(x, targets, [4, 5, 2, 4], [2, 3, 0, 3], reduction="none", zero_infinity=True)

    assert_same(differentiated(loss), torch.randn(5, 4, 3).log_softmax(-1), torch.tensor(targets))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_with_antialiasing(mode):
    assert_same(
        differentiated(lambda x: functional.interpolate(x, (3, 9), mode=mode, antialias=True)), torch.randn(1, 2, 8, 7)
    )


def test_a_rotary_embedding_in_complex_numbers():
    def rotated(x, angles):
        turns = (torch.polar(torch.ones_like(angles), angles) * 0.5).cpu().to(x.device)[[2, 0]]
        return torch.view_as_real(torch.view_as_complex(x) * turns)

    assert_same(differentiated(rotated), torch.randn(3, 2, 4, 2), torch.randn(3, 4))


def test_an_embedding_limits_the_rows_that_it_reads():
    model = nn.Embedding(5, 3, max_norm=1.0)
    assert_same(lambda model, x: (with_gradients(model, x), model.weight), model, torch.tensor([1, 3, 3]))


def test_a_conjugate_has_its_sign():
    def program(z):
        negated = z.conj().imag
        return z.conj(), z.conj() * z[0], negated, negated * 2, negated.sum().item(), negated.double()

    assert_same(program, torch.randn(3, dtype=torch.complex64))
