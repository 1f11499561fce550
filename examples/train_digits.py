"""Trains a small convolutional net on scikit-learn's 8×8 digits. Each step, optimizer included, is one replay.

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
Needs `pip install scikit-learn`. It runs on $TGD_HOSTS if that is set, and else on this machine.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits

import tgd
from tgd import Tensor, nn

EPOCHS, BATCH, HELD_OUT = 8, 48, 357


class Data(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray


class Net:
    def __init__(self) -> None:
        self.layers = [
            nn.Conv2d(1, 16, 3, padding=1),
            Tensor.relu,
            nn.Conv2d(16, 32, 3, padding=1),
            nn.BatchNorm(32),
            Tensor.relu,
            Tensor.max_pool2d,
            lambda x: x.flatten(1),
            nn.Linear(32 * 4 * 4, 10),
        ]

    def __call__(self, images: Tensor) -> Tensor:
        return images.sequential(self.layers)


def load_data() -> Data:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    return Data(images[HELD_OUT:], labels[HELD_OUT:], images[:HELD_OUT], labels[:HELD_OUT])


def batches(data: Data) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """A learning rate, images and labels for each step."""
    shuffler = np.random.default_rng(1)
    picks = np.concatenate([shuffler.permutation(len(data.labels)) for _ in range(EPOCHS)]).reshape(-1, BATCH)
    for number, picked in enumerate(picks):
        yield 0.003 * (1 + math.cos(math.pi * number / len(picks))) / 2, data.images[picked], data.labels[picked]


def train(model: Net, data: Data) -> Iterator[float]:
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model))

    @tgd.jit
    @Tensor.train()
    def step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(images).cross_entropy(labels).backward()
        optimizer.step()
        return loss

    for rate, images, labels in batches(data):
        optimizer.lr = rate
        yield step(Tensor(images), Tensor(labels)).item()


def accuracy(model: Net, data: Data) -> float:
    return (model(Tensor(data.test_images)).argmax(1) == Tensor(data.test_labels)).mean().item()


if __name__ == "__main__":
    Tensor.manual_seed(0)
    model, data = Net(), load_data()
    for number, loss in enumerate(train(model, data)):
        if number % 30 == 0:
            print(f"step {number:3}  loss {loss:.4f}")
    print(f"accuracy on {HELD_OUT} held-out images: {accuracy(model, data):.1%}")
