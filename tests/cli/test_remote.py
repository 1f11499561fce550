"""`tgd up` and `tgd down`, against an OpenSSH server of the test's own on the loopback."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from support.daemons import assert_refused, eventually, have_ended, run_tgd, secure

import tgd
from tgd.client.cluster.hosts import Host, aliases
from tgd.runtime.keys.invitations import Invitations

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """A command under which `far1` and `far2` are this machine."""
    if not SSHD:
        pytest.skip("needs openssh-server")
    folder = tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nUsePAM yes\nPidFile none\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "client").write_text(
        f"HostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\n"
        f"UserKnownHostsFile {folder}/known\nBatchMode yes\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    with subprocess.Popen([SSHD, "-D", "-f", folder / "server"]) as server:
        try:
            eventually(lambda: is_listening(port))
            yield shlex.join(["ssh", "-F", str(folder / "client")])
        finally:
            server.terminate()


@pytest.fixture
def up(ssh, tmp_path, monkeypatch):
    monkeypatch.setenv("TGD_HOME", str(tmp_path / "laptop"))
    variables = [f"TGD_HOME={tmp_path}/far home", f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}"]
    command = f"echo Welcome; {shlex.join(['env', *variables, sys.executable, '-m', 'tgd'])}"
    yield lambda *args: run_tgd("up", "--ssh", ssh, "--command", command, "--bind", "127.0.0.1", "--port", 0, *args)
    for daemon in daemons(tmp_path):
        daemon.kill()


def daemons(tmp_path):
    found = []
    for record in tmp_path.glob("far home/running/*/*.json"):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "serve" in (process := psutil.Process(int(record.stem))).cmdline():
                found.append(process)
    return found


def test_up_starts_and_pairs_and_down_leaves_nothing(up, tmp_path):
    result = up("far1", "second=far2", "--serve", "--memory-limit '64 M'")
    assert result.returncode == 0, result.stderr
    assert [line.split(" at ")[0] for line in result.stdout.splitlines()] == ["far1 is up", "second is up"]
    with tgd.connect("far1", "second") as cluster:
        a, b = cluster.devices
        assert (tgd.Tensor([1, 2], a).to(b).tolist(), b.memory_total) == ([1, 2], 64 << 20)
    assert up("far1").stdout == "far1 is up already\n"
    started, token = daemons(tmp_path), Host.parse("far1").token.reveal()
    assert len(started) == 2
    logs = [path.read_text() for path in tmp_path.glob("far home/*.log")]
    assert not any(token in text for text in (result.stdout, *logs, *(" ".join(d.cmdline()) for d in started)))
    assert run_tgd("down", "second").stdout == "second is down\n"
    assert aliases() == ["far1"]
    assert run_tgd("down").stdout == "far1 is down\n"
    eventually(lambda: have_ended(started))
    assert aliases() == Invitations(tmp_path / "far home").names() == []


def test_a_daemon_that_was_running_before_is_left_running(up, tmp_path):
    with secure(tmp_path / "far home") as daemon:
        assert "running already" in up("far1", "--port", daemon.address.port).stdout
        assert "left running" in run_tgd("down").stdout
        assert not daemon.status().is_draining
        assert daemon.invitations.names() == ["tester"]


def test_what_goes_wrong_over_there_is_told_here(up, tmp_path):
    assert_refused(up("far1", "--command", "absent-tgd"), "far1", "not found", "--command")
    assert_refused(up("far1", "--serve", f"--memory-limit '$(touch {tmp_path}/ran)'"), "not a size")
    assert_refused(up("far1", "--serve", "--insecure"), "encrypt")
    assert_refused(up("--", f"-oProxyCommand=touch {tmp_path}/ran"), "not a machine")
    assert_refused(run_tgd("down", "far1"), "not a daemon that `tgd up` started")
    assert aliases() == daemons(tmp_path) == []
    assert not (tmp_path / "ran").exists()
