"""The environment variables that tgd reads, all of them."""

import os
from pathlib import Path

import platformdirs

from tgd.runtime.address import Address, unquoted


def hosts() -> list[str]:
    """TGD_HOSTS: the daemons of the default cluster."""
    return split_hosts(os.environ.get("TGD_HOSTS", ""))


def home() -> Path:
    """TGD_HOME: the folder of the user's keys, aliases and daemon socket."""
    return Path(os.environ.get("TGD_HOME") or platformdirs.user_state_dir("tgd")).expanduser().absolute()


def own_daemon() -> Address:
    """Where `tgd serve` listens by default."""
    return Address(str(home() / "daemon.sock"), None)


def cache() -> Path:
    """The folder of what can be made again: under TGD_HOME if that is set."""
    return home() / "cache" if os.environ.get("TGD_HOME") else platformdirs.user_cache_path("tgd")


def backend() -> str:
    """TGD_BACKEND: the back end of daemons that are not told one."""
    return os.environ.get("TGD_BACKEND", "").strip() or "auto"


def api_key() -> str | None:
    """TGD_API_KEY: what `tgd api` asks of its clients."""
    return os.environ.get("TGD_API_KEY")


def debug() -> int:
    """TGD_DEBUG: 1 prints a line for each kernel and copy as it runs, and 2 each kernel's source too."""
    if not (level := os.environ.get("TGD_DEBUG", "").strip() or "0").isdecimal():
        raise ValueError(f"TGD_DEBUG is 0, 1 or 2, not {level!r}")
    return int(level)


def viz() -> Path | None:
    """TGD_VIZ: the file in which to record all of the compiler's rewrites."""
    return Path(name).expanduser().absolute() if (name := os.environ.get("TGD_VIZ")) else None


def split_hosts(text: str) -> list[str]:
    """Splits at commas, except those that continue a choice of devices, as in `gpu1#0,2,gpu2`."""
    found: list[str] = []
    for part in filter(None, map(unquoted, text.split(","))):
        if part.isdecimal() and found and "#" in found[-1]:
            found[-1] += f",{part}"
        else:
            found.append(part)
    return found
