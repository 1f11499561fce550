"""Between text and a model's tokens."""

from __future__ import annotations

import datetime
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import tokenizers

from tgd.models.hub import ModelFiles
from tgd.runtime.errors import FormatError

# Marks what the model wrote, for training. It prints nothing.
_GENERATION_TAG = re.compile(r"{%(-?)\s*(?:end)?generation\s*(-?)%}")


class Tokenizer:
    def __init__(self, model: ModelFiles) -> None:
        self._model = model
        path = model.require("tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise FormatError(f"{path} is damaged: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, as_chat: bool = False) -> list[int]:
        """With `as_chat`, the text is a user's message, and the tokens end where the model's answer starts."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8") from None
        ids: list[int] = self._tokenizer.encode(
            self._chat(text) if as_chat else text, add_special_tokens=not as_chat
        ).ids
        return ids

    def stop_tokens(self) -> set[int]:
        for filename in ("generation_config.json", "config.json"):
            if (ids := self._model.settings(filename).get("eos_token_id")) is not None:
                if not all(isinstance(token, int) for token in (ids if isinstance(ids, list) else [ids])):
                    raise FormatError(f"{filename} of {self._model.name} is damaged: eos_token_id is {ids}")
                return set(ids) if isinstance(ids, list) else {ids}
        return set()

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of the tokens, in pieces as they come. A character that spans tokens waits for the last of them."""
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

    def _chat(self, message: str) -> str:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        settings = self._model.settings("tokenizer_config.json")
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = next((named.get("template") for named in template if named.get("name") == "default"), None)
        if not template and (path := self._model.find("chat_template.jinja")):
            template = path.read_text(encoding="utf-8")
        if not isinstance(template, str):
            raise FormatError(f"{self._model.name} has no chat template: leave --chat out")

        def refuse(reason: str) -> NoReturn:
            raise TemplateError(reason)

        # The template comes with the model, so it runs in a sandbox. The message is data to it.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
        specials: dict[str, Any] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and token
        }
        try:
            return environment.from_string(_GENERATION_TAG.sub(r"{%\1 if true \2%}{%\1 endif \2%}", template)).render(
                specials,
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                raise_exception=refuse,
                strftime_now=datetime.datetime.now().strftime,
            )
        except Exception as error:  # a template can raise any of Python's own
            raise FormatError(f"the chat template of {self._model.name} failed: {error}") from None


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """That of a model, by its Hugging Face name or its folder."""
    return Tokenizer(ModelFiles(name))
