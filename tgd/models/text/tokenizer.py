"""Between text and a model's tokens."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenizers.models import BPE

from tgd.models.hub import ModelFiles
from tgd.models.text.building import build_tokenizer
from tgd.runtime.errors import FormatError

log = logging.getLogger("tgd")

_NEEDLESS_SPACE = re.compile(r" (')[ ]| ([.?!,]|n't|'m|'s|'ve|'re)")
_TIDY_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class Tokenizer:
    """Turns text into a model's tokens, and tokens into text. `load_tokenizer` returns one."""

    def __init__(self, model: ModelFiles) -> None:
        self._model = model
        self._tokenizer, self._special_tokens = build_tokenizer(model)
        config = model.settings("tokenizer_config.json")
        may_tidy = config.get(_TIDY_BPE) or not isinstance(self._tokenizer.model, BPE)
        self._tidies_spaces = bool(may_tidy and config.get("clean_up_tokenization_spaces"))

    def encode(
        self,
        text: str | Sequence[Mapping[str, Any]],
        as_chat: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """With `as_chat`, the text is a user's message, and the tokens end where the model's answer starts.

        A list of messages, such as `[{"role": "user", "content": "Hi"}]`, is always a chat. `tools` has the JSON
        schema of each function that the model may call in it.
        """
        if not isinstance(text, str | list | tuple):
            raise TypeError(f"encode takes a string or a list of messages, not a {type(text).__name__}")
        if as_chat := as_chat or not isinstance(text, str):
            from tgd.models.text.chat import render  # Jinja is slow to import, and often not needed

            messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
            text = render(self._model, self._special_tokens, messages, tools)
        elif tools is not None:
            raise ValueError("tools are a part of a chat: pass as_chat=True")
        try:
            str(text).encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8") from None
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=not as_chat).ids
        return ids

    def stop_tokens(self) -> set[int]:
        """The tokens that end a text, for the `stop` argument of `Generator.generate`."""
        given = self._model.generation_config().get("eos_token_id")
        if given is None and (unused := self._model.settings("config.json").get("eos_token_id")) is not None:
            log.warning(
                "generation_config.json of %s has no eos_token_id, so as in transformers no token ends the text. "
                'To stop at that of config.json, add it there: "eos_token_id": %s',
                self._model.name,
                unused,
            )
        ids = given if isinstance(given, list) else [] if given is None else [given]
        if not all(isinstance(token, int) for token in ids):
            raise FormatError(f"the generation config of {self._model.name} is damaged: eos_token_id is {given}")
        return set(ids)

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of the tokens, in pieces as they come. A character that spans tokens waits for the last of them."""
        pieces = self._pieces(prompt, tokens)
        return _tidied(pieces) if self._tidies_spaces else pieces

    def _pieces(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        # How a token is spelled can depend on those before it, so the last piece is decoded again along with it.
        before, unshown = list(prompt), []
        shown = text = self._decode(before)
        for token in tokens:
            unshown.append(token)
            text = self._decode(before + unshown)
            if len(text) > len(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(shown) :]
                before, unshown = unshown, []
                shown = text = self._decode(before)
        if len(text) > len(shown):
            yield text[len(shown) :]

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))


def _tidied(pieces: Iterable[str]) -> Iterator[str]:
    """Without the spaces before punctuation and contractions. Text waits while it could be the start of such a case."""
    held = ""
    for piece in pieces:
        held += piece
        if " " not in held[-3:]:
            yield _NEEDLESS_SPACE.sub(r"\1\2", held)
            held = ""
    if held:
        yield _NEEDLESS_SPACE.sub(r"\1\2", held)


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """That of a model, by its Hugging Face name or its folder."""
    return Tokenizer(ModelFiles(name))
