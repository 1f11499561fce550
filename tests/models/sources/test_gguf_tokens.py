"""The tokenizer in a GGUF file, against the tokens that llama.cpp gave."""

import random

import pytest
import transformers
from support.gguf_models import peer
from support.gguf_models.files import TEXTS, contents, fixture, joined, references, rewritten

import tgd
from tgd.models import load_tokenizer
from tgd.models.sources import open_source
from tgd.models.sources.gguf.pre_tokenizers import PRE_TOKENIZERS

KINDS = ["byte-level", "sentencepiece"]
PUBLISHED = ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "deepseek-llm", "deepseek-coder", "falcon"]
PUBLISHED += ["starcoder", "command-r", "mpt", "refact"]
needs_llama_cpp = pytest.mark.skipif(not peer.IS_BUILT, reason="`make peers` builds llama.cpp")


@pytest.fixture
def changed(tmp_path):
    return lambda kind, keys: rewritten(fixture(kind), tmp_path / "changed.gguf", keys)


def texts_of(kind):
    return contents(fixture(kind))[0]["tokenizer.ggml.tokens"]


def assert_tokens_of(case, path):
    assert joined(map(load_tokenizer(path).encode, TEXTS)) == references()[f"tokens/{case}"].tolist(), case


def test_each_pre_tokenizer_splits_as_in_llama_cpp(changed):
    for name in PRE_TOKENIZERS:
        assert_tokens_of(name, changed("byte-level", {"tokenizer.ggml.pre": name}))


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("sentencepiece", {}),
        ("equal scores", {"tokenizer.ggml.scores": [-1000.0] * 700}),
        ("no space", {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_eos_token": True}),
        ("phi-3", {"general.name": "Phi-3 Mini"}),
    ],
)
def test_sentencepiece_joins_as_in_llama_cpp(changed, case, keys):
    assert_tokens_of(case, changed("sentencepiece", keys))


@pytest.mark.parametrize("kind", KINDS)
def test_text_streams_back_whole_and_without_special_tokens(kind):
    tokenizer, texts = load_tokenizer(fixture(kind)), texts_of(kind)
    for text in (*TEXTS[:5], "𓀀 ☃"):
        assert "".join(tokenizer.stream([], tokenizer.encode(text))) == text
    silent = [texts.index("<|im_end|>"), *(id for id, text in enumerate(texts) if text.startswith("[PAD")), len(texts)]
    assert "".join(tokenizer.stream(tokenizer.encode("a"), [*silent, texts.index("<tool>")])) == "<tool>"


@pytest.mark.parametrize("kind", KINDS)
def test_chats_and_tokens_are_those_of_transformers_on_the_files_that_it_gives(kind, tmp_path):
    for name, data in open_source(fixture(kind)).tokenizer_files().items():
        (tmp_path / name).write_bytes(data)
    ours, theirs = load_tokenizer(fixture(kind)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert list(map(ours.encode, TEXTS)) == theirs(TEXTS)["input_ids"]
    messages = [{"role": "system", "content": "Sé <b>"}, {"role": "user", "content": " {{ 1 }}"}]
    chats = {}
    for tools in (None, [{"type": "function", "function": {"name": "f"}}]):
        chats[not tools] = ours.encode(messages, as_chat=True, tools=tools)
        assert chats[not tools] == theirs.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
    assert chats[True][0] == 1 != chats[False][0] and chats[True].count(texts_of(kind).index("<|im_end|>")) == 2


def test_the_end_of_a_turn_stops_a_text_as_the_end_of_a_text_does(changed):
    ends = {texts_of("sentencepiece").index(text) for text in ("</s>", "<|im_end|>", "<|endoftext|>")}
    assert load_tokenizer(fixture("sentencepiece")).stop_tokens() == ends
    assert load_tokenizer(changed("sentencepiece", {"tokenizer.ggml.eot_token_id": 300})).stop_tokens() == ends | {300}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pre": "superbpe"}, "pre-tokenizer 'superbpe'"),
        ({"model": "t5"}, "'t5'"),
        ({"model": "none"}, "has no tokenizer"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase"),
        ({"merges": None}, "lacks the key tokenizer.ggml.merges"),
        ({"merges": ["a ☃"]}, "damaged.*☃"),
        ({"tokens": [1, 2]}, "tokenizer.ggml.tokens"),
        ({"token_type": [1, 1]}, "2 items for 900 tokens"),
        ({"add_bos_token": True, "bos_token_id": 900}, "bos_token_id"),
    ],
)
def test_a_tokenizer_that_cannot_be_followed_is_named(changed, keys, words):
    with pytest.raises(tgd.FormatError, match=words):
        load_tokenizer(changed("byte-level", {f"tokenizer.ggml.{key}": value for key, value in keys.items()}))


def test_an_old_file_may_lack_a_pre_tokenizer_and_a_chat_template(changed):
    path = changed("byte-level", {"tokenizer.ggml.pre": None, "tokenizer.chat_template": None})
    with pytest.warns(UserWarning, match="does not name its pre-tokenizer"):
        assert_tokens_of("default", path)
        with pytest.raises(tgd.FormatError, match="no chat template"):
            load_tokenizer(path).encode("a", as_chat=True)


def drawn_texts(count):
    draw, whole = random.Random(0), "".join(TEXTS)
    parts = [whole[at : at + size] for size in (1, 2, 5) for at in range(len(whole))]
    return ["".join(draw.choices(parts, k=draw.randint(1, 20))) for _ in range(count)]


def assert_as_llama_cpp(path, texts):
    tokenizer = load_tokenizer(path)
    for text, expected in zip(texts, peer.tokens(path, texts)):
        assert tokenizer.encode(text) == expected, repr(text)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", [*PUBLISHED, "SmolLM2"])
def test_published_vocabularies_give_the_tokens_of_llama_cpp(name):
    published = peer.LLAMA / "vendor" / "llama.cpp" / "models" / f"ggml-vocab-{name}.gguf"
    assert_as_llama_cpp(peer.LLAMA / "model.gguf" if name == "SmolLM2" else published, TEXTS + drawn_texts(500))


@pytest.mark.slow
@needs_llama_cpp
def test_each_pre_tokenizer_splits_drawn_texts_as_in_llama_cpp(changed):
    for name in {way: name for name, way in PRE_TOKENIZERS.items()}.values():
        assert_as_llama_cpp(changed("byte-level", {"tokenizer.ggml.pre": name}), drawn_texts(200))
