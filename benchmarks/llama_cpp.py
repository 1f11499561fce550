"""SmolLM2-135M against llama.cpp on the same bfloat16 weights, over two of its RPC servers and with none."""

from collections.abc import Callable, Iterator
from functools import partial

import transformers

from benchmarks.harness import Result, at_least, by_turns, tcp_cluster
from benchmarks.language import LONG, MODEL, PROMPT, TOKENS
from benchmarks.rivals import LLAMA, left_out, llama_cpp
from tgd.models import Generator, load

ROUNDS = 5


def decoding(prompt: list[int], tokens: list[int], generator: Generator) -> Callable[[], None]:
    stream, expected = generator.generate(prompt, len(tokens)), iter(tokens)

    def decode() -> None:
        # tgd works a token ahead, so the one that it made during the pause is not counted.
        assert all(next(stream) == next(expected) for _ in range(TOKENS + 1))

    return decode


def prefilling(prompt: list[int], answer: int, generator: Generator) -> Callable[[], None]:
    def prefill() -> None:
        assert next(generator.generate(prompt, 1)) == answer

    return prefill


def compared(work: str, ours: float, rival: str, theirs: float, limit: float | None) -> Result:
    return at_least(work, f"{ours:.1f} tok/s", f"{rival}: {theirs:.1f} tok/s", ours / theirs, limit)


def measure() -> Iterator[Result]:
    if LLAMA in left_out():
        return
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL).encode(PROMPT)
    with tcp_cluster(2) as cluster:
        split, whole = (Generator(load(MODEL, cluster.devices[:hosts])) for hosts in (2, 1))
        tokens = list(whole.generate(prompt, (ROUNDS + 2) * (TOKENS + 1)))
        long = tokens[:LONG]
        [answer] = whole.generate(long, 1)
        job = {"prompt": prompt, "tokens": tokens, "turn": TOKENS, "long": long, "answer": answer}
        works = {
            "decode": (TOKENS, partial(decoding, prompt, tokens)),
            "prefill": (LONG, partial(prefilling, long, answer)),
        }
        with llama_cpp(2, **job) as remote, llama_cpp(0, **job) as local:
            for work, (count, ours) in works.items():
                contenders = ours(split), remote(work), ours(whole), local(work)
                two, served, one, alone = (count / seconds for seconds in by_turns(*contenders, rounds=ROUNDS))
                title = f"SmolLM2-135M {work}" + f" of {LONG}" * (work == "prefill")
                yield compared(f"{title}, 2 hosts", two, f"{LLAMA}, 2 RPC servers", served, 1)
                yield compared(f"{title}, 1 host", one, f"{LLAMA}, local", alone, None)
