import itertools
import json

import pytest
import tokenizers
import transformers
from tokenizers import decoders

import tgd
from tgd.models.hub import ModelFiles
from tgd.models.text import Tokenizer

MESSAGES = [
    {"role": "user", "content": "<b>é</b> {{ 1 }}"},
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [{"function": {"name": "f"}}]},
    {"role": "tool", "content": "3"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<né>"}}]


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


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))


def assert_chats_as_transformers(folder, messages, tools=None):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
    assert expected and tgd.models.load_tokenizer(folder).encode(messages, as_chat=True, tools=tools) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }} {%- generation -%} {{ messages[0].content }}{% endgeneration %}",
        "{% set x = 1 %}\n  {%+ generation %}\n{% set x = 2 %}{{ x }}\n  {% endgeneration %}\n{{ x }}",
        "{{ tools is none }}{{ documents is none }}{{ add_generation_prompt }}{{ add_bos_token }}{{ pad_token }}",
        "{{ tools | tojson }}{{ messages | tojson(ensure_ascii=False, indent=1) }}{{ messages | tojson(true) }}",
        "{{ messages[0] | tojson(separators=(',', ':'), sort_keys=true) }}{{ strftime_now('%C') }}",
        "{% for m in messages %}{% if 'content' not in m %}{{ m.thinking }}{% break %}{% endif %}{{ m }}{% endfor %}",
    ],
)
def test_a_chat_template_sees_what_it_would_in_transformers(folder, template):
    config = {"tokenizer_class": "TokenizersBackend", "bos_token": "<", "add_bos_token": True}
    write(folder, {"tokenizer_config.json": config | {"chat_template": template}})
    for tools in (None, TOOLS):
        assert_chats_as_transformers(folder, MESSAGES, tools)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"chat_template.jinja": "file"},
        {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "file for tools"},
    ],
)
def test_templates_in_files_win_and_tools_have_their_own(folder, files):
    templates = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    write(
        folder, files | {"tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "chat_template": templates}}
    )
    for tools in (None, TOOLS):
        assert_chats_as_transformers(folder, MESSAGES, tools)


def test_files_saved_on_windows_read_like_clean_ones(folder):
    write(folder, {"chat_template.jinja": "{{ bos_token }}\n{{ messages[0].content }}\n"})
    write(folder, {"special_tokens_map.json": {"bos_token": "<é>"}, "tokenizer_config.json": {}})
    expected = tgd.models.load_tokenizer(folder).encode("a", as_chat=True)
    for path in folder.iterdir():
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert tgd.models.load_tokenizer(folder).encode("a", as_chat=True) == expected == [258, ord("\n"), 256]


def test_spaces_before_punctuation_go_if_the_tokenizer_says_so(tmp_path):
    words = ["it", "'", "s", "is", "n't", ",", "."]
    tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "it")).save(
        str(tmp_path / "tokenizer.json")
    )
    config = {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": True}
    write(tmp_path, {"tokenizer_config.json": config})
    ids = [0, 1, 2, 5, 0, 3, 4, 6]
    text = "".join(tgd.models.load_tokenizer(tmp_path).stream([], ids))
    assert text == transformers.AutoTokenizer.from_pretrained(tmp_path).decode(ids) == "it's, it isn't."


def test_what_cannot_be_encoded_is_named(folder):
    write(folder, {"chat_template.jinja": "{{ messages[0].content + '' }}"})
    tokenizer = tgd.models.load_tokenizer(folder)
    assert tokenizer.encode([{"role": "user", "content": "a"}]) == [256]
    for error, words, arguments in [
        (TypeError, "a message is a dict", (["a", "b"],)),
        (TypeError, "a list of messages, not a dict", (MESSAGES[0],)),
        (TypeError, "JSON schema", ("a", True, [print])),
        (ValueError, "empty", ([], True)),
        (ValueError, "as_chat", ("a", False, TOOLS)),
        (ValueError, "UTF-8", ([{"role": "user", "content": "\udc80"}],)),
        (tgd.FormatError, "chat template", ([{"role": "user", "content": 1}],)),
    ]:
        with pytest.raises(error, match=words):
            tokenizer.encode(*arguments)
    write(folder, {"chat_template.jinja": ""})
    with pytest.raises(tgd.FormatError, match=r"chat_template\.jinja .* is empty"):
        tokenizer.encode("a", as_chat=True)


def test_an_end_of_text_token_that_goes_unused_is_told_of(folder, caplog):
    write(folder, {"config.json": {"eos_token_id": 7}})
    assert tgd.models.load_tokenizer(folder).stop_tokens() == {7}
    write(folder, {"generation_config.json": {"eos_token_id": [8, 9]}})
    assert tgd.models.load_tokenizer(folder).stop_tokens() == {8, 9} and not caplog.text
    write(folder, {"generation_config.json": {}})
    assert tgd.models.load_tokenizer(folder).stop_tokens() == set() and '"eos_token_id": 7' in caplog.text


def test_settings_that_are_not_followed_are_named(folder):
    for key in ("sanitize_control_tokens", "fast_tokenizer_files"):
        write(folder, {"tokenizer_config.json": {"chat_template": "a", key: True}})
        with pytest.raises(tgd.FormatError, match=key):
            tgd.models.load_tokenizer(folder).encode("a", as_chat=True)
    write(folder, {"tokenizer_config.json": {"tokenizer_class": "T5Tokenizer"}})
    with pytest.warns(UserWarning, match="T5Tokenizer"):
        tgd.models.load_tokenizer(folder)
