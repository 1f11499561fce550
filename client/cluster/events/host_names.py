"""Short names for hosts, for people to read. A daemon on this machine goes by its socket, whose folder says nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


def short_names(hosts: Iterable[str]) -> dict[str, str]:
    """For each socket, the least of its path's end that tells it from the other hosts. The longest come first."""
    everyone = sorted(set(hosts), key=lambda host: (-len(host), host))
    names = {}
    for host in everyone:
        if host.startswith("ipc://"):
            parts, others = host.split("/"), [f"/{other}" for other in everyone if other != host]
            ends = ("/".join(parts[-count:]) for count in range(1, len(parts)))
            names[host] = next((end for end in ends if not any(other.endswith(f"/{end}") for other in others)), host)
    return names


def shortened(text: str, names: Mapping[str, str]) -> str:
    for host, name in names.items():
        text = text.replace(host, name)
    return text
