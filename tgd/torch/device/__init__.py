"""Makes `tgd` a device of PyTorch's, as this is imported."""

from __future__ import annotations

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tgd.torch.device import accelerator, autocast, guard, kernels, module, storages
from tgd.torch.device.frames import unseen_by_dynamo
from tgd.torch.lazy.tape import open_tapes
from tgd.torch.lazy.types import NAME


@unseen_by_dynamo
def _end_step(*call: object) -> None:
    """So a step is the same graph whether or not something is read after it."""
    if not torch.compiler.is_compiling():
        for tape in open_tapes():
            tape.flush()


if (_taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
    raise ImportError(f'PyTorch has room for one device from outside, and "{_taken}" has taken it')
with accelerator.kept():
    _setup_privateuseone_for_python_backend(NAME, module)
guard.detach_from_python()
_LIBRARIES = [*kernels.register(), *autocast.register()]
storages.register()
register_optimizer_step_post_hook(_end_step)
