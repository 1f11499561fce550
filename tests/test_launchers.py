"""The manual's Slurm recipe under Debian's Slurm, and the systemd unit under systemd's own check."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
UNIT = TESTS.parent / "deploy" / "tgd.service"
ISOLATED = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


def require(package, *programs):
    if not all(map(shutil.which, programs)):
        pytest.skip(f"needs Debian's {package}")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_slurm_recipe_on_four_nodes():
    require("slurmctld, slurmd, slurm-client, munge and iproute2", "slurmctld", "slurmd", "sbatch", "munged", "ip")
    if os.getuid() or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs root, for namespaces")
    # The shell stays as process 1, which has to collect what Slurm's processes leave behind.
    checks = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-m", "pytest", "-q", TESTS / "support" / "on_slurm.py"]
    result = subprocess.run([*ISOLATED, *checks], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path):
    require("systemd", "systemd-analyze")
    # It checks that the command exists, so the unit gets this installation's.
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/tgd/bin", str(Path(sys.executable).parent)))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and UNIT.name not in result.stdout + result.stderr, result.stdout + result.stderr
