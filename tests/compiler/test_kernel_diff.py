import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_it_shows_what_a_change_does_to_kernels_and_that_the_rest_keep_their_names(tmp_path):
    for folder in ("tgd", "client", "compiler", "daemon", "runtime", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit --message first"):
        subprocess.run(["git", "-C", tmp_path, *command.split()], check=True, capture_output=True)
    dialects = tmp_path / "compiler" / "targets" / "opencl.py"
    dialects.write_text(dialects.read_text().replace("barrier(CLK_LOCAL_MEM_FENCE)", "wait_here()"))

    def diff(*args):
        command = [sys.executable, tmp_path / "tools" / "kernel_diff.py", *args, "--only", "training"]
        return subprocess.run(command, capture_output=True, text=True)

    result = diff("HEAD", "--device", "gpu")
    changes = {
        line[0] + line[1:].strip() for line in result.stdout.splitlines() if line[:2] in ("+ ", "- ", "+_", "+/")
    }
    assert (result.returncode, changes) == (1, {"-barrier(CLK_LOCAL_MEM_FENCE);", "+wait_here();"}), result.stderr
    changed, _, total, *_ = result.stdout.splitlines()[-1].split()
    assert 0 < int(changed) < int(total)
    assert "there is no commit 'nothing'" in diff("nothing").stderr
