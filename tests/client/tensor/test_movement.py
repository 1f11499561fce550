import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.reference import Case, agrees_with_torch, assert_same, floats, integers

from tgd import Tensor, Variable

X, M = floats(2, 3, 4, 5), floats(4, 6)

test_movement = agrees_with_torch(
    {
        "reshape of a permute": Case([X], lambda x: x.permute(3, 1, 0, 2).reshape(6, -1).T.reshape(4, 30)),
        "expand": Case([floats(3, 1)], lambda x: x.expand(2, -1, 4)),
        "squeeze and the like": Case(
            [X], lambda x: x.unsqueeze(2).flatten(3).unflatten(-1, (2, 10)).squeeze().movedim(0, 2)
        ),
        "flip": Case([X], lambda x: x.flip((1, 3))),
        "roll": Case([X], lambda x: (x.roll((2, -7), (1, 3)), x.roll(5))),
        "roll by whole turns, or twice along an axis": Case([M], lambda x: (x.roll((1, 2), (1, 1)), x.roll(0, 0))),
        "roll of one element or none": Case([M], lambda x: (x[0, 0].roll(3), x[:0].roll(1, 0), x[:0].roll(1, 1))),
        "roll by a variable": Case([M], lambda x: x.roll(Variable("by", 0, 9).bind(8), 1), lambda x: x.roll(8, 1)),
        "repeat": Case([M], lambda x: x.repeat(2, 1, 3)),
        "repeat_interleave": Case([M], lambda x: x.repeat_interleave(3, 0)),
        "split": Case([M], lambda x: (*x.split(4, 1), *x.split([1, 3]), *x.chunk(3))),
        "unfold": Case([M], lambda x: x.unfold(1, 3, 2)),
        "triangles": Case([M], lambda x: (x.triu(1), x.tril(-1))),
        "diagonals": Case([M], lambda x: x.diagonal().diag()),
        "a diagonal of any two axes": Case(
            [X], lambda x: (x.diagonal(1, 3, 1), x.diagonal(-1, dim1=-3, dim2=-1), x.diagonal(7), x.diagonal(-2))
        ),
        "windows of nothing": Case([M], lambda x: (x.unfold(0, 0, 3), x[:0].unfold(0, 0, 1), x[0, 0].unfold(0, 1, 2))),
        "meshgrid": Case(
            [floats(3), floats(4)],
            lambda a, b: a.meshgrid(b, indexing="xy"),
            lambda a, b: torch.meshgrid(a, b, indexing="xy"),
        ),
        "constant padding": Case(
            [X], lambda x: x.pad((1, 2, -1, 3), value=math.inf), lambda x: F.pad(x, (1, 2, -1, 3), value=math.inf)
        ),
        "padding by pairs": Case([M], lambda x: x.pad((None, (2, -3))), lambda x: F.pad(x, (2, -3))),
        "padding hides nothing": Case(
            [M], lambda x: (1 / x).exp().pad((1, 1)), lambda x: F.pad((1 / x).exp(), (1, 1)), has_gradient=False
        ),
        "padding of nothing": Case(
            [floats(2, 0)], lambda x: x.pad((1, 1), value=3), lambda x: F.pad(x, (1, 1), value=3)
        ),
        **{
            f"{mode} padding": Case(
                [X], lambda x, m=mode: x.pad((3, 1, 0, 2), m), lambda x, m=mode: F.pad(x, (3, 1, 0, 2), m)
            )
            for mode in ("reflect", "replicate", "circular")
        },
        "cat": Case([M, floats(4, 0), floats(4, 1)], lambda *xs: Tensor.cat(*xs, dim=1), lambda *xs: torch.cat(xs, 1)),
        "cat of many": Case(
            [M],
            lambda x: Tensor.cat([x * n for n in range(2, 9)], dim=1),
            lambda x: torch.cat([x * n for n in range(2, 9)], 1),
        ),
        "cat promotes": Case([M, integers(1, 6)], lambda a, b: a.cat(b), lambda a, b: torch.cat((a, b))),
        "stack": Case([M, M * 2], lambda a, b: a.stack(b, dim=-1), lambda a, b: torch.stack((a, b), -1)),
    }
)


def test_creation(cluster):
    pairs = [
        (Tensor.zeros(2, 3), torch.zeros(2, 3)),
        (Tensor.ones((), dtype=np.int8), torch.ones((), dtype=torch.int8)),
        (Tensor.full((2,), 2.5), torch.full((2,), 2.5)),
        (Tensor.full((2,), True), torch.full((2,), True)),
        (Tensor(M).full_like(-math.inf), torch.full((4, 6), -math.inf)),
        (Tensor.arange(2**40, 2**40 + 3), torch.arange(2**40, 2**40 + 3)),
        (Tensor.arange(0.5, 2, 0.4), torch.arange(0.5, 2, 0.4)),
        (Tensor.linspace(-1, 2, 7), torch.linspace(-1, 2, 7)),
        (Tensor.linspace(3, 4, 1), torch.linspace(3, 4, 1)),
        (Tensor.eye(3, 4), torch.eye(3, 4)),
        # By design these are int32, where PyTorch's are int64.
        (Tensor.arange(5), torch.arange(5).int()),
        (Tensor.arange(10, -3, -4), torch.arange(10, -3, -4).int()),
        (Tensor.arange(0), torch.arange(0).int()),
        (Tensor([2, 0]).one_hot(3), F.one_hot(torch.tensor([2, 0]), 3).int()),
    ]
    Tensor.realize(*(ours for ours, _ in pairs))
    for ours, theirs in pairs:
        assert_same(ours, theirs)
    assert Tensor.empty(2, 3, dtype="int16").numpy().shape == (2, 3)


def test_spellings_that_pytorch_refuses_keep_their_released_meaning(cluster):
    row = Tensor([[1, 2]])
    assert Tensor.cat([row, row], row).tolist() == [[1, 2]] * 3
    assert row.repeat(-1, 2).tolist() == [[1, 2, 1, 2]] and row.repeat_interleave(-1, 0).tolist() == [[1, 2]]
    assert Tensor.arange(2, dtype=bool).tolist() == [False, True]
    assert Tensor([0.5]).scatter_reduce(0, Tensor([0, 0]), row[0], "sum").tolist() == [3.5]


def test_a_thousand_tensors_stack(cluster):
    rows = floats(1000, 4)
    assert_same(Tensor.stack(*map(Tensor, rows)), rows)


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (ValueError, lambda x: x.reshape(4)),
        (ValueError, lambda x: x.reshape(-1, -1)),
        (ValueError, lambda x: x.reshape(-2, -3)),
        (ValueError, lambda x: x.expand(4, 3)),
        (ValueError, lambda x: x.permute(0, 0)),
        (ValueError, lambda x: x.pad((1, 2, 3))),
        (ValueError, lambda x: x.pad((3, 0), "reflect")),
        (ValueError, lambda x: x.cat(x.T)),
        (ValueError, lambda x: x.split([1, 2])),
        (ValueError, lambda x: x.repeat(2)),
        (ValueError, lambda x: x.repeat(-1, 1)),
        (ValueError, lambda x: x.repeat_interleave(-1, 0)),
        (IndexError, lambda x: x[0, 0].repeat_interleave(2, 1)),
        (ValueError, lambda x: x.diagonal(0, 1, -1)),
        (ValueError, lambda x: x.unfold(0, 0, 0)),
        (TypeError, lambda x: Tensor.stack((x, x), x)),
        (TypeError, lambda x: Tensor.cat([x, x], 1)),
        (TypeError, lambda x: Tensor.linspace(0, 1, 3, dtype=bool)),
        (TypeError, lambda x: Tensor.arange(3, dtype=bool)),
        (ValueError, lambda x: Tensor.randperm(300, dtype="uint8")),
        (IndexError, lambda x: x.narrow(1, 2, 2)),
        (ValueError, lambda x: Tensor.zeros(-1)),
        (TypeError, lambda x: Tensor.zeros(1.5)),
        (TypeError, lambda x: Tensor.zeros(1, colour="red")),
    ],
)
def test_a_mistake_raises_at_its_line(cluster, error, mistake):
    with pytest.raises(error):
        mistake(Tensor.ones(2, 3))
