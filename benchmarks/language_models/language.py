"""SmolLM2-135M on two encrypted hosts, against transformers, and the client's memory while it generates.

tgd reads the weights as they are stored, in bfloat16, and computes in float32. PyTorch is eager, with the huge pages of
our engines, and is timed both ways: in bfloat16 it reads as many bytes, and in float32 it must give the same tokens.
"""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch
import transformers

import tgd
from benchmarks.support.harness import Result, at_least, by_turns, tcp_cluster
from benchmarks.support.workloads import MODEL, PROMPT, prose
from tgd.models import Generator

TOKENS, LONG = 32, 128
# The kernel's own high-water mark. getrusage would count the memory of the process that started this one.
PEAK_OF_COMMAND = """
import atexit, tgd.cli
atexit.register(lambda: print(next(line for line in open("/proc/self/status") if "VmHWM" in line)))
tgd.cli.main()
"""


@torch.inference_mode()
def reference_tokens(model: transformers.PreTrainedModel, fed: list[int]) -> Iterator[int]:
    cache = None
    while True:
        output = model(torch.tensor([fed]).to(model.device), past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, fed = output.past_key_values, [int(output.logits.argmax())]
        yield fed[0]


def against_torch(work: str, tokens: int, times: list[float], target: float) -> Iterator[Result]:
    ours, *theirs = (tokens / seconds for seconds in times)
    for dtype, rate, limit in zip(("bf16", "fp32"), theirs, (None, target), strict=True):
        yield at_least(work, f"{ours:.1f} tok/s", f"PyTorch in {dtype}: {rate:.1f} tok/s", ours / rate, limit)


def decoding(generators: list[Generator], references: list[transformers.PreTrainedModel]) -> Iterator[Result]:
    prompt, tokens = tgd.models.load_tokenizer(MODEL).encode(PROMPT), 4
    streams = [each.generate(prompt, 1000) for each in generators]
    streams += [reference_tokens(each, prompt) for each in references]
    made: list[list[int]] = [[] for _ in streams]

    def decode(side: int) -> None:
        made[side] += [next(streams[side]) for _ in range(tokens)]

    # The lead-in takes up what tgd worked out ahead during the pause.
    alone, *times = by_turns(*(partial(decode, side) for side in range(len(streams))), rounds=4, repeats=4, lead_in=1)
    one_host, two_hosts, rounded, exact = made
    assert one_host == two_hosts == exact and rounded[0] == exact[0]  # bfloat16 activations soon stray
    work, figures = "SmolLM2-135M, bf16, decode, 2 hosts", f"{tokens / times[0]:.1f} tok/s"
    yield from against_torch(work, tokens, times, 4)
    yield at_least(work, figures, f"1 host: {tokens / alone:.1f} tok/s", alone / times[0], 0.9)


def prefilling(generator: Generator, references: list[transformers.PreTrainedModel]) -> Iterator[Result]:
    prompt = prose(LONG)
    works = [lambda: next(generator.generate(prompt, 1))]
    works += [lambda model=model: next(reference_tokens(model, prompt)) for model in references]
    assert len({work() for work in works}) == 1
    yield from against_torch(f"SmolLM2-135M, bf16, prefill of {LONG}, 2 hosts", LONG, by_turns(*works, rounds=3), 0.8)


def measure() -> Iterator[Result]:
    transformers.logging.disable_progress_bar()
    references = [
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype) for dtype in ("bfloat16", "float32")
    ]
    for parameter in references[0].parameters():
        parameter.data = parameter.data.clone()  # out of the mapped file, and into huge pages
    with tcp_cluster(2) as cluster:
        generators = [Generator(tgd.models.load(MODEL, cluster.devices[:hosts])) for hosts in (1, 2)]
        yield from decoding(generators, references)
        yield from prefilling(generators[1], references)

    for name in (MODEL, "openai-community/gpt2") if sys.platform == "linux" else ():
        command = [sys.executable, "-c", PEAK_OF_COMMAND, "generate", name, PROMPT, "--local", "2", "--json"]
        megabytes = int(subprocess.check_output(command, text=True).split()[-2]) * 1024 / 1e6
        work = f"client's peak memory, {name.partition('/')[2]}"
        yield Result(work, f"{megabytes:.0f} MB", "", "", "< 500 MB", megabytes < 500)
