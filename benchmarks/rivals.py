"""The other remote devices, where `make peers` has installed them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import Elsewhere, peer

FOLDER = Path(__file__).parent.parent / ".peers"


@contextlib.contextmanager
def rivals() -> Iterator[dict[str, Callable[[str], Elsewhere]]]:
    with contextlib.ExitStack() as stack:
        found = {}
        if (tinygrad := FOLDER / "tinygrad").exists():
            found["tinygrad remote"] = stack.enter_context(peer("tinygrad_remote", PYTHONPATH=str(tinygrad)))
        yield found
