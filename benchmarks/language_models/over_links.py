"""Two hosts of a core each, with a gigabit link between them: decoding a large model, and reading a long prompt.

The client and the switch have no cores of their own. llama_cpp.py has the method of the comparison with llama.cpp.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tgd
from benchmarks.language_models.loading import LLAMA_8B
from benchmarks.support.harness import Result, at_least, by_turns
from benchmarks.support.llama_cpp import Match, Weights
from benchmarks.support.random_gguf import write_random_gguf
from benchmarks.support.rivals import LLAMA, left_out, llama_cpp_over
from benchmarks.support.shaped import CORES, GIGABIT, Network, shaped
from benchmarks.support.workloads import decoding_rates, prose, smollm2_folder
from tgd.models import Generator
from tgd.models.planning.planner import layout_of

LONG = 1800
WHERE = f"2 hosts of a core each, {GIGABIT.title}"


def decode(network: Network, cluster: tgd.Cluster, file: Path, prompt: list[int]) -> Iterator[Result]:
    weights = Weights("Llama of 8 billion random weights", "Q4_K_M", file, file)
    pair = Generator(tgd.models.load(file, cluster.devices[:2], split="auto"))
    work = f"decode, {WHERE}, auto ({layout_of(pair.model).kind})"
    two, one = decoding_rates([pair, Generator(tgd.models.load(file, cluster.devices[2:]))], prompt, tokens=4)
    title, reference = f"{weights.title}, {weights.format}, {work}", f"1 host with both cores: {one:.1f} tok/s"
    yield at_least(title, f"{two:.1f} tok/s", reference, two / one, 0.85)
    if LLAMA not in left_out():
        with llama_cpp_over(network, file, CORES[:2]) as peer:
            yield Match(weights, 2, pair, peer).decode(work, prompt, 1.4, rounds=2, tokens=2)


def prefill(cluster: tgd.Cluster, model: Path, prompt: list[int]) -> Result:
    def first_token(generator: Generator) -> int:
        return next(generator.generate(prompt, 1))

    works = [partial(first_token, Generator(tgd.models.load(model, cluster.devices[:count]))) for count in (1, 2)]
    assert works[0]() == works[1]()
    one, two = (len(prompt) / seconds for seconds in by_turns(*works, rounds=7))
    work = f"SmolLM2-135M, bf16, prefill of {len(prompt):,}, {WHERE}, pipeline"
    return at_least(work, f"{two:.0f} tok/s", f"1 such host: {one:.0f} tok/s", two / one, 1.7)


def measure() -> Iterator[Result]:
    model, text, (first, second) = smollm2_folder(), prose(LONG), CORES[:2]
    with tempfile.TemporaryDirectory(dir="build") as folder:  # the usual folder may be in memory
        file = write_random_gguf(Path(folder, "8B.gguf"), LLAMA_8B._replace(embedding=4), "Q4_K_M")
        with (
            shaped(GIGABIT, hosts=3) as network,
            network.cluster([{first}, {second}, {first, second}], ("--cache-size", "0")) as cluster,
        ):
            yield network.describe()
            yield prefill(cluster, model, text)
            yield from decode(network, cluster, file, text[:8])
