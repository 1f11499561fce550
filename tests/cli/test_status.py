"""`tgd status`, `tgd top`, `tgd doctor`, the log and the metrics."""

import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.daemons import TGD, assert_refused, eventually, run_tgd, secure
from support.proxy import Proxy

import tgd
from tgd.client.cluster.connections import lease


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with secure(tmp_path_factory.mktemp("host"), "--metrics", "0", "--memory-limit", "1G") as started:
        yield started


@pytest.fixture(scope="module")
def client(daemon):
    """It holds 3 MiB, has run a kernel, and gives itself a name that is markup and an escape sequence."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "_own_label", lambda: "[bold]train.py\x1b[2J\n")
        with tgd.connect(daemon.invited) as cluster:
            held = tgd.Tensor.ones(3 << 18).contiguous().realize()
            cluster.synchronize()
            eventually(lambda: daemon.status().clients[0].kernels == 1)
            yield held


@pytest.fixture
def absent():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def test_status_as_json_takes_no_session_and_names_a_host_that_is_down(daemon, client, absent):
    result = run_tgd("status", "--json", "--timeout", 2, "--hosts", f"{daemon.invited},{absent}")
    up, down = json.loads(result.stdout)["hosts"]
    assert (up["address"], up["sessions"], up["totals"]["sessions_started"]) == (str(daemon.address), 1, 1)
    assert up["devices"] == [
        {
            "name": client.device.name,
            "kind": "cpu",
            "memory_total": 1 << 30,
            "memory_used": 3 << 20,
            "backend": client.device.backend,
        }
    ]
    assert (result.returncode, down["address"]) == (1, f"tgd://{absent}")
    assert "has not answered" in down["error"]


def test_status_knows_the_aliases_and_shows_names_as_text(daemon, client, tmp_path):
    assert_refused(run_tgd("status", TGD_HOME=str(tmp_path)), "no daemon is known")
    run_tgd("add", "gpu1", daemon.invited, TGD_HOME=str(tmp_path))
    shown = run_tgd("status", TGD_HOME=str(tmp_path)).stdout
    assert re.search(r"gpu1 .*encrypted, 1 client", shown)
    assert re.search(r"tester +\[bold\]train.py\?\[2J\? +idle .* 3.0 MiB", shown)
    assert "admitted tester ([bold]train.py?[2J?, engine" in daemon.log()


def test_status_finds_the_daemon_on_its_own_host_and_goes_on_past_a_damaged_alias(daemon):
    (daemon.home / "aliases").mkdir()
    (daemon.home / "aliases" / "old.json").write_text("{")
    damaged, own = json.loads(run_tgd("status", "--json", TGD_HOME=str(daemon.home)).stdout)["hosts"]
    assert "old.json is damaged" in damaged["error"]
    assert (own["address"], own["is_encrypted"]) == (str(daemon.address), True)
    assert run_tgd("forget", "old", TGD_HOME=str(daemon.home)).returncode == 0
    assert not any((daemon.home / "aliases").iterdir())


def test_a_terminal_is_shown_which_host_is_awaited_but_not_its_token(daemon, absent):
    flags = "--hosts", f'"{daemon.invited}", {absent}', "--timeout", 2
    shown = run_tgd("doctor", *flags, FORCE_COLOR="1", TERM="xterm", COLUMNS="150").stderr
    assert re.search(f"(?s)trying this machine's devices.*checking {daemon.address}.*0/2.*{absent}.*1/2", shown)
    assert daemon.token.reveal() not in shown


def test_top_redraws_in_a_terminal_until_ctrl_c(daemon, client):
    screen, terminal = pty.openpty()
    command = [*TGD, "top", "--interval", "0.1", "--hosts", daemon.invited]
    with subprocess.Popen(
        command,
        stdout=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "150"},
    ) as top:
        drawn = b""
        while drawn.count(b"kernels/s") < 3 and select.select([screen], [], [], 60)[0]:
            drawn += os.read(screen, 1 << 16)
        top.send_signal(signal.SIGINT)
        while top.poll() is None:
            drawn += os.read(screen, 1 << 16) if select.select([screen], [], [], 0.1)[0] else b""
    os.close(screen), os.close(terminal)
    assert top.returncode == 0
    assert drawn.count(b"3.0 MiB") >= 4


def test_metrics_are_on_the_loopback(daemon, client):
    url = re.search(r"metrics at (http://127\.0\.0\.1:\d+/metrics)", daemon.log())[1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        samples = {s.name: s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples}
    assert samples["tgd_sessions"].value == 1
    assert samples["tgd_kernels_total"].value == daemon.status().totals["kernels"] >= 1
    assert samples["tgd_memory_used_bytes"].value == samples["tgd_client_memory_bytes"].value == 3 << 20
    assert samples["tgd_client_memory_bytes"].labels == {"client": "tester"}


def test_doctor_finds_each_fault_and_says_how_to_mend_it(daemon, tmp_path, absent):
    with secure(tmp_path) as other, Proxy(other.address) as tunnel:
        healthy = run_tgd("doctor", "--hosts", f"{daemon.invited},{other.invited}", TGD_HOME=str(tmp_path))
        assert healthy.returncode == 0
        for words in ("device here", "linker", f"running at {other.address}", "runs kernels", "exchange", "tester"):
            assert re.search(f"^ok .*{words}", healthy.stdout, re.MULTILINE)
        other.invitations.key_path.chmod(0o644)
        hosts = f"{other.by(tunnel.address)},{daemon.address},{absent}"
        sick = run_tgd("doctor", "--timeout", 2, "--hosts", hosts, TGD_HOME=str(tmp_path))
    assert sick.returncode == 1
    for line in ("FAIL .*chmod 600", "note .*relay.*open", "FAIL .*tgd invite", "FAIL .*tgd serve"):
        assert re.search(f"^{line}", sick.stdout, re.MULTILINE)


def test_doctor_fails_on_a_host_with_no_driver(tmp_path):
    result = run_tgd("doctor", TGD_BACKEND="opencl", OCL_ICD_VENDORS=str(tmp_path), POCL_DEVICES="none")
    assert result.returncode == 1
    assert re.search("^FAIL .*pocl-opencl-icd", result.stdout, re.MULTILINE)
