"""tgd as users install it: outside the checkout, in an environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tgd

ROOT = Path(__file__).parents[1]


def test_every_public_name_exists_and_importing_loads_no_more_than_it_must():
    assert all(getattr(tgd, name) is not None for name in tgd.__all__)
    script = (
        "import sys, tgd.daemon.engine.server; "
        "print([m for m in sys.modules if m.startswith(('tgd.compiler', 'tgd.client'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    script = "import sys, tgd.cli, tgd.daemon.serve; print({'numpy', 'pyopencl', 'ziglang'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("form", ["wheel", "git URL"])
def test_an_installed_copy_runs_the_command(tmp_path, form):
    """Both are made from the last commit."""
    source = f"git+file://{ROOT}"
    if form == "wheel":
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone"], check=True)
        [source] = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", source], check=True)
    command = [tmp_path / "env/bin/tgd", "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"]
    output = subprocess.check_output(
        [*command, "--local", "2", "--json"], cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}
    )
    assert json.loads(output)["text"].startswith(" Paris")
