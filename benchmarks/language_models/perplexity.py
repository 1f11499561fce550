"""SmolLM2-135M's perplexity with quantised weights, against the same weights with float activations.

tgd runs `model(tokens)` on four rows of 512 tokens of prose. The reference is transformers in float32, with each matrix
quantised and restored by the gguf package. The same code takes the loss from the logits of both.

The GGUF file in Q4_K_M is compared with llama.cpp, on the same file and rows.
"""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import tgd
from benchmarks.support.harness import Result, tcp_cluster
from benchmarks.support.llama_cpp import smollm2
from benchmarks.support.rivals import LLAMA, left_out, llama_cpp
from benchmarks.support.workloads import FORMATS, MODEL, prose

ROWS, LENGTH, LIMIT = 4, 512, 0.01


def rows() -> np.ndarray:
    return np.array(prose(ROWS * LENGTH), np.int32).reshape(ROWS, LENGTH)


def perplexity(logits: Callable[[np.ndarray], np.ndarray]) -> float:
    losses = [
        torch.nn.functional.cross_entropy(torch.from_numpy(logits(row[None, :-1])[0]), torch.tensor(row[1:]).long())
        for row in rows()
    ]
    return math.exp(np.mean(losses))


def ours(source: str | Path, quantize: str | None = None) -> float:
    model = tgd.models.load(source, quantize=quantize)
    return perplexity(lambda tokens: model(tgd.Tensor(tokens)).numpy())


@torch.no_grad()
def reference(format: str) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    kind = gguf.GGMLQuantizationType[format.upper()]
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.detach().numpy(), kind), kind)))
    return perplexity(lambda tokens: model(torch.tensor(tokens)).logits.numpy())


def by_llama_cpp(file: Path) -> float:
    with llama_cpp(file, servers=0) as peer:
        losses = [peer.ask(json.dumps({"flash": False, "clear": True, "text": row.tolist()})) for row in rows()]
    return math.exp(np.mean(losses))


def compared(format: str, found: float, other: str, expected: float) -> Result:
    change = found / expected - 1
    figures = f"{found:.3f}", f"{other}: {expected:.3f}", f"{change:+.2%}"
    return Result(f"SmolLM2-135M, {format}, perplexity", *figures, f"within {LIMIT:.0%}", abs(change) <= LIMIT)


def measure(*formats: str) -> Iterator[Result]:
    transformers.logging.disable_progress_bar()
    with tcp_cluster(1):
        for format in formats or ("q8_0", "q4_0", "Q4_K_M"):
            if format in FORMATS:
                yield compared(format, ours(MODEL, format), "float activations", reference(format))
            elif LLAMA not in left_out():
                file = smollm2(format).gguf
                yield compared(format, ours(file), LLAMA, by_llama_cpp(file))
