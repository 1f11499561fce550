"""The tokenizer of a GGUF file. It gives the tokens that llama.cpp gives."""

from __future__ import annotations

import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from typing import Any, ClassVar, TypeAlias

import msgspec
import tokenizers

from tgd.models.sources.gguf.header import Metadata
from tgd.models.sources.gguf.pre_tokenizers import PRE_TOKENIZERS
from tgd.models.sources.gguf.sentence_pieces import SPACE, SentencePieces
from tgd.models.sources.interface import Vocabulary
from tgd.runtime.errors import FormatError

_Coding: TypeAlias = tuple[Callable[[str], list[int]], Callable[[list[int]], str]]

_KEYS = "tokenizer.ggml."
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}  # sic
_UNSUPPORTED = ("remove_extra_whitespaces", "precompiled_charsmap", "normalizer.lowercase", "normalizer.strip_accents")
# A file has room for one end-of-text token, and many a model ends its turn with another.
_ENDINGS = frozenset(
    {"</s>", "<eos>", "<EOT>", "<end_of_turn>", "<｜end▁of▁sentence｜>"}
    | {f"<|{word}|>" for word in ("end", "endoftext", "end_of_text", "eom_id", "eot_id", "im_end")}
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def token_id(metadata: Metadata, role: str) -> int | None:
    """For a role such as "eos". It is None if the file names a token that it does not have, as some do for padding."""
    id = metadata.get(f"{_KEYS}{_ROLES.get(role, role)}_token_id", int)
    if id is None and metadata.values.get(f"{_KEYS}model") == "llama":
        id = {"unk": 0, "bos": 1, "eos": 2}.get(role)
    return id if id is not None and 0 <= id < len(_texts(metadata)) else None


def ending_ids(metadata: Metadata) -> list[int]:
    """The tokens that end a text or a turn."""
    named = [id for role in ("eos", "eot", "eom") if (id := token_id(metadata, role)) is not None]
    return list(dict.fromkeys(named + [id for id, text in enumerate(_texts(metadata)) if text in _ENDINGS]))


def chat_templates(metadata: Metadata) -> dict[str, str]:
    matches = (re.fullmatch(r"tokenizer\.chat_template(?:\.(\w+))?", key) for key in metadata.values)
    return {match[1] or "default": metadata.require(match[0], str) for match in matches if match}


def read_tokens(metadata: Metadata) -> Tokens | None:
    kind = metadata.get(f"{_KEYS}model", str)
    if kind in (None, "none", "no_vocab"):
        return None
    if kind not in _KINDS:
        raise FormatError(
            f"{metadata.path} has a tokenizer of the kind {kind!r:.60}. tgd reads gpt2 (byte-level BPE) and llama "
            "(SentencePiece)"
        )
    return _KINDS[kind](metadata)


def _texts(metadata: Metadata) -> list[Any]:
    texts = metadata.values.get(f"{_KEYS}tokens")
    return texts if isinstance(texts, list) else []


class Tokens(ABC):
    """What both kinds of vocabulary have: the texts of their tokens, and some tokens that are never split."""

    def __init__(self, metadata: Metadata, adds_bos: bool) -> None:
        for key in _UNSUPPORTED:
            if metadata.values.get(_KEYS + key):
                raise metadata.refusal(_KEYS + key)
        self._metadata = metadata
        self._texts = metadata.require(f"{_KEYS}tokens", list[str])
        types = self._for_each_token("token_type", int, _Type.NORMAL)
        unusual = {id: kind for id, kind in enumerate(types) if kind != _Type.NORMAL}
        unusual |= {id: _Type.CONTROL for id in ending_ids(metadata) if self._texts[id] in _ENDINGS}
        self._hidden = {id for id, kind in unusual.items() if kind in (_Type.UNKNOWN, _Type.CONTROL, _Type.UNUSED)}
        # Phi-3's tokens swallow the whitespace after them, and only the model's name tells.
        is_phi3 = bool(re.search("phi-?3", metadata.get("general.name", str) or "", re.IGNORECASE))
        self._whole = {
            id: is_phi3 and self._texts[id] not in ("<unk>", "<s>", "<|endoftext|>")
            for id, kind in sorted(unusual.items())
            if kind in (_Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED) and self._texts[id]
        }
        ids = {role: token_id(metadata, role) for role in _ROLES}
        self._named = {f"{role}_token": self._texts[id] for role, id in ids.items() if id is not None}
        self._before, self._after = self._added("bos", adds_bos), self._added("eos", False)

    def vocabulary(self) -> Vocabulary:
        encode, decode = self._coding()
        return Vocabulary(
            lambda text, is_framed: self._before + encode(text) + self._after if is_framed else encode(text),
            lambda ids: decode([id for id in ids if id < len(self._texts) and id not in self._hidden]),
            self._named,
            lambda: self._json().decode(),
        )

    def files(self) -> dict[str, bytes]:
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **self._named}
        templates = chat_templates(self._metadata)
        if templates:
            listed = [{"name": name, "template": text} for name, text in templates.items()]
            config["chat_template"] = templates["default"] if templates.keys() == {"default"} else listed
        return {"tokenizer.json": self._json(), "tokenizer_config.json": json.dumps(config, indent=2).encode()}

    @abstractmethod
    def _coding(self) -> _Coding:
        """From text to tokens, and back."""

    @abstractmethod
    def _steps(self, vocabulary: dict[str, int]) -> dict[str, Any]:
        """The parts of tokenizer.json that depend on the kind."""

    def _json(self) -> bytes:
        flags = {"single_word": False, "lstrip": False, "normalized": False}
        added = [
            {"id": id, "content": self._texts[id], "rstrip": swallows, "special": id in self._hidden, **flags}
            for id, swallows in self._whole.items()
        ]
        steps = self._steps(dict(zip(self._texts, range(len(self._texts)))))
        return msgspec.json.encode({"version": "1.0", "added_tokens": added, "post_processor": self._frame(), **steps})

    def _frame(self) -> dict[str, Any]:
        """Puts the tokens that start and end a text around it."""

        def framed(name: str) -> list[object]:
            before, after = (
                [{"SpecialToken": {"id": self._texts[id], "type_id": 0}} for id in ids]
                for ids in (self._before, self._after)
            )
            return [*before, {"Sequence": {"id": name, "type_id": 0}}, *after]

        texts = {self._texts[id]: id for id in self._before + self._after}
        tokens = {text: {"id": text, "ids": [id], "tokens": [text]} for text, id in texts.items()}
        single, pair = framed("A"), framed("A") + framed("B")
        return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}

    def _added(self, role: str, by_default: bool) -> list[int]:
        is_added = self._metadata.get(f"{_KEYS}add_{role}_token", bool)
        if not (by_default if is_added is None else is_added):
            return []
        if (id := token_id(self._metadata, role)) is None:
            raise FormatError(f"{self._metadata.path} adds a token to each text, and has no valid {role}_token_id")
        return [id]

    def _for_each_token(self, key: str, kind: type, default: int) -> list[Any]:
        values = self._metadata.get(_KEYS + key, list[kind])  # type: ignore[valid-type]
        if values is not None and len(values) != len(self._texts):
            raise FormatError(
                f"{self._metadata.path} is damaged: {_KEYS}{key} has {len(values)} items for {len(self._texts)} tokens"
            )
        return values or [default] * len(self._texts)


class _ByteLevel(Tokens):
    def __init__(self, metadata: Metadata) -> None:
        if not (name := metadata.get(f"{_KEYS}pre", str)):
            warnings.warn(
                f"{metadata.path} does not name its pre-tokenizer, so text is split as llama.cpp does by default. "
                "That may not be how the model was trained: convert it again",
                stacklevel=1,
            )
        if (splitting := PRE_TOKENIZERS.get(name or "default")) is None:
            raise FormatError(f"{metadata.path} has the pre-tokenizer {name!r:.60}, which tgd does not know")
        self._splitting = splitting
        super().__init__(metadata, splitting.adds_bos)

    def _coding(self) -> _Coding:
        text = self._json()
        try:
            tokenizer = tokenizers.Tokenizer.from_buffer(text)
        except Exception as error:  # the library raises nothing more specific
            raise FormatError(f"the tokenizer in {self._metadata.path} is damaged: {error}") from None
        return lambda text: tokenizer.encode(text, add_special_tokens=False).ids, tokenizer.decode

    def _steps(self, vocabulary: dict[str, int]) -> dict[str, Any]:
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self._splitting.patterns
        ]
        merges = list(dict.fromkeys(self._metadata.require(f"{_KEYS}merges", list[str])))
        model = {"type": "BPE", "ignore_merges": self._splitting.takes_whole_words}
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTES]},
            "decoder": _BYTES,
            "model": model | {"vocab": vocabulary, "merges": merges},
        }


class _SentencePiece(Tokens):
    _DECODERS: ClassVar[list[dict[str, Any]]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata, adds_bos=True)
        self._has_prefix = metadata.get(f"{_KEYS}add_space_prefix", bool) is not False
        scores, unknown = self._for_each_token("scores", float, 0), token_id(metadata, "unk") or 0
        self._pieces = SentencePieces(self._texts, scores, self._whole, unknown, self._has_prefix)

    def _coding(self) -> _Coding:
        return self._pieces.encode, self._pieces.decode

    def _steps(self, vocabulary: dict[str, int]) -> dict[str, Any]:
        prefix = [{"type": "Prepend", "prepend": SPACE}] * self._has_prefix
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
        strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * self._has_prefix
        model = {"type": "BPE", "byte_fallback": True, "unk_token": self._named.get("unk_token")}
        return {
            "normalizer": {"type": "Sequence", "normalizers": [*prefix, spaces]},
            "decoder": {"type": "Sequence", "decoders": self._DECODERS + strip},
            "model": model | {"vocab": vocabulary, "merges": self._pieces.merges()},
        }


_KINDS: dict[str | None, Callable[[Metadata], Tokens]] = {"gpt2": _ByteLevel, "llama": _SentencePiece}
