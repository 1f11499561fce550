import pytest
from support.adapters import FAMILIES
from support.models import save_tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny model, whose output layer is tied. No test changes it."""
    save_tiny_model(folder := tmp_path_factory.mktemp("llama"), **FAMILIES["llama"])
    return folder
