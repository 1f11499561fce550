import pytest
import torch

import tgd.torch  # noqa: F401


@pytest.fixture(autouse=True)
def seeded(cluster):
    torch.manual_seed(0)
