"""Daemons and commands as separate processes, started as a user would start them."""

import contextlib
import os
import subprocess
import sys
import time

import psutil

TGD = [sys.executable, "-m", "tgd"]


def run_tgd(*args, **environment):
    command = [*TGD, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, env=os.environ | environment)


def assert_refused(result, *words):
    """A short message that has these words, and nothing else."""
    assert result.returncode != 0
    assert result.stdout == ""
    assert 1 <= len(result.stderr.splitlines()) <= 2, result.stderr
    for word in words:
        assert word in result.stderr


@contextlib.contextmanager
def serving(*args, prefix=(), **environment):
    """A daemon's process and address. By default it is on a free TCP port of the loopback."""
    args = args or ("--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "1")
    with subprocess.Popen(
        [*prefix, *TGD, "serve", *args], stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on ")
            yield process, line.split()[-1]
        finally:
            process.kill()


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
