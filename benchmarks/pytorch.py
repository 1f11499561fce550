"""PyTorch's programs on tgd, through an encrypted daemon, against eager PyTorch on the same cores, in float32.

Every side takes its batch on the CPU, and reads its result there. PyTorch has a thread for each core, and the huge
pages of our engines.
"""

import copy
from collections.abc import Callable, Iterator

import torch
import transformers
from torch import nn
from torch.nn import functional

import tgd
import tgd.torch
from benchmarks.support.delay import delayed
from benchmarks.support.harness import Result, at_least, by_turns, daemons, duration, tcp_cluster
from benchmarks.support.machine import CORES

VOCABULARY, WIDTH, HEADS, LAYERS, BATCH, LENGTH = 2048, 256, 4, 4, 16, 128
DELAY = 0.010  # seconds, each way
WARM_UP = 3  # steps: the first also makes the optimizer's state


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """It gives its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.body(self.tokens(tokens) + self.places).flatten(0, 1), labels.flatten())


def training_step(device: str, is_compiled: bool = False) -> Callable[[], float]:
    torch.manual_seed(0)
    model, text = Transformer().to(device), torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    forward = torch.compile(model, backend="tgd") if is_compiled else model

    def step() -> float:
        optimizer.zero_grad()
        loss = forward(text[:, :-1].to(device), text[:, 1:].to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def training() -> Iterator[Result]:
    rows = {
        "compiled, with the model on the device": (training_step("tgd", is_compiled=True), 0.9),
        "compiled, with the model and AdamW on the CPU": (training_step("cpu", is_compiled=True), 0.9),
        "on the device, not compiled": (training_step("tgd"), 0.6),
    }
    eager = training_step("cpu")
    expected = [eager() for _ in range(WARM_UP)]
    for step, _ in rows.values():
        torch.testing.assert_close([step() for _ in range(WARM_UP)], expected, rtol=1e-4, atol=0)
    reference, *times = by_turns(eager, *(step for step, _ in rows.values()), rounds=5, repeats=3, lead_in=1)
    for (how, (_, target)), time in zip(rows.items(), times):
        figures = duration(time), f"PyTorch: {duration(reference)}"
        yield at_least(
            f"PyTorch training step of a small transformer, {how}, speed", *figures, reference / time, target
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
    times = []
    with daemons(1) as addresses:
        for seconds, at in ((0, "127.0.0.2"), (DELAY, "127.0.0.3")):
            with delayed(next(iter(addresses)), seconds, at) as address, tgd.connect(f"{address}#0"):
                times += by_turns(training_step("tgd"), rounds=5, repeats=3, lead_in=WARM_UP)
    trips = (times[1] - times[0]) / (2 * DELAY)
    figures = duration(times[1]), f"no delay: {duration(times[0])}", f"{trips:.1f} round trips more"
    return Result(f"That step, not compiled, with {DELAY * 1e3:.0f} ms of delay each way", *figures, "≤ 2", trips <= 2)


def measure() -> Iterator[Result]:
    torch.set_num_threads(CORES)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tcp_cluster(1) as cluster:
        bert = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
        yield from inference(cluster, "PyTorch's BERT on 128 tokens", bert, torch.randint(1000, 20_000, (1, 128)))
        resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        yield from inference(cluster, "PyTorch's ResNet-50", resnet, torch.rand(1, 3, 224, 224))
        yield from training()
    yield over_a_long_link()
