import pytest
from support.models import save_chat_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A chat model's folder, and transformers' model and tokenizer."""
    folder = tmp_path_factory.mktemp("chat")
    return folder, *save_chat_model(folder)
