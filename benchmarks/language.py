"""SmolLM2-135M on two hosts, against transformers in float32, and the client's memory while it generates."""

import subprocess
import sys
from collections.abc import Iterator

import torch
import transformers

import tgd
from benchmarks.harness import Result, by_turns, tcp_cluster

MODEL, PROMPT, TOKENS, LONG = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is", 32, 128
# The kernel's own high-water mark. getrusage would count the memory of the process that started this one.
PEAK_OF_COMMAND = """
import atexit, tgd.cli
atexit.register(lambda: print(next(line for line in open("/proc/self/status") if "VmHWM" in line)))
tgd.cli.main()
"""


@torch.inference_mode()
def reference_tokens(model: torch.nn.Module, fed: list[int]) -> Iterator[int]:
    cache = None
    while True:
        output = model(torch.tensor([fed]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, fed = output.past_key_values, [int(output.logits.argmax())]
        yield fed[0]


def measure() -> Iterator[Result]:
    transformers.logging.disable_progress_bar()
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt, rounds = transformers.AutoTokenizer.from_pretrained(MODEL).encode(PROMPT), 5
    with tcp_cluster(2):
        generator = tgd.models.Generator(tgd.models.load(MODEL))
        streams = [generator.generate(prompt, 1000), reference_tokens(reference, prompt)]
        made: list[list[int]] = [[], []]

        def decode(side: int) -> None:
            # tgd works a token ahead, so the one that it made during the pause is not counted.
            made[side] += [next(streams[side]) for _ in range(TOKENS + (side == 0))]

        ours, theirs = (TOKENS / s for s in by_turns(lambda: decode(0), lambda: decode(1), rounds=rounds))
        assert made[0][: len(made[1])] == made[1]
        figures = f"{ours:.1f} tok/s", f"PyTorch: {theirs:.1f} tok/s", f"{ours / theirs:.2f}×"
        yield Result("SmolLM2-135M decode, 2 hosts", *figures, "≥ 2×", ours >= 2 * theirs)

        long = made[1][:LONG]
        prefills = (lambda: next(generator.generate(long, 1)), lambda: next(reference_tokens(reference, long)))
        assert prefills[0]() == prefills[1]()
        ours, theirs = (LONG / seconds for seconds in by_turns(*prefills, rounds=rounds))
        figures = f"{ours:.0f} tok/s", f"PyTorch: {theirs:.0f} tok/s", f"{ours / theirs:.2f}×"
        yield Result(f"SmolLM2-135M prefill of {LONG}, 2 hosts", *figures, "", True)

    for name in (MODEL, "openai-community/gpt2") if sys.platform == "linux" else ():
        command = [sys.executable, "-c", PEAK_OF_COMMAND, "generate", name, PROMPT, "--local", "2", "--json"]
        megabytes = int(subprocess.check_output(command, text=True).split()[-2]) * 1024 / 1e6
        work = f"client's peak memory, {name.partition('/')[2]}"
        yield Result(work, f"{megabytes:.0f} MB", "", "", "< 500 MB", megabytes < 500)
