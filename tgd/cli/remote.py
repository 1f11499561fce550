"""`tgd up` and `tgd down`: daemons on other machines, by way of ssh. The far end is in `detached.py`."""

from __future__ import annotations

import getpass
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Annotated

from typer import Argument, Exit, Option

from tgd.runtime.address import DEFAULT_PORT, Address, unquoted
from tgd.runtime.errors import AuthError, Error, HostLost
from tgd.runtime.files import records
from tgd.runtime.keys.tokens import Token, redacted

_PATIENCE = 300  # for ssh, and then for slow drivers or a drain


def up(
    machines: Annotated[list[str], Argument(metavar="[ALIAS=][USER@]HOST...", help="As ssh takes them.")],
    port: Annotated[int, Option(min=0, max=65535, help="That each daemon listens on; 0 for any.")] = DEFAULT_PORT,
    bind: Annotated[str, Option(metavar="IP", help="The interface that each daemon listens on.")] = "0.0.0.0",
    command: Annotated[str, Option(help="What starts tgd there, as in '~/venv/bin/tgd'.")] = "tgd",
    serve: Annotated[str, Option(metavar="FLAGS", help="For `tgd serve`, as in '--memory-limit 8G'.")] = "",
    ssh: Annotated[str, Option(metavar="COMMAND", help="With any options, as in 'ssh -p 2222'.")] = "ssh",
) -> None:
    """Start a daemon on each machine, be invited by it, and keep it under an alias."""
    from tgd.client.cluster.hosts import alias_path

    jobs: dict[str, Callable[[], str]] = {}
    for machine in machines:
        alias, _, destination = map(unquoted, machine.rpartition("="))
        if not re.fullmatch(r"[^\s-]\S*", destination):
            raise ValueError(f"{machine!r} is not a machine for ssh: write HOST or USER@HOST")
        alias = alias or destination.rpartition("@")[2]
        alias_path(alias)
        if alias in jobs:
            raise ValueError(f"{alias} is given twice")
        flags = [Address(unquoted(bind).strip("[]"), port).endpoint, *shlex.split(serve)]
        jobs[alias] = partial(_start, alias, (*shlex.split(ssh), destination), command, flags)
    _in_parallel(jobs, "to start")


def down(
    aliases: Annotated[list[str] | None, Argument(metavar="[ALIAS]...", help="Default: all that `up` started.")] = None,
) -> None:
    """Stop daemons that `tgd up` started, and forget their invitations and aliases."""
    from tgd.client.cluster import hosts

    names = aliases or [name for name in hosts.aliases() if (alias := hosts.read_alias(name)) and alias.shell]
    _in_parallel({name: partial(_stop, name) for name in names}, "to let its clients finish, and stop")


def _start(name: str, shell: tuple[str, ...], command: str, flags: list[str]) -> str:
    from tgd.client.cluster import hosts
    from tgd.client.cluster.status import fetch_status

    if earlier := hosts.read_alias(name):
        if not isinstance(fetch_status([hosts.Host.parse(name)], 2.0)[0], Error):
            return f"{name} is up already"
        if not earlier.shell:
            raise ValueError(f"{name} is an alias from `tgd add`: choose another, as in other={shell[-1]}")
    # The name that ssh dials, which its own configuration may put behind another.
    settings = dict(line.partition(" ")[::2] for line in _ssh([*shell[:-1], "-G", shell[-1]]).splitlines())
    answer = _ssh([*shell, f"{command} {shlex.join(['start-detached', '--', _invitation(name), *flags])}"])
    match = re.search(r"^(started|adopted) (\d+) (\S+)$", answer, re.MULTILINE)  # a login script may print too
    if not match or (token := Token.parse(match[3])) is None:
        raise AuthError(f"{name} did not answer with an invitation: is {command!r} tgd there?")
    address = Address.parse(settings.get("hostname", name), int(match[2]))
    is_adopted = match[1] == "adopted" and (earlier is None or earlier.is_adopted)
    records.write(hosts.alias_path(name), hosts.Alias(hosts.join_token(address, token), shell, command, is_adopted))
    if isinstance(status := fetch_status([hosts.Host.parse(name)], 10.0)[0], Error):
        raise HostLost(f"{name} is started, but {address} is out of reach: is there a firewall? ({status})")
    note = ". It was running already, so it keeps its own flags" * (match[1] == "adopted")
    return f"{name} is up at {address}: {', '.join(device.name for device in status.devices)}{note}"


def _stop(name: str) -> str:
    from tgd.client.cluster import hosts

    if not (alias := hosts.read_alias(name)) or not alias.shell:
        raise ValueError(f"{redacted(name)} is not a daemon that `tgd up` started")
    port = 0 if alias.is_adopted else hosts.split_token(alias.address)[0].port
    try:
        _ssh([*alias.shell, f"{alias.command} {shlex.join(['stop-detached', _invitation(name), str(port)])}"])
    except HostLost as error:
        raise HostLost(f"{error} If it is gone for good, run `tgd forget {name}`.") from None
    hosts.alias_path(name).unlink()
    return f"{name} is left running, as it was found" if alias.is_adopted else f"{name} is down"


def _invitation(alias: str) -> str:
    """It has the alias in it, since machines may share a home, and so their invitations."""
    user, machine = getpass.getuser()[:16], socket.gethostname().partition(".")[0][:20]
    return re.sub(r"[^\w.@-]|^\W", "_", f"{user}@{machine}.{alias[-25:]}", flags=re.ASCII)


def _ssh(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise HostLost(f"{command[-2]} did not answer over ssh in {_PATIENCE} s") from None
    if done.returncode:
        reason = " ".join(done.stderr.splitlines()[-2:]).removeprefix("tgd: ") or f"exit status {done.returncode}"
        hint = " Install tgd there, and say where with --command." * (done.returncode == 127)
        raise HostLost(f"{command[-2]}: {reason.rstrip('.')}.{hint}")
    return done.stdout


def _in_parallel(jobs: dict[str, Callable[[], str]], what: str) -> None:
    """One machine's failure does not hold the others back."""
    has_failed = False
    with ThreadPoolExecutor(16) as pool:
        for number, (name, future) in enumerate({name: pool.submit(job) for name, job in jobs.items()}.items(), 1):
            if sys.stderr.isatty() and wait([future], 0.2).not_done:  # a bar would draw over ssh's questions
                print(f"waiting for {name} {what} ({number}/{len(jobs)})", file=sys.stderr)
            try:
                print(future.result(), flush=True)
            except (Error, ValueError, OSError) as error:
                print(f"tgd: {error}", file=sys.stderr)
                has_failed = True
    raise Exit(has_failed)
