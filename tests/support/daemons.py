"""Daemons and commands as separate processes, started as a user would start them."""

import contextlib
import os
import subprocess
import sys
import time

import psutil

import tgd
from tgd.client.cluster.hosts import Host, join_token
from tgd.client.cluster.status import fetch_status
from tgd.runtime.address import Address
from tgd.runtime.keys.invitations import Invitations

TGD = [sys.executable, "-m", "tgd"]


def run_tgd(*args, input=None, **environment):
    command = [*TGD, *map(str, args)]
    return subprocess.run(
        command, input=input, capture_output=True, text=True, timeout=280, env=os.environ | environment
    )


def assert_refused(result, *words):
    """A short message that has these words, and nothing else."""
    assert result.returncode != 0
    assert result.stdout == ""
    assert 1 <= len(result.stderr.splitlines()) <= 2, result.stderr
    for word in words:
        assert word in result.stderr


@contextlib.contextmanager
def serving(*args, prefix=(), log=None, **environment):
    """A daemon's process and address. By default it is on a free TCP port of the loopback."""
    args = args or ("--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "1")
    with subprocess.Popen(
        [*prefix, *TGD, "serve", *args], stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | environment
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on ")
            yield process, line.split()[-1]
        finally:
            process.kill()


class Secure:
    """A daemon on the loopback that admits only invited clients, with a home of its own."""

    def __init__(self, home, process, address):
        self.home, self.process, self.address = home, process, Address.parse(address)
        self.invitations = Invitations(home)
        self.token = self.invitations.invite("tester")
        self.invited = join_token(self.address, self.token)

    def by(self, address):
        """The invitation, by way of a proxy."""
        return join_token(address, self.token)

    def status(self):
        [status] = fetch_status([Host.parse(self.invited)], 10)
        return status

    def log(self):
        return (self.home / "log").read_text()


@contextlib.contextmanager
def secure(home, *flags, listen="127.0.0.1:0", prefix=()):
    home.mkdir(exist_ok=True)
    flags = ("--listen", listen, "--cpu-devices", "1", *flags)
    with (home / "log").open("a") as log, serving(*flags, prefix=prefix, log=log, TGD_HOME=str(home)) as started:
        (home / "invitations" / "tester.json").unlink(missing_ok=True)
        yield Secure(home, *started)


def python(script, *args, **environment):
    command = [sys.executable, "-c", script, *args]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    )


def spinning(device):
    """A buffer, and a kernel on it that never ends."""
    flag = device.alloc(4)
    flag.write(bytes(4))
    program = device.compile("__kernel void spin(__global volatile int *x) { while (x[0] == 0) {} }")
    return flag, tgd.ExecItem.kernel(program, "spin", [flag], global_size=(1,))


def family(pid):
    process = psutil.Process(pid)
    return process.children(recursive=True)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.05)


def have_ended(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_running, processes))
