"""`tgd.ray`, on a real Ray cluster of two nodes.

Ray listens on every interface and looks for a cloud around it, so it gets a network namespace with only a loopback.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.mark.slow
def test_on_a_local_ray_cluster(tmp_path):
    if sys.platform != "linux" or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace, and iproute2")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # which spares it the search
    environment = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, it then takes the loopback for its address
    }
    command = [*ISOLATED, sys.executable, "-m", "pytest", "-q", Path(__file__).parent / "support" / "on_ray.py"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
