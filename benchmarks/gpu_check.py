"""Checks and times the CUDA back end on this machine's first card, in under 8 minutes and with no network.

`python -m benchmarks.gpu_check [FOLDER]` runs it from a checkout, with whatever is installed. It writes log.txt and
table.md as it goes, by default in build/gpu-check. With `--toy`, the sizes suit the stand-in for the driver.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 470
_GRACE = 4  # seconds for a step to end once it is told to
_LEAST = 3
# Each step's share of the time. What one leaves goes to those after it.
_SELF_TEST, _SUITE = 45, 150
_TIMINGS = {"latency": 30, "products": 40, "streams": 35, "decode-bf16": 50, "decode-q4_0": 50, "prefill": 70}
_DISCOVER = "from tgd.runtime.backends.discovery import discover; print(discover('cuda', ['0']).offers[0].info)"
_TIME = """import sys
from benchmarks.gpu import measure
for row in measure(*sys.argv[1:]):
    print(f"\\n| {' | '.join(row[:5])}{'' if row.is_met else ', **missed**'} |")"""


class Check:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.failed: list[str] = []
        self._home = tempfile.TemporaryDirectory(prefix="tgd-")  # so that no earlier tuning counts
        self._log, self._table = folder / "log.txt", folder / "table.md"
        self._end, self._shares = time.monotonic() + SECONDS, _SELF_TEST + _SUITE + sum(_TIMINGS.values())
        for file in (self._log, self._table):
            file.write_text("")

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self._table.open("a") as table:
            print(line, file=table)

    def lines(self, name: str, share: int, *arguments: str, may_overrun: bool = False) -> Iterator[str]:
        """What a Python process prints, which also goes to the log. If that fails, its last words go to the table."""
        start = time.monotonic()
        deadline = start + max((self._end - start) * share / self._shares - _GRACE, _LEAST)
        self._shares -= share
        with self._log.open("a") as log, self._log.open(errors="replace") as reader:
            print(f"\n==== {name}", file=log, flush=True)
            reader.seek(0, os.SEEK_END)
            process = _started(arguments, log.fileno(), self._home.name)
            last = text = ""
            try:
                while (status := process.poll()) is None or text != (text := text + reader.read()) or "\n" in text:
                    *whole, text = (text + reader.read()).split("\n")
                    last = next(filter(str.strip, reversed(whole)), last)
                    yield from whole
                    if status is None and time.monotonic() > deadline:
                        break
                    time.sleep(0.1)
            finally:
                _stop(process)
        if status is None and may_overrun:
            self.say(f"| {name} | the rest were left out, for lack of time | | | |")
        elif status != 0:
            reason = f"was stopped after {time.monotonic() - start:.0f} s" if status is None else "failed"
            self.failed.append(name)
            self.say(f"| {name} | **{reason}** | {last.replace('|', '/')[:300]} | | |")


def _started(arguments: Sequence[str], log: int, home: str) -> subprocess.Popen[bytes]:
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"TGD_BACKEND": "cuda", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONPATH": paths}
    settings["TGD_HOME"] = home
    command, environment = [sys.executable, *arguments], os.environ | settings
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With the daemons that it has started. Interrupted, pytest still prints why its tests failed."""
    for request in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, request)
            process.wait(_GRACE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    check, size = Check(options.folder), "toy" if options.toy else "full"
    check.say("| Work | tgd | Reference | Ratio | Target |\n|---|---|---|---|---|")
    for line in check.lines("self-test", _SELF_TEST, "-c", _DISCOVER):
        if found := re.match(r"DeviceInfo\(name='(.*?)'.*driver='(.*?)'", line):
            check.say(f"| self-test | passed | {found[1]}, {found[2]} | | |")
    if check.failed:
        sys.exit(f"the card did not pass its self-test: see {options.folder / 'log.txt'}")
    tests = [f"tests/{name}" for name in (ROOT / "tests/cuda/suite.txt").read_text().split()]
    pytest = "-m", "pytest", "-v", "--tb=short", "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"
    passed = 0
    for line in check.lines(
        "tests", _SUITE, *pytest, "--device=0", *(tests[:1] if options.toy else tests), may_overrun=True
    ):
        passed += "%] PASSED" in line
        if found := re.search(r"%\] (FAILED|ERROR) (.*)", line):
            check.failed.append(found[2].strip())
            check.say(f"| `{found[2].strip()}` | **{found[1].lower()}** | | | |")
    check.say(f"| tests | {passed} passed | | | |")
    for name, share in _TIMINGS.items():
        for line in check.lines(name, share, "-c", _TIME, name, size):
            if line.startswith("| "):
                check.say(line)
    print(f"\nSend us the two files in {options.folder}." + " At toy sizes, its figures mean nothing." * options.toy)
    sys.exit(f"did not pass: {', '.join(check.failed)}" if check.failed else 0)


if __name__ == "__main__":
    main()
