"""The versions of PyTorch that are said to work, and the others."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from tgd.torch import versions

ROOT = Path(__file__).parents[2]
OLDEST, NEWEST = (".".join(map(str, version)) for version in (versions.OLDEST, versions.NEWEST))


@pytest.mark.parametrize("version", ["2.9.1+cu128", "2.17.0.dev20270101", "3.0.0"])
def test_another_version_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=f"{OLDEST} to {NEWEST}, and this is {version[:5]}"):
        versions.check()


def test_the_extra_and_the_manual_name_the_same_versions():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["torch"] == [f"torch>={OLDEST},<2.{versions.NEWEST[1] + 1}"]
    assert all(
        f"PyTorch {OLDEST} to {NEWEST}" in (ROOT / page).read_text() for page in ("README.md", "docs/pytorch.md")
    )


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_the_oldest_and_the_newest_pass_the_quick_tests(tmp_path, version):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, f"torch=={version}.*"], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", "import torch; print(torch.__version__)"], env=environment)
    assert found.decode().startswith(f"{version}.")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/pytorch"], cwd=ROOT, env=environment, check=True)
