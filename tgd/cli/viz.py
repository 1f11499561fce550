"""`tgd viz`."""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tgd.cli.progress import Bars


def viz(
    file: Annotated[Path, Argument(help="A trace from tgd.profile or --profile, or a recording from TGD_VIZ.")],
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The port on 127.0.0.1; 0 for a free one.")] = 0,
    browser: Annotated[bool, Option(help="Open the page, besides printing its address.")] = True,
) -> None:
    """Open a trace or a recording of rewrites in the browser."""
    import webbrowser

    from tgd.viz.server import Viewer

    with Bars() as bars:
        bars.report(f"reading {file.name}")
        viewer = Viewer(file.expanduser(), port)
    with viewer:
        print(f"serving on {viewer.url}", flush=True)
        print("Press Ctrl-C to stop.", file=sys.stderr)
        if browser and _has_desktop():
            threading.Thread(target=webbrowser.open, args=[viewer.url], daemon=True).start()
        viewer.serve_forever()


def _has_desktop() -> bool:
    """Without one, a text browser would take over the terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
