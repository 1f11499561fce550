"""The versions of PyTorch that work. The device rests on an experimental hook, and on some private functions."""

import importlib.util
import re

OLDEST, NEWEST = (2, 10), (2, 16)


def check() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError("tgd.torch needs PyTorch: pip install 'tgd[torch]'", name="torch")
    version = importlib.import_module("torch").__version__
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST, NEWEST))
        raise ImportError(
            f"tgd.torch works with PyTorch {oldest} to {newest}, and this is {version}: pip install 'tgd[torch]'"
        )


check()
