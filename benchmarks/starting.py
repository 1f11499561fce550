"""Whole processes, from their start: a first token, and a first result.

`tgd generate` starts its own daemon. It runs with an empty TGD_HOME, which holds all of its caches, and then again with
what that run left there. The transformers script loads the same bfloat16 weights, and has the huge pages of our
engines. The model's files are on disk, and neither side asks the hub about them.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from huggingface_hub import snapshot_download

from benchmarks.support.harness import SPARE_SECONDS, TGD, Result, at_most, by_turns, daemons, duration
from benchmarks.support.machine import HUGE_PAGES
from benchmarks.support.workloads import MODEL, PROMPT

TRANSFORMERS = f"""
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype="bfloat16")
prompt = transformers.AutoTokenizer.from_pretrained({MODEL!r})({PROMPT!r}, return_tensors="pt")
print(int(model.generate(**prompt, max_new_tokens=1, do_sample=False)[0, -1]))
"""
FIRST_RESULT = "from tgd import Tensor; assert (Tensor([1.0, 2.0]) * 2).tolist() == [2, 4]"


def output(*command: str, **environment: str) -> str:
    """Python keeps its bytecode, as it does for a user."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    run = subprocess.run(command, text=True, capture_output=True, env=inherited | environment)
    if run.returncode:
        raise SystemExit(f"a process ended with status {run.returncode}: {run.stderr[-250:]}")
    return run.stdout


def first_tokens() -> Iterator[Result]:
    snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    tokens, homes, offline = set(), [], {"HF_HUB_OFFLINE": "1"}

    def again() -> None:
        command = *TGD, "generate", MODEL, PROMPT, "--max-tokens", "1", "--json"
        [token] = json.loads(output(*command, TGD_HOSTS="", TGD_HOME=homes[-1], **offline))["token_ids"]
        tokens.add(token)

    def afresh() -> None:
        homes.append(tempfile.mkdtemp(dir=folder))
        again()

    def script() -> None:
        tokens.add(int(output(sys.executable, "-c", TRANSFORMERS, **offline, **HUGE_PAGES)))

    with tempfile.TemporaryDirectory() as folder:
        empty, warm, theirs = by_turns(afresh, again, script, rounds=2)
    assert len(tokens) == 1
    for caches, seconds, limit in (("empty", empty, 1), ("warm", warm, 0.3)):
        title = f"`tgd generate` to its first token, {caches} caches"
        yield at_most(title, duration(seconds), f"transformers: {duration(theirs)}", seconds / theirs, limit)


def first_result(address: str) -> Result:
    ours, _, theirs = by_turns(
        lambda: output(sys.executable, "-c", FIRST_RESULT, TGD_HOSTS=address),
        lambda: time.sleep(SPARE_SECONDS),
        lambda: output(sys.executable, "-c", "import numpy"),
        rounds=3,
    )
    title = "connect, and read a first result"
    return at_most(title, duration(ours), f"Python and NumPy: {duration(theirs)}", ours / theirs, 3)


def measure() -> Iterator[Result]:
    yield from first_tokens()
    with daemons(1) as started:
        yield first_result(*started)
