import itertools
import json

import pytest
import tokenizers
from tokenizers import decoders

import tgd
from tgd.models.hub import ModelFiles
from tgd.models.text import Tokenizer


@pytest.fixture
def folder(tmp_path):
    """A tokenizer like Llama 2's, which spells all but a few characters as bytes."""
    vocabulary = {word: n for n, word in enumerate([*(f"<0x{byte:02X}>" for byte in range(256)), "a", "▁"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_characters_that_span_tokens_stream_whole(folder):
    tokenizer = Tokenizer(ModelFiles(folder))
    for prompt, text in itertools.product(["a", "한국어"], ["한국어입a", "😀\n😀a", "語\n\n\na", " a  a 語"]):
        assert "".join(tokenizer.stream(tokenizer.encode(prompt), tokenizer.encode(text))) == text


def test_chat_templates(folder):
    def chat(template):
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": "<"}))
        return Tokenizer(ModelFiles(folder)).encode("a", as_chat=True)

    assert chat("{{ bos_token }} {%- generation -%} {{ messages[0].content }}{% endgeneration %}") == [ord("<"), 256]
    with pytest.raises(tgd.FormatError, match="chat template"):
        chat("{{ messages[0].content + 1 }}")
