"""Between the graphs of a compiled function, PyTorch tries to compile every Python function that is called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def unseen_by_dynamo(function: F) -> F:
    """Has it leave this function, and all that it calls, alone. Unlike `torch.compiler.disable`, it costs nothing."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(getattr(function, "func", function).__code__, frames._FrameExecStrategy(skip, skip))
    return function
