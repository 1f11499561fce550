"""Builds a model's tokenizer as transformers does.

There, a class such as LlamaTokenizer takes only the vocabulary, the merges and the post-processor from tokenizer.json,
and has its own way to split text.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import tokenizers
from msgspec import Raw, Struct
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from tgd.models.hub import ModelFiles
from tgd.models.sources.folder.special_tokens import SpecialTokens, TokenDefinition
from tgd.models.sources.interface import Vocabulary
from tgd.runtime.errors import FormatError

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END = "<|endoftext|>"
_TIDY_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class _File(Struct):
    """The parts of tokenizer.json that a class keeps. The large ones are not parsed here."""

    model: dict[str, Raw]
    post_processor: Any = None
    added_tokens: list[TokenDefinition] = []

    @property
    def is_bpe(self) -> bool:
        return "merges" in self.model


def _as_gpt2(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()


def _as_qwen2(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()


def _as_llama(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """With `legacy`, the text after each special token gets a space too, and not only the first."""
    has_space = config.get("add_prefix_space") is not False
    where = "never" if not has_space else "always" if config.get("legacy") else "first"
    tokenizer.model.byte_fallback = True
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", where, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", has_space, 0)]
    tokenizer.decoder = decoders.Sequence(steps)


def _as_gemma(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    model = tokenizer.model
    model.byte_fallback, model.fuse_unk, model.unk_token = True, True, "<unk>"
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])


class _Class(NamedTuple):
    set_up: Callable[[tokenizers.Tokenizer, dict[str, Any]], None]
    special_tokens: dict[str, str]


_CLASSES = {
    "GemmaTokenizer": _Class(
        _as_gemma, {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}
    ),
    "GPT2Tokenizer": _Class(_as_gpt2, {"bos_token": _END, "eos_token": _END, "unk_token": _END}),
    "LlamaTokenizer": _Class(_as_llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
    "Qwen2Tokenizer": _Class(_as_qwen2, {"eos_token": _END, "unk_token": _END, "pad_token": _END}),
}
_PLAIN = ("", "TokenizersBackend", "PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")  # all in the JSON
_BY_MODEL_TYPE = {
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
}


def read_vocabulary(model: ModelFiles) -> Vocabulary:
    config, text = model.settings("tokenizer_config.json"), model.text("tokenizer.json")
    name = _class_name(model, config, text)
    try:
        file = msgspec.json.decode(text, type=_File)
        if kind := _CLASSES.get(name) if file.is_bpe else None:
            bare = {"type": "BPE", "vocab": file.model["vocab"], "merges": file.model["merges"]}
            text = msgspec.json.encode({"model": bare, "post_processor": file.post_processor}).decode()
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise FormatError(f"{model.require('tokenizer.json')} is damaged: {error}") from None
    _check_settings(model, config, tokenizer)
    if kind:
        kind.set_up(tokenizer, config)
    elif name not in _PLAIN and name not in _CLASSES:
        warnings.warn(
            f"{model.name} has the tokenizer_class {name}, which tgd does not know. It follows tokenizer.json, and "
            "the tokens may differ from those of transformers",
            stacklevel=1,
        )
    try:
        specials = SpecialTokens.read(model, kind.special_tokens if kind else {}, file.added_tokens)
    except (msgspec.ValidationError, TypeError) as error:
        raise FormatError(f"the special or added tokens of {model.name} are damaged: {error}") from None
    specials.add_to(tokenizer)
    if kind and name == "Qwen2Tokenizer":  # its special tokens lose their flags
        tokenizer.add_tokens(
            [AddedToken(t.content, special=True) for t in (*specials.named.values(), *specials.others)]
        )
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    may_tidy = config.get(_TIDY_BPE) or not isinstance(tokenizer.model, BPE)
    return Vocabulary(
        lambda text, is_framed: tokenizer.encode(text, add_special_tokens=is_framed).ids,
        tokenizer.decode,
        {role: token.content for role, token in specials.named.items()},
        tokenizer.to_str,
        bool(may_tidy and config.get("clean_up_tokenization_spaces")),
    )


def _class_name(model: ModelFiles, config: dict[str, Any], text: str) -> str:
    """Many published models name a wrong class, so some types of model have theirs whatever they name."""
    settings = model.settings("config.json")
    model_type = str(settings.get("model_type"))
    named = str(config.get("tokenizer_class") or settings.get("tokenizer_class") or "").removesuffix("Fast")
    if not named or model_type == "qwen2":
        return _BY_MODEL_TYPE.get(model_type, "")
    if model_type in ("mistral", "ministral", "mixtral", "phi3") or (
        named == "LlamaTokenizer" and '"ByteLevel"' in text
    ):
        return ""
    return named


def _check_settings(model: ModelFiles, config: dict[str, Any], tokenizer: tokenizers.Tokenizer) -> None:
    settings = model.settings("config.json")
    # transformers mends the pattern only of Mistral's large vocabularies, as saved before its version 5.
    is_mended = (
        settings.get("model_type") in ("mistral", "ministral")
        and str(settings.get("transformers_version") or 4).startswith("4")
        and tokenizer.get_vocab_size() > 100_000
    )
    for key in ("fast_tokenizer_files", *["fix_mistral_regex"] * is_mended):
        if config.get(key):
            raise FormatError(f"tokenizer_config.json of {model.name} sets {key}, which tgd cannot follow")
