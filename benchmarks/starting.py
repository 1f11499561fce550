"""Whole processes, from their start: a first token, and a first result. And what a daemon costs at rest."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import psutil

import tgd
from benchmarks.harness import TGD, Result, at_most, by_turns, daemons, duration

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
TRANSFORMERS = f"""
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype="float32")
prompt = transformers.AutoTokenizer.from_pretrained({MODEL!r})({PROMPT!r}, return_tensors="pt")
print(int(model.generate(**prompt, max_new_tokens=1, do_sample=False)[0, -1]))
"""
FIRST_RESULT = "from tgd import Tensor; assert (Tensor([1.0, 2.0]) * 2).tolist() == [2, 4]"
RESTING_SECONDS = 10


def output(*command: str, **environment: str) -> str:
    """Python keeps its bytecode, as it does for a user."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, env=inherited | environment)


def first_tokens() -> Iterator[Result]:
    tokens = set()

    def ours(**environment: str) -> None:
        printed = output(*TGD, "generate", MODEL, PROMPT, "--max-tokens", "1", "--json", TGD_HOSTS="", **environment)
        tokens.update(json.loads(printed)["token_ids"])

    def cold() -> None:
        with tempfile.TemporaryDirectory() as folder:
            ours(POCL_CACHE_DIR=folder, TGD_HOME=folder)

    empty, warm, theirs = by_turns(
        cold, ours, lambda: tokens.add(int(output(sys.executable, "-c", TRANSFORMERS))), rounds=2
    )
    assert len(tokens) == 1
    for caches, seconds, limit in (("empty", empty, 3), ("warm", warm, 1)):
        title = f"`tgd generate` to its first token, {caches} caches"
        yield at_most(title, duration(seconds), f"transformers: {duration(theirs)}", seconds / theirs, limit)


def first_result(address: str) -> Result:
    ours, _, theirs = by_turns(
        lambda: output(sys.executable, "-c", FIRST_RESULT, TGD_HOSTS=address),
        lambda: time.sleep(3),  # lets the daemon get its next spare engine ready
        lambda: output(sys.executable, "-c", "import numpy"),
        rounds=11,
    )
    title = "connect, and read a first result"
    return at_most(title, duration(ours), f"Python and NumPy: {duration(theirs)}", ours / theirs, 3)


def resting(address: str, pid: int) -> Result:
    with tgd.connect(address):
        assert (tgd.Tensor([1.0]) * 2).item() == 2
        time.sleep(4)
        processes = [psutil.Process(pid), *psutil.Process(pid).children()]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(RESTING_SECONDS)
        share = (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / RESTING_SECONDS
    return Result("an idle daemon with a client", f"{share:.1%} of a core", "", "", "< 1%", share < 0.01)


def measure() -> Iterator[Result]:
    yield from first_tokens()
    with daemons(1) as started:
        [(address, pid)] = started.items()
        yield first_result(address)
        yield resting(address, pid)
