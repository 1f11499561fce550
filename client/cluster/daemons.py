"""Private daemons: real `tgd serve` processes on this machine, which end with the client that started them."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from typing import IO

from tgd.runtime.address import Address
from tgd.runtime.errors import DeviceError

LEASE = 1e9  # they watch their owner's process instead, so a pause in a debugger costs nothing
_READY = "listening on "


class PrivateDaemons:
    def __init__(self, count: int, cpu_devices: int) -> None:
        """With no `cpu_devices`, each offers what `tgd serve` does by default."""
        short = None if len(tempfile.gettempdir()) < 60 else "/tmp"  # a socket's path has little room
        self._folder = tempfile.mkdtemp(prefix="tgd-", dir=short)
        self._processes: list[tuple[subprocess.Popen[str], IO[str]]] = []
        try:
            for number in range(count):
                self._start(os.path.join(self._folder, f"host{number}"), cpu_devices)
            self.addresses = [_await_address(*started) for started in self._processes]
        except BaseException:
            self.stop()
            raise

    def _start(self, path: str, cpu_devices: int) -> None:
        command = [sys.executable, "-P", "-m", "tgd", "serve", "--listen", f"ipc://{path}"]
        command += ["--owner", str(os.getpid()), "--lease", str(LEASE)]
        log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (`stop` closes it)
        process = subprocess.Popen(
            command + (["--cpu-devices", str(cpu_devices)] if cpu_devices else []),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # Ctrl-C in a notebook or a shell is not for them
        )
        self._processes.append((process, log))

    def stop(self) -> None:
        for process, _ in self._processes:
            process.terminate()
        for process, log in self._processes:
            try:
                process.communicate(timeout=5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
            log.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _await_address(process: subprocess.Popen[str], log: IO[str]) -> Address:
    assert process.stdout
    if (line := process.stdout.readline()).startswith(_READY):
        return Address.parse(line.removeprefix(_READY))
    status = process.wait()
    log.seek(0)
    reason = log.read().strip().removeprefix("tgd: ") or f"exit status {status}"
    raise DeviceError(f"the local daemon did not start: {reason}")
