"""Shows how the generated kernels of a fixed set of models differ between two commits.

    python tools/kernel_diff.py main            # main against the working tree
    python tools/kernel_diff.py v0.1 v0.2 --device gpu --only matmul resnet --summary

It exits with 1 if any differ. Nothing is run, but the language models, ResNet-50 and BERT are downloaded once.
"""

import argparse
import difflib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODELS = ("matmul", "training", "smollm2", "gpt2", "resnet", "bert")

Kernels = dict[str, str]  # each one's launch and source, by its model and its name without the hash


def kernels_at(commit: str | None, device: str, models: list[str]) -> Kernels:
    """The models are always those of the working tree. Only tgd is the commit's."""
    with tempfile.TemporaryDirectory() as folder:
        if commit is not None:
            archive = subprocess.run(["git", "-C", ROOT, "archive", "--end-of-options", commit], capture_output=True)
            if archive.returncode:
                raise LookupError(f"there is no commit {commit!r}")
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
                files.extractall(folder, filter="data")
        # With a home of its own, no result of a search takes the place of the heuristics.
        environment = {"PYTHONPATH": str(ROOT) if commit is None else folder, "TGD_HOME": f"{folder}/home"}
        command = [sys.executable, "-P", str(ROOT / "tools" / "kernel_dump.py"), device, *models]
        result = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment)
    if result.returncode:
        raise LookupError(f"{commit or 'the working tree'} could not compile the models")
    kernels: Kernels = json.loads(result.stdout)
    return kernels


def differences(old: Kernels, new: Kernels) -> Iterator[tuple[str, str, list[str]]]:
    """The name of each kernel that is not the same in both, what became of it, and its diff."""
    for name in old | new:
        before, after = (_lines(kernels.get(name, "")) for kernels in (old, new))
        if before != after:
            change = "added" if name not in old else "removed" if name not in new else "changed"
            yield name, change, list(difflib.unified_diff(before, after, name, name, lineterm=""))


def _lines(text: str) -> list[str]:
    return re.sub(r"_[0-9a-f]{8}\(", "(", text, count=1).splitlines()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", help="the working tree, unless given")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu", help="the kind that is compiled for")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--summary", action="store_true", help="name the kernels, without their diffs")
    args = parser.parse_args()
    try:
        old, new = (kernels_at(commit, args.device, args.only) for commit in (args.old, args.new))
    except LookupError as error:
        parser.error(str(error))
    found = list(differences(old, new))
    for name, change, lines in found:
        print(f"{change}: {name}" if args.summary else "\n".join(lines))
    print(f"{len(found)} of {len(old | new)} kernels differ")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
