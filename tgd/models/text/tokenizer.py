"""Between text and a model's tokens."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tgd.models.sources import ModelName, open_source

_NEEDLESS_SPACE = re.compile(r" (')[ ]| ([.?!,]|n't|'m|'s|'ve|'re)")


class Tokenizer:
    """Turns text into a model's tokens, and tokens into text. `load_tokenizer` returns one."""

    def __init__(self, model: ModelName) -> None:
        self._source = open_source(model)
        self._vocabulary = self._source.vocabulary()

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
            text = render(self._source, self._vocabulary.special_tokens, messages, tools)
        elif tools is not None:
            raise ValueError("tools are a part of a chat: pass as_chat=True")
        try:
            str(text).encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8") from None
        return self._vocabulary.encode(str(text), not as_chat)

    def stop_tokens(self) -> set[int]:
        """The tokens that end a text, for the `stop` argument of `Generator.generate`."""
        return self._source.stop_tokens()

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of the tokens, in pieces as they come. A character that spans tokens waits for the last of them."""
        pieces = self._pieces(prompt, tokens)
        return _tidied(pieces) if self._vocabulary.tidies_spaces else pieces

    def _pieces(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        # How a token is spelled can depend on those before it, so the last piece is decoded again along with it.
        decode, before, unshown = self._vocabulary.decode, list(prompt), []
        shown = text = decode(before)
        for token in tokens:
            unshown.append(token)
            text = decode(before + unshown)
            if len(text) > len(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(shown) :]
                before, unshown = unshown, []
                shown = text = decode(before)
        if len(text) > len(shown):
            yield text[len(shown) :]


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


def load_tokenizer(name: ModelName) -> Tokenizer:
    """That of a model, by any name that `load` takes."""
    return Tokenizer(name)
