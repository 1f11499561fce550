"""A conversation as text, by the model's chat template. The template sees what it would see in transformers."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tgd.models.sources import Source
from tgd.runtime.errors import FormatError

_REASONING = ("reasoning_content", "thinking", "reasoning")  # one field, as different models and servers name it


def render(
    model: Source,
    special_tokens: Mapping[str, str],
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
) -> str:
    """It ends where the model's answer starts."""
    if not messages:
        raise ValueError("the conversation is empty")
    conversation = [_message(message) for message in messages]
    if tools is not None and not all(isinstance(tool, Mapping) for tool in tools):
        raise TypeError("tools is a list with a dict for each tool, which holds its JSON schema")
    if not (template := model.chat_template(("default",) if tools is None else ("tool_use", "default"))):
        raise FormatError(f"{model.name} has no chat template: give it plain text, without --chat or as_chat")
    try:
        return _compiled(template).render(
            special_tokens,
            messages=conversation,
            tools=None if tools is None else list(map(dict, tools)),
            documents=None,
            add_generation_prompt=True,
        )
    except Exception as error:  # a template can raise any of Python's own
        raise FormatError(f"the chat template of {model.name} failed: {error}") from None


def _message(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) or "role" not in given:
        raise TypeError(f'a message is a dict such as {{"role": "user", "content": "Hi"}}, not {given!r:.80}')
    message = {key: value for key, value in given.items() if value is not None}
    if thoughts := [message[key] for key in _REASONING if key in message]:
        return {"thinking": thoughts[0]} | message | {"reasoning_content": thoughts[0]}
    return message


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    """The template comes with the model, so it runs in a sandbox. The messages are data to it."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    return environment.from_string(source)


class _Generation(Extension):
    """`{% generation %}` marks what the model wrote, for training. It prints its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
