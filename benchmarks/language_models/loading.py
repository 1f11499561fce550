"""Loading GGUF files: a large vocabulary, and a model that no one daemon may hold. The files are deleted afterwards."""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import tokenizers
from huggingface_hub import hf_hub_download

import tgd
from benchmarks.support.harness import Result, at_most, by_turns, daemons, duration
from benchmarks.support.random_gguf import Shape, write_random_gguf
from benchmarks.support.rivals import LLAMA, left_out, llama_cpp
from benchmarks.support.workloads import MODEL, PROMPT

TOKENS = 150_000
LLAMA_8B = Shape(width=4096, inner=14_336, layers=32, heads=32, key_heads=8, vocabulary=128_256, context=2048)
QUOTA, MOST_MEMORY = 3 << 30, 500e6
TOLERANCE = 0.3  # how far below llama.cpp's best logit tgd's token may be, in standard deviations of the logits
# The command, and then the most memory that its process has had. getrusage would count the benchmark's own too.
COMMAND = """
import atexit, re, tgd.cli
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1]))
tgd.cli.main()
"""


def write_vocabulary(folder: Path) -> tuple[Path, Path]:
    """SmolLM2's, grown by random merges, as GGUF and as tokenizer.json."""
    stored, draw = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes()), random.Random(0)
    ids, merges = stored["model"]["vocab"], stored["model"]["merges"]
    short = [token for token in ids if len(token) <= 4]
    while len(ids) < TOKENS:
        left, right = draw.choices(short, k=2)
        if left + right not in ids:
            ids[left + right] = len(ids)
            merges.append(f"{left} {right}")
    (folder / "tokenizer.json").write_text(json.dumps(stored, ensure_ascii=False), "utf-8")
    special, tokens = {token["content"] for token in stored["added_tokens"]}, sorted(ids, key=ids.get)
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(merges)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return folder / "vocabulary.gguf", folder / "tokenizer.json"


def opening(folder: Path) -> Result:
    file, reference = write_vocabulary(folder)

    def ours() -> list[int]:
        return tgd.models.load_tokenizer(file).encode(PROMPT)

    def theirs() -> list[int]:
        return tokenizers.Tokenizer.from_file(str(reference)).encode(PROMPT).ids

    assert ours() == theirs()
    taken, expected = by_turns(ours, theirs, rounds=7)
    work = f"a GGUF file with {TOKENS:,} tokens, to a ready tokenizer"
    return at_most(
        work, duration(taken), f"its tokenizer.json in tokenizers: {duration(expected)}", taken / expected, 3
    )


def check_refused(file: Path, address: str) -> None:
    with tgd.connect(address) as cluster:
        try:
            tgd.models.load(file)
        except tgd.OutOfMemory as error:
            assert "needs" in str(error) and "free" in str(error) and cluster.stats()["bytes_sent"] < 1 << 16
        else:
            raise AssertionError("one daemon took the whole model")


def large_model(folder: Path) -> Result:
    file = write_random_gguf(folder / "8B.gguf", LLAMA_8B, "Q4_K_M")
    with daemons(2, flags=("--memory-limit", str(QUOTA), "--cache-size", "0")) as started:
        devices = [f"{address}#0" for address in started]
        check_refused(file, devices[0])
        flags = "--hosts", ",".join(devices), "--max-tokens", "4", "--timeout", "60", "--json"
        output = subprocess.check_output([sys.executable, "-c", COMMAND, "generate", file, PROMPT, *flags], text=True)
    report, kibibytes = map(json.loads, output.splitlines())
    made, peak = report["token_ids"], kibibytes * 1024
    assert len(report["devices"]) == 2 and len(made) == 4
    if LLAMA not in left_out():
        steps = zip([tgd.models.load_tokenizer(file).encode(PROMPT), *([token] for token in made)], made)
        with llama_cpp(file, servers=0) as peer:
            gaps = peer.ask(json.dumps({"flash": False, "clear": True, "steps": list(steps)}))[1::2]
        assert max(gaps) <= TOLERANCE, f"tgd's tokens are below llama.cpp's best by {gaps}"
    work = f"the client's peak memory: Llama of 8 billion random weights, Q4_K_M, on two daemons of {QUOTA >> 30} GiB"
    size, target = f"the file: {file.stat().st_size / 1e9:.1f} GB", f"< {MOST_MEMORY / 1e6:.0f} MB"
    return Result(work, f"{peak / 1e6:.0f} MB", size, "", target, peak < MOST_MEMORY, MOST_MEMORY / peak)


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory(dir="build") as folder:  # the usual folder may be in memory
        yield opening(Path(folder))
        yield large_model(Path(folder))
