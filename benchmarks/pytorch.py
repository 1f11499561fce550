"""PyTorch's programs on tgd, through an encrypted daemon, against eager PyTorch on the same cores, in float32.

Every side takes its batch on the CPU, and reads its result there. PyTorch has a thread for each core, and the huge
pages of our engines.
"""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.nn import functional

import tgd
import tgd.torch
from benchmarks.support.delay import delayed
from benchmarks.support.harness import Result, at_least, by_turns, daemons, duration, tcp_cluster
from benchmarks.support.machine import CORES

VOCABULARY, HEADS, LAYERS = 2048, 4, 4
DELAY = 0.010  # seconds, each way
WARM_UP = 3  # steps: the first also makes the optimizer's state


class Size(NamedTuple):
    width: int
    batch: int
    length: int


SMALL, TINY = Size(256, 16, 128), Size(128, 8, 64)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """It gives its loss."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Parameter(torch.randn(length, width))
        self.body = nn.Sequential(
            *(Block(width) for _ in range(LAYERS)), nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        )

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.body(self.tokens(tokens) + self.places).flatten(0, 1), labels.flatten())


def training_step(size: Size, device: str, is_compiled: bool = False) -> Callable[[], float]:
    torch.manual_seed(0)
    model, text = (
        Transformer(size.width, size.length).to(device),
        torch.randint(VOCABULARY, (size.batch, size.length + 1)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    forward = torch.compile(model, backend="tgd") if is_compiled else model

    def step() -> float:
        optimizer.zero_grad()
        loss = forward(text[:, :-1].to(device), text[:, 1:].to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def training(size: Size) -> Iterator[Result]:
    torch.compiler.reset()
    rows = {
        "compiled, with the model on the device": (training_step(size, "tgd", is_compiled=True), 0.9),
        "compiled, with the model and AdamW on the CPU": (training_step(size, "cpu", is_compiled=True), 0.9),
        "on the device, not compiled": (training_step(size, "tgd"), 0.6),
    }
    eager = training_step(size, "cpu")
    expected = [eager() for _ in range(WARM_UP)]
    for step, _ in rows.values():
        torch.testing.assert_close([step() for _ in range(WARM_UP)], expected, rtol=1e-4, atol=0)
    reference, *times = by_turns(eager, *(step for step, _ in rows.values()), rounds=5, repeats=3, lead_in=1)
    for (how, (_, target)), time in zip(rows.items(), times):
        figures = duration(time), f"PyTorch: {duration(reference)}"
        yield at_least(
            f"PyTorch training step, width {size.width}, {how}, speed",
            *figures,
            reference / time,
            target if size is SMALL else None,
        )


@torch.no_grad()
def inference(cluster: tgd.Cluster, title: str, model: nn.Module, example: torch.Tensor) -> Iterator[Result]:
    compiled = torch.compile(copy.deepcopy(model), backend="tgd")
    ours, theirs = lambda: compiled(example)[0], lambda: model(example)[0]
    time, reference = by_turns(ours, theirs, rounds=5, repeats=5, lead_in=1)
    before = cluster.stats()["bytes_sent"]
    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-3)
    extra = cluster.stats()["bytes_sent"] - before - example.nbytes
    yield at_least(f"{title}, compiled, speed", duration(time), f"PyTorch: {duration(reference)}", reference / time, 1)
    yield Result(
        f"{title}, bytes that a call sends beyond its input", f"{extra:,}", "", "", "≤ 10,000", extra <= 10_000
    )


def over_a_long_link() -> Result:
    with daemons(1) as addresses:
        [address] = addresses
        with (
            delayed(address, 0, "127.0.0.2") as near,
            delayed(address, DELAY, "127.0.0.3") as far,
            tgd.connect(f"{near}#0", f"{far}#0"),
        ):
            steps = [training_step(SMALL, device) for device in ("tgd:0", "tgd:1")]
            for step in steps * WARM_UP:
                step()
            times = by_turns(*steps, rounds=60)  # a step's own time drifts by more than a round trip
    trips = (times[1] - times[0]) / (2 * DELAY)
    figures = duration(times[1]), f"no delay: {duration(times[0])}", f"{trips:.1f} round trips more"
    return Result(
        f"PyTorch training step, width {SMALL.width}, not compiled, with {DELAY * 1e3:.0f} ms of delay each way",
        *figures,
        "≤ 2",
        trips <= 2,
    )


def measure() -> Iterator[Result]:
    torch.set_num_threads(CORES)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tcp_cluster(1) as cluster:
        bert = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
        yield from inference(cluster, "PyTorch's BERT on 128 tokens", bert, torch.randint(1000, 20_000, (1, 128)))
        resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        yield from inference(cluster, "PyTorch's ResNet-50", resnet, torch.rand(1, 3, 224, 224))
        yield from training(SMALL)
        yield from training(TINY)
    yield over_a_long_link()
