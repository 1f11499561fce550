"""PoCL keeps a cache of its own, and lists no device if it cannot write there."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from tgd.runtime import settings
from tgd.runtime.files.atomic import make_private


def find_folder_for_pocl() -> str | None:
    """Moves that cache into tgd's if it has to. Where no folder will do, it says why."""
    chosen = os.environ.get("POCL_CACHE_DIR")
    usual = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pocl", "kcache"))
    if (problem := _problem_with(usual)) and not chosen and not _problem_with(spare := settings.cache() / "pocl"):
        os.environ["POCL_CACHE_DIR"] = str(spare)
        return None
    return problem


def _problem_with(folder: Path) -> str | None:
    try:
        make_private(folder)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"!")
    except OSError as error:
        return f"PoCL cannot write to {folder}: {error.strerror}. POCL_CACHE_DIR moves that folder"
    return None
