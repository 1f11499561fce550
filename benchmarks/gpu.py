"""This machine's first GPU, against PyTorch's eager mode, a copy's bandwidth and a bare launch on the same card.

tgd's work is under `tgd.jit`. The daemon and the bare ZeroMQ are on loopback TCP, and not encrypted. A card that cannot
hold the 8B Llama gets fewer of its layers, and the row says so.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import tgd
from benchmarks import replay
from benchmarks.support import bare_launches
from benchmarks.support.harness import Result, at_least, at_most, by_turns, duration, peer, tcp_cluster
from benchmarks.support.random_llama import LLAMA_8B, matrices, random_llama
from tgd import Tensor
from tgd.nn.state import get_parameters

RUN = 10  # calls before each wait for the device
STREAMS = {
    "elementwise chain": (lambda x: (x * 2 + 1).relu() * x,) * 2,
    "softmax": (lambda x: x.softmax(1),) * 2,
    "layer norm": (Tensor.layernorm, lambda x: torch.nn.functional.layer_norm(x, x.shape[1:])),
}


class Sizes(NamedTuple):
    reference: str  # PyTorch's device
    side: int
    stream: tuple[int, int]
    llama: dict[str, int]
    prompt: int
    tokens: int
    replays: int


_TOY_LLAMA = LLAMA_8B | {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES = {
    "full": Sizes("cuda", 4096, (1 << 16, 4096), LLAMA_8B, 2048, 64, 200),
    "toy": Sizes("cpu", 128, (16, 256), _TOY_LLAMA | {"num_attention_heads": 8}, 24, 2, 2),
}


def runs(work: Callable[[], object], wait: Callable[[], None], count: int = RUN) -> Callable[[], None]:
    def run() -> None:
        for _ in range(count):
            work()
        wait()

    return run


def waiting(sizes: Sizes) -> Callable[[], None]:
    return getattr(torch, sizes.reference).synchronize


def check(ours: Tensor, theirs: torch.Tensor) -> None:
    expected, tolerance = theirs.float().cpu().numpy(), 3e-2 if theirs.dtype == torch.bfloat16 else 1e-4
    assert np.linalg.norm(ours.float().numpy() - expected) <= tolerance * np.linalg.norm(expected), "a wrong result"


def bandwidth(count: float, seconds: float) -> str:
    return f"{count / seconds / 1e9:,.0f} GB/s"


def copying(sizes: Sizes, share: int = 1) -> tuple[Callable[[], None], int]:
    """Copies within the device, and the bytes that they read and write."""
    source, target = (torch.ones(math.prod(sizes.stream) // share, device=sizes.reference) for _ in range(2))
    return runs(partial(target.copy_, source), waiting(sizes)), RUN * 2 * source.nbytes


def products(cluster: tgd.Cluster, sizes: Sizes) -> Iterator[Result]:
    """Ten in a chain, as one replay."""

    def chain(x: Tensor | torch.Tensor, matrix: Tensor | torch.Tensor) -> Tensor | torch.Tensor:
        for _ in range(RUN):
            x = x @ matrix
        return x

    for dtype in ("bfloat16", "float32"):
        arrays = [torch.randn(sizes.side, sizes.side) * scale for scale in (1, sizes.side**-0.5)]
        ours = partial(tgd.jit(chain), *(Tensor(array.numpy(), dtype=dtype) for array in arrays))
        theirs = partial(chain, *(array.to(sizes.reference, getattr(torch, dtype)) for array in arrays))
        with tgd.opt_in(tensor_cores=dtype != "float32"):  # without which OpenCL would not use them
            check(ours(), theirs())
            times = by_turns(runs(ours, cluster.synchronize, 4), runs(theirs, waiting(sizes), 4), rounds=2)
        fast, best = (f"{4 * RUN * 2 * sizes.side**3 / seconds / 1e12:.1f} TFLOP/s" for seconds in times)
        yield at_least(f"{dtype} matmul, {sizes.side}³", fast, f"PyTorch: {best}", times[1] / times[0], 0.9)


def streams(cluster: tgd.Cluster, sizes: Sizes) -> Iterator[Result]:
    x, (copies, moved) = Tensor.randn(sizes.stream).realize(), copying(sizes)
    for name, (ours, theirs) in STREAMS.items():
        work = partial(tgd.jit(ours), x)
        check(work()[-8:], theirs(torch.tensor(x[-8:].numpy())))
        time, best = by_turns(runs(work, cluster.synchronize), copies, rounds=3, repeats=3)
        yield at_least(name, bandwidth(moved, time), f"a copy: {bandwidth(moved, best)}", best / time, 0.8)


def fitting(device: tgd.Device, settings: dict[str, int], bytes_per_weight: float) -> tuple[dict[str, int], str]:
    """With as many layers as there is room for, a vocabulary to match, and a name that says so."""
    for layers in range(total := settings["num_hidden_layers"], 0, -1):
        fewer = settings | {"num_hidden_layers": layers, "vocab_size": settings["vocab_size"] * layers // total}
        weights = sum(map(math.prod, matrices(fewer).values()))
        if weights * bytes_per_weight < 0.6 * device.memory_free:
            return fewer, f"Llama of {weights / 1e9:.1f}B" + f" ({layers} of {total} layers)" * (layers < total)
    raise SystemExit(f"{device.name} has no room for one layer")


def decode(cluster: tgd.Cluster, sizes: Sizes, format: str, width: float, target: float) -> Iterator[Result]:
    copies, moved = copying(sizes, 4)  # which leaves room for the model
    settings, name = fitting(device := cluster.devices[0], sizes.llama, width)
    model = random_llama(device, settings, format)
    read = sum(tensor.nbytes() for tensor in get_parameters([model.blocks, model.head]))
    generator = tgd.models.Generator(model)
    tokens = generator.generate([1], 1000)
    # tgd works a token ahead, and the wait covers that one, so each run makes as many tokens as it takes.
    time, best = by_turns(runs(partial(next, tokens), cluster.synchronize, sizes.tokens), copies, rounds=3)
    speed, ceiling = sizes.tokens / time, moved / best / read
    reference = f"a copy's bandwidth over the weights: {ceiling:,.0f} tok/s"
    yield at_least(f"decode, {name}, {format}", f"{speed:,.0f} tok/s", reference, speed / ceiling, target)


def prefill(cluster: tgd.Cluster, sizes: Sizes) -> Iterator[Result]:
    import transformers

    settings, name = fitting(device := cluster.devices[0], sizes.llama, 2 * 2)
    generator, prompt = tgd.models.Generator(random_llama(device, settings)), [n % 256 for n in range(sizes.prompt)]
    with torch.device(sizes.reference):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**settings), dtype=torch.bfloat16
        )
        tokens = torch.tensor([prompt])
    works = lambda: next(generator.generate(prompt, 1)), lambda: int(model(tokens, logits_to_keep=1).logits.argmax())
    time, best = by_turns(*works, rounds=3, lead_in=1)
    fast, reference = (f"{len(prompt) / seconds:,.0f} tok/s" for seconds in (time, best))
    yield at_least(f"prefill of {len(prompt):,}, {name}, bf16", fast, f"PyTorch: {reference}", best / time, 0.8)


def latency(cluster: tgd.Cluster, sizes: Sizes) -> Iterator[Result]:
    [item] = (Tensor(np.zeros(replay.COUNT, np.float32)) + 1).schedule()
    launch = bare_launches.BY_BACKEND[cluster.devices[0].backend](item)
    with peer("bare_zeromq") as bare:
        time, *floor = by_turns(replay.ours(cluster, "1"), launch, bare("trip"), rounds=3, repeats=sizes.replays)
    reference = "a bare launch and read, and a round trip: {} + {}".format(*map(duration, floor))
    yield at_most(replay.WORKS["1"][0], duration(time), reference, time / sum(floor), 2)


PARTS = {
    "latency": latency,
    "products": products,
    "streams": streams,
    "decode-bf16": partial(decode, format="bf16", width=2, target=0.7),
    "decode-q4_0": partial(decode, format="q4_0", width=18 / 32, target=0.5),
    "prefill": prefill,
}


def measure(only: str = "", size: str = "full") -> Iterator[Result]:
    for name in [only] if only else PARTS:
        if name != "latency" and size == "full" and not torch.cuda.is_available():
            raise SystemExit("PyTorch finds no GPU here, so there is nothing to compare with")
        with tcp_cluster(1, is_encrypted=False, kind="gpu") as cluster, torch.inference_mode():
            yield from PARTS[name](cluster, SIZES[size])
        torch.cuda.empty_cache()
