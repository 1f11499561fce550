"""SmolLM2-135M on two hosts, against transformers in float32, and the client's memory while it generates."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch
import transformers

import tgd
from benchmarks.harness import Result, at_least, by_turns, tcp_cluster

MODEL, PROMPT, TOKENS, LONG = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is", 32, 128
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


def measure() -> Iterator[Result]:
    transformers.logging.disable_progress_bar()
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt, rounds = transformers.AutoTokenizer.from_pretrained(MODEL).encode(PROMPT), 5
    with tcp_cluster(2) as cluster, tcp_cluster(2, is_encrypted=True) as encrypted:
        groups = cluster.devices, cluster.devices[:1], encrypted.devices
        generator, *others = (tgd.models.Generator(tgd.models.load(MODEL, devices)) for devices in groups)
        streams = [reference_tokens(reference, prompt), *(each.generate(prompt, 1000) for each in (generator, *others))]
        made: list[list[int]] = [[] for _ in streams]

        def decode(side: int) -> None:
            # tgd works a token ahead, so the one that it made during the pause is not counted.
            made[side] += [next(streams[side]) for _ in range(TOKENS + (side > 0))]

        times = by_turns(*(partial(decode, side) for side in range(len(streams))), rounds=rounds)
        theirs, ours, alone, curve = (TOKENS / seconds for seconds in times)
        assert all(tokens[: len(made[0])] == made[0] for tokens in made)
        work, figures = "SmolLM2-135M decode, 2 hosts", f"{ours:.1f} tok/s"
        yield at_least(work, f"{figures}; CURVE {curve:.1f}", f"PyTorch: {theirs:.1f} tok/s", ours / theirs, 4)
        yield at_least(work, figures, f"1 host: {alone:.1f} tok/s", ours / alone, 0.9)

        long = made[0][:LONG]
        prefills = (lambda: next(generator.generate(long, 1)), lambda: next(reference_tokens(reference, long)))
        assert prefills[0]() == prefills[1]()
        ours, theirs = (LONG / seconds for seconds in by_turns(*prefills, rounds=rounds))
        figures = f"{ours:.0f} tok/s", f"PyTorch: {theirs:.0f} tok/s"
        yield at_least(f"SmolLM2-135M prefill of {LONG}, 2 hosts", *figures, ours / theirs, 0.8)

    for name in (MODEL, "openai-community/gpt2") if sys.platform == "linux" else ():
        command = [sys.executable, "-c", PEAK_OF_COMMAND, "generate", name, PROMPT, "--local", "2", "--json"]
        megabytes = int(subprocess.check_output(command, text=True).split()[-2]) * 1024 / 1e6
        work = f"client's peak memory, {name.partition('/')[2]}"
        yield Result(work, f"{megabytes:.0f} MB", "", "", "< 500 MB", megabytes < 500)
