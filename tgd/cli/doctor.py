"""`tgd doctor`."""

from __future__ import annotations

import itertools

from typer import Exit

from tgd.cli.clusters import KnownHosts, Local, Timeout, known_hosts


def doctor(hosts: KnownHosts = None, local: Local = None, timeout: Timeout = 5.0) -> None:
    """Check this machine's drivers, linker, port and keys, and the paths to and between hosts."""
    from tgd.cli import doctor_checks as checks

    has_failed = False
    with known_hosts(hosts, local) as names:
        # A machine that is only a client needs no device.
        for finding in itertools.chain(checks.this_machine(is_host=not names), checks.cluster(names, timeout)):
            print(f"{finding.verdict:5} {' '.join(finding.text.splitlines())}", flush=True)
            has_failed |= finding.verdict == "FAIL"
    raise Exit(has_failed)
