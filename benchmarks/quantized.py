"""SmolLM2-135M with quantised weights, against the bfloat16 ones that it is published with."""

import functools
from collections.abc import Iterator

import tgd
from benchmarks.harness import Result, by_turns, tcp_cluster

MODEL, PROMPT, TOKENS, LONG = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is", 32, 128
FORMATS = (None, "q8_0", "q4_0")


def decode(tokens: Iterator[int]) -> None:
    for _ in range(TOKENS + 1):  # tgd works a token ahead, so the one that it made during the pause is not counted
        next(tokens)


def prefill(generator: tgd.models.Generator) -> None:
    next(generator.generate(range(LONG), 1))


def measure() -> Iterator[Result]:
    prompt, generators, sizes = tgd.models.load_tokenizer(MODEL).encode(PROMPT), [], []
    with tcp_cluster(1) as cluster:
        for format in FORMATS:
            before = cluster.stats()["memory_used"]
            generators.append(tgd.models.Generator(tgd.models.load(MODEL, quantize=format)))
            sizes.append((cluster.stats()["memory_used"] - before) / 1e6)
        decodes = by_turns(*(functools.partial(decode, each.generate(prompt, 1000)) for each in generators), rounds=7)
        prefills = by_turns(*(functools.partial(prefill, each) for each in generators), rounds=5)

    for at, format in enumerate(FORMATS[1:], 1):
        work, has_target = f"SmolLM2-135M in {format},", format == "q8_0"
        figures = f"{sizes[at]:.0f} MB", f"bf16: {sizes[0]:.0f} MB", f"{sizes[at] / sizes[0]:.2f}×"
        yield Result(f"{work} weights", *figures, "< 0.6×" * has_target, sizes[at] < 0.6 * sizes[0])
        ours, theirs = TOKENS / decodes[at], TOKENS / decodes[0]
        figures = f"{ours:.1f} tok/s", f"bf16: {theirs:.1f} tok/s", f"{ours / theirs:.2f}×"
        yield Result(f"{work} decode", *figures, "> 1×" * has_target, ours > theirs or not has_target)
        ours, theirs = LONG / prefills[at], LONG / prefills[0]
        figures = f"{ours:.0f} tok/s", f"bf16: {theirs:.0f} tok/s", f"{ours / theirs:.2f}×"
        yield Result(f"{work} prefill of {LONG}", *figures, "", True)
