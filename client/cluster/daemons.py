"""Starts real `tgd serve` processes on this machine. Private ones end with the client that started them."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from tgd.runtime import backends, settings
from tgd.runtime.address import Address
from tgd.runtime.errors import DeviceError

LEASE = 1e9  # they watch their owner's process instead, which may pause in a debugger, or save after SIGTERM
READY = "listening on "


class Daemon:
    """A `tgd serve` process, which starts at once. Given a file to `log` to, it outlives this process."""

    def __init__(
        self, options: Sequence[str], environment: Mapping[str, str] | None = None, log: Path | None = None
    ) -> None:
        self._log = log.open("a+", errors="replace") if log else tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._log_start = self._log.tell()
        owned = [] if log else ["--owner", str(os.getpid())]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tgd", "serve", *owned, *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=environment,
            cwd="/" if log else None,
            start_new_session=True,  # Ctrl-C in a notebook or a shell is not for it
        )

    def address(self) -> Address:
        """Waits until the daemon listens."""
        assert self._process.stdout
        if (line := self._process.stdout.readline()).startswith(READY):
            return Address.parse(line.removeprefix(READY))
        status = self._process.wait()
        self._log.seek(self._log_start)
        place = self._log.name if isinstance(self._log.name, str) else tempfile.gettempdir()
        silence = f"exit status {status}, and its log is empty: is the disk of {place} full?"
        reason = self._log.read().strip().removeprefix("tgd: ") or silence
        raise DeviceError(f"the daemon did not start: {reason}")

    def refusals(self) -> list[str]:
        """Why the daemon has passed over a device, or a better back end for one."""
        log = os.pread(self._log.fileno(), 1 << 16, self._log_start).decode(errors="replace")
        return re.findall(r"WARNING (not offered: .*)", log)

    def terminate(self) -> None:
        self._process.send_signal(signal.SIGINT)  # at SIGTERM it would wait for its clients

    def wait(self) -> None:
        try:
            self._process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.communicate()
        self._log.close()


class PrivateDaemons:
    def __init__(self, count: int, cpu_devices: int, backend: str | None = None) -> None:
        """With no `cpu_devices`, each offers what `tgd serve` does by default."""
        backend = backends.check_name(settings.backend() if backend is None else backend)
        short = None if len(tempfile.gettempdir()) < 60 else "/tmp"  # a socket's path has little room
        self._folder = tempfile.mkdtemp(prefix="tgd-", dir=short)
        self._daemons: list[Daemon] = []
        # A weight cache would only copy files that this machine has.
        options = ["--lease", str(LEASE), "--drain", str(LEASE), "--cache-size", "0", "--backend", backend]
        if backend == "auto" or "cpu" in backends.KINDS[backend]:
            options += ["--cpu-devices", str(cpu_devices)]
        elif cpu_devices:
            options += ["--devices", ",".join("0" * cpu_devices)]
        try:
            for number in range(count):
                self._daemons.append(Daemon(["--listen", f"ipc://{self._folder}/host{number}", *options]))
            self.addresses = [daemon.address() for daemon in self._daemons]
            for refusal in self._daemons[0].refusals():  # nobody reads their logs
                warnings.warn(refusal, stacklevel=1)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        for daemon in self._daemons:
            daemon.terminate()
        for daemon in self._daemons:
            daemon.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
