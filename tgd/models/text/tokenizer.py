"""Between text and a model's tokens."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tgd.models.sources import ModelName, open_source
from tgd.models.sources.interface import Vocabulary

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
            text = self.render([{"role": "user", "content": text}] if isinstance(text, str) else text, tools)
        elif tools is not None:
            raise ValueError("tools are a part of a chat: pass as_chat=True")
        try:
            str(text).encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8") from None
        return self._vocabulary.encode(str(text), not as_chat)

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None = None) -> str:
        """The text that the model's chat template makes of a conversation, up to where the next answer starts."""
        from tgd.models.text.chat import render  # Jinja is slow to import, and often not needed

        return render(self._source, self._vocabulary.special_tokens, messages, tools)

    def stop_tokens(self) -> set[int]:
        """The tokens that end a text, for the `stop` argument of `Generator.generate`."""
        return self._source.stop_tokens()

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of the tokens, in pieces as they come. A character that spans tokens waits for the last of them."""
        detokenizer = Detokenizer(self._vocabulary, prompt)
        yield from filter(None, map(detokenizer.add, tokens))
        if rest := detokenizer.finish():
            yield rest


class Detokenizer:
    """Gives the text that each token adds. Text that a later token could still change is held back."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = ()) -> None:
        self._decode, self._tidies_spaces = vocabulary.decode, vocabulary.tidies_spaces
        # How a token is spelled can depend on those before it, so the last piece is decoded again along with it.
        self._before, self._shown = list(prompt), len(self._decode(list(prompt)))
        self._unshown: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        self._unshown.append(token)
        text = self._decode(self._before + self._unshown)
        if len(text) <= self._shown or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._held += text[self._shown :]
        self._before, self._unshown, self._shown = self._unshown, [], len(self._decode(self._unshown))
        return "" if self._tidies_spaces and " " in self._held[-3:] else self._release()

    def finish(self) -> str:
        self._held += self._decode(self._before + self._unshown)[self._shown :]
        return self._release()

    def _release(self) -> str:
        text, self._held = self._held, ""
        return _NEEDLESS_SPACE.sub(r"\1\2", text) if self._tidies_spaces else text


def load_tokenizer(name: ModelName) -> Tokenizer:
    """That of a model, by any name that `load` takes."""
    return Tokenizer(name)
