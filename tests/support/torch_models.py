"""Small PyTorch models, and the comparison of a program on the tgd device with the same program on the CPU."""

import copy
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), tree)


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(moved(found, "cpu"), moved(expected, "cpu"), rtol=10 * tolerance, atol=tolerance)


def assert_same(program, *inputs, tolerance=1e-5, device="tgd"):
    """`inputs` are tensors and modules, of which each side gets its own."""

    def run(device):
        return program(*(copy.deepcopy(x).to(device) if isinstance(x, nn.Module) else moved(x, device) for x in inputs))

    assert_close(run(device), run("cpu"), tolerance)


def with_gradients(model, *inputs, **keywords):
    """The model's first output, and the gradients of a sum of it."""
    result = model(*inputs, **keywords)
    result = result if isinstance(result, torch.Tensor) else result[0]
    result.sin().mean().backward()
    return result, [weight.grad for weight in model.parameters() if weight.grad is not None]


def perceptron(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def train(model, optimizer, batches, device):
    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        losses.append(loss := functional.mse_loss(model(x.to(device)), y.to(device)))
        loss.backward()
        optimizer.step()
    return [loss.item() for loss in losses]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class LanguageModel(nn.Module):
    """Its residuals are outside its blocks, and its head is its embedding."""

    def __init__(self, layers=2, width=16, vocabulary=32):
        super().__init__()
        self.embedding, self.places = nn.Embedding(vocabulary, width), nn.Parameter(torch.randn(64, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens) + self.places[: tokens.shape[1]]
        for block in self.blocks:
            x = x + block(x)
        return self.head(x / 8)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.up, self.last = nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        low = self.middle(skip := self.down(x))
        return self.last(
            torch.cat([skip, self.up(low), functional.interpolate(low, scale_factor=2, mode="bilinear")], 1)
        )
