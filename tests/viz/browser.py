"""Headless Chromium, and the viewer's server on a thread."""

import contextlib
import shutil
import threading
from pathlib import Path

from playwright.sync_api import sync_playwright

from tgd.viz.server import Viewer

RELEASED = Path(__file__).parents[1] / "fixtures" / "0.1.0"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@contextlib.contextmanager
def viewing(path):
    """The page's address."""
    with Viewer(path) as viewer:
        threading.Thread(target=viewer.serve_forever, args=[0.02]).start()
        try:
            yield viewer.url
        finally:
            viewer.shutdown()
