"""SmolLM2-135M's perplexity with quantised weights, against the same weights with float activations.

tgd runs `model(tokens)` on four rows of 512 tokens of prose. The reference is transformers in float32, with each matrix
quantised and restored by the gguf package. The same code takes the loss from the logits of both.
"""

import math
from collections.abc import Callable, Iterator

import gguf
import numpy as np
import torch
import transformers

import tgd
from benchmarks.support.harness import Result, tcp_cluster
from benchmarks.support.workloads import MODEL, prose

ROWS, LENGTH, LIMIT = 4, 512, 0.01


def perplexity(logits: Callable[[np.ndarray], np.ndarray]) -> float:
    losses = [
        torch.nn.functional.cross_entropy(torch.from_numpy(logits(row[None, :-1])[0]), torch.tensor(row[1:]).long())
        for row in np.array(prose(ROWS * LENGTH), np.int32).reshape(ROWS, LENGTH)
    ]
    return math.exp(np.mean(losses))


def ours(format: str) -> float:
    model = tgd.models.load(MODEL, quantize=format)
    return perplexity(lambda tokens: model(tgd.Tensor(tokens)).numpy())


@torch.no_grad()
def reference(format: str) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    kind = gguf.GGMLQuantizationType[format.upper()]
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.detach().numpy(), kind), kind)))
    return perplexity(lambda tokens: model(torch.tensor(tokens)).logits.numpy())


def measure() -> Iterator[Result]:
    transformers.logging.disable_progress_bar()
    with tcp_cluster(1):
        for format in ("q8_0", "q4_0"):
            found, expected = ours(format), reference(format)
            change = found / expected - 1
            figures = f"{found:.3f}", f"float activations: {expected:.3f}", f"{change:+.2%}"
            yield Result(f"SmolLM2-135M, {format}, perplexity", *figures, f"within {LIMIT:.0%}", abs(change) <= LIMIT)
