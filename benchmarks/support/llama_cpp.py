"""One model in tgd and in llama.cpp, by turns: the method of every comparison of the two.

tgd runs with its defaults, on encrypted TCP daemons. llama.cpp is built for this CPU, and has the same weights, a
thread for each core, the huge pages of our engines, and its weights read into those and not mapped. Where it is given
both settings of flash attention, both take turns and the faster is reported.

tgd goes first in each round, and llama.cpp is then fed the same tokens at the same positions. It is timed on
`llama_decode` and an argmax. Outside that time, it must find each of tgd's tokens the likeliest, but for rounding.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import tgd
from benchmarks.support.harness import Elsewhere, Result, at_least, by_turns, tcp_cluster
from benchmarks.support.random_gguf import Shape, write_random_gguf
from benchmarks.support.rivals import LLAMA, left_out, llama_cpp
from benchmarks.support.workloads import FORMATS, MODEL, PEERS, billion

# How far below llama.cpp's best logit tgd's token may be, in standard deviations of the logits. The two sides can
# choose differently only where two logits are nearer than their rounding errors. llama.cpp rounds activations to
# bfloat16 for such weights, and both round them to 8 bits for quantised ones, where a block's outlier coarsens the
# rest. A token picked by chance is about four below the best.
_TOLERANCE_OF_FLOATS, _TOLERANCE_OF_BLOCKS = 0.1, 0.3
_CALLS = 4  # timed, in a turn of decoding
EITHER = (False, True)  # settings of flash attention

Step = tuple[list[int], int]  # the tokens that were fed, and the token that tgd made of them


class Weights(NamedTuple):
    title: str
    format: str
    source: str | Path
    gguf: Path


def smollm2(format: str) -> Weights:
    """tgd starts from the hub's files where it can quantise to the format itself."""
    file = PEERS / "llama" / ("model.gguf" if format == "bf16" else f"model-{format.lower()}.gguf")
    return Weights("SmolLM2-135M", format, MODEL if format in FORMATS else file, file)


def random_llama(format: str) -> Weights:
    title, file = "Llama of 1.08 billion random weights", PEERS / "llama" / f"billion-{format.lower()}.gguf"
    if format in FORMATS:
        return Weights(title, format, billion(), file)
    return _drawn(title, format, file, Shape(width=2048, inner=5632, layers=20, heads=32, key_heads=4))


def random_mixture() -> Weights:
    """Its experts are as large as Qwen3-30B-A3B's. It has 2.7 billion weights, and a token uses 0.5 billion."""
    shape = Shape(width=2048, inner=768, layers=8, heads=16, key_heads=4, experts=64, active=8)
    return _drawn("Mixture of random weights, 8 of 64 experts", "Q4_K_M", PEERS / "llama" / "mixture.gguf", shape)


def _drawn(title: str, format: str, file: Path, shape: Shape) -> Weights:
    return Weights(title, format, file if file.exists() else write_random_gguf(file, shape, format), file)


@dataclass
class _Follower:
    """llama.cpp with one setting of flash attention. It repeats what tgd has done, call by call."""

    peer: Elsewhere
    has_flash: bool
    tolerance: float
    pending: list[tuple[list[Step], bool]] = field(default_factory=list)  # each call, and whether it starts afresh

    def times(self, repeats: int) -> list[float]:
        assert len(self.pending) == repeats
        return [self.repeat(*self.pending.pop(0)) for _ in range(repeats)]

    def repeat(self, steps: list[Step], is_fresh: bool) -> float:
        answer = self.peer.ask(json.dumps({"flash": self.has_flash, "clear": is_fresh, "steps": steps}))
        seconds, gaps = answer[::2], answer[1::2]
        assert all(gap <= self.tolerance for gap in gaps), f"tgd's tokens are below llama.cpp's best by {gaps}"
        return sum(seconds)


class Match:
    def __init__(self, weights: Weights, hosts: int, generator: tgd.models.Generator, peer: Elsewhere) -> None:
        self._weights, self._hosts, self._generator, self._peer = weights, hosts, generator, peer

    def prefill(self, prompt: list[int], target: float | None, rounds: int, flash: Sequence[bool] = EITHER) -> Result:
        """From an empty cache to the first token. Both sides warm up on the prompt's first 256 tokens."""
        followers, prompts = self._followers(flash), iter([prompt[:256], *[prompt] * rounds])

        def ours() -> None:
            fed = next(prompts)
            [token] = self._generator.generate(fed, 1)
            for follower in followers:
                follower.pending.append(([(fed, token)], True))

        times = by_turns(ours, *followers, rounds=rounds)
        return self._result(f"prefill of {len(prompt):,}", len(prompt), times, flash, target)

    def decode(
        self, work: str, prompt: list[int], target: float, rounds: int, tokens: int = 8, flash: Sequence[bool] = EITHER
    ) -> Result:
        """Greedy decoding after a prompt, timed in calls of so many tokens.

        The first call of each turn is not timed, on either side. It takes up whatever tgd worked out ahead during the
        pause, so that the others are in a steady state.
        """
        followers = self._followers(flash)
        # One token is spare, since tgd would have no next one to work on during the last.
        stream = self._generator.generate(prompt, (rounds + 1) * (_CALLS + 1) * tokens + 2)
        made = [next(stream)]
        for follower in followers:
            follower.repeat([(prompt, made[0])], is_fresh=True)

        def ours() -> None:
            made.extend([next(stream) for _ in range(tokens)])
            steps = [([fed], token) for fed, token in zip(made[-tokens - 1 :], made[-tokens:])]
            for follower in followers:
                follower.pending.append((steps, False))

        times = by_turns(ours, *followers, rounds=rounds, repeats=_CALLS, lead_in=1)
        return self._result(work, tokens, times, flash, target)

    def _followers(self, flash: Sequence[bool]) -> list[_Follower]:
        tolerance = _TOLERANCE_OF_FLOATS if self._weights.format == "bf16" else _TOLERANCE_OF_BLOCKS
        return [_Follower(self._peer, has_flash, tolerance) for has_flash in flash]

    def _result(
        self, work: str, tokens: int, times: list[float], flash: Sequence[bool], target: float | None
    ) -> Result:
        ours, (theirs, has_flash) = times[0], min(zip(times[1:], flash))
        servers = f", {self._hosts} RPC servers" * (self._hosts > 1)
        reference = f"{LLAMA}{servers}, flash attention {'on' if has_flash else 'off'}: {tokens / theirs:.1f} tok/s"
        title = f"{self._weights.title}, {self._weights.format}, {work}"
        return at_least(title, f"{tokens / ours:.1f} tok/s", reference, theirs / ours, target)


def matches(models: Iterable[Weights], hosts: int = 1) -> Iterator[tuple[str, Match]]:
    """Each model's format, with the model loaded on both sides. There are none where llama.cpp is left out."""
    if LLAMA in left_out():
        return
    with tcp_cluster(hosts) as cluster:
        for weights in models:
            with llama_cpp(weights.gguf, servers=hosts if hosts > 1 else 0) as peer:
                quantize = None if weights.source == weights.gguf else FORMATS[weights.format]
                model = tgd.models.load(weights.source, cluster.devices, quantize=quantize)
                assert len({block.device for block in model.blocks}) == hosts
                yield weights.format, Match(weights, hosts, tgd.models.Generator(model), peer)
