"""Turns the body of a request into the choices that the service is to make."""

from __future__ import annotations

import functools
import json
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import msgspec

from tgd.api import schema
from tgd.api.answers import Answer, Toolbox
from tgd.api.errors import Refusal
from tgd.api.grammars import GrammarGuide, Spelling, json_rule
from tgd.api.schema import Body, ChatBody, Function, Message, TextBody
from tgd.api.tools import TAUGHT, CallFormat, Json, in_plain_words, learn_format
from tgd.models.sampling import Sampling
from tgd.models.serving.requests import Guide, Request
from tgd.models.serving.service import Service
from tgd.models.text.tokenizer import Detokenizer, Tokenizer

_TEXT_TOKENS = 16  # the protocol's default for a plain completion
_BYTES_A_TOKEN = 32  # more than any real text has, so a longer prompt is refused without the wait for its tokens
_ALWAYS_READ = 1 << 16  # bytes
_REFUSED_IN_MESSAGES = ("audio", "function_call", "prefix", "partial")


class Choice(NamedTuple):
    request: Request
    answer: Answer
    echo: str = ""


class Prompts:
    """Its methods can take a while, so they are run outside the event loop."""

    def __init__(self, service: Service, tokenizer: Tokenizer) -> None:
        self._service, self._tokenizer, self._stop = service, tokenizer, tokenizer.stop_tokens()
        self._vocabulary = tokenizer._vocabulary
        self.spelling = Spelling(self._vocabulary, service.vocabulary, self._stop)

    def of_text(self, body: TextBody) -> list[Choice]:
        if body.echo and body.logprobs is not None:
            raise Refusal("echo is not supported together with logprobs", param="echo", code="unsupported_parameter")
        is_one = isinstance(body.prompt, str) or all(isinstance(each, int) for each in body.prompt)
        prompts = cast(list[str | list[int]], [body.prompt] if is_one else body.prompt)
        if any(isinstance(each, int) for each in prompts):
            raise Refusal("prompt mixes tokens with whole prompts", param="prompt")
        self._check_count(len(prompts) * body.n)
        choices = []
        for prompt in prompts:
            if not isinstance(prompt, str) and not all(0 <= token < self._service.vocabulary for token in prompt):
                raise Refusal(f"the model's tokens go from 0 to {self._service.vocabulary - 1}", param="prompt")
            tokens = self._tokens("prompt", prompt)
            echo = "" if not body.echo else prompt if isinstance(prompt, str) else self._vocabulary.decode(tokens)
            for request in self._requests(body, tokens, _TEXT_TOKENS, body.logprobs, lambda: None):
                choices.append(Choice(request, Answer(Detokenizer(self._vocabulary, tokens), _stops(body)), echo))
        return choices

    def of_chat(self, body: ChatBody) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        self._check_count(body.n)
        messages, (functions, is_required) = list(map(_message, body.messages)), _callable(body)
        tools = msgspec.to_builtins(body.tools) if functions else []
        has_tools = tools or any(message.role == "tool" or message.tool_calls for message in body.messages)
        if has_tools and self._call_format is TAUGHT:
            messages, tools = in_plain_words(messages, tools), []
        tokens = self._tokens("messages", messages, tools or None)
        toolbox = self._toolbox(functions) if functions else None
        guide, logprobs = self._guide(body, functions, is_required), body.top_logprobs if body.logprobs else None
        requests = self._requests(body, tokens, sys.maxsize, logprobs, guide)
        return [Choice(each, Answer(Detokenizer(self._vocabulary), _stops(body), toolbox)) for each in requests]

    @functools.cached_property
    def _call_format(self) -> CallFormat:
        return learn_format(self._tokenizer.render, [self.spelling.text_of(token) for token in self._stop])

    def _check_count(self, choices: int) -> None:
        """More than an idle server has places for would get 429 however often the client tried."""
        limits = self._service.limits
        if choices > (most := min(schema.MAX_CHOICES, limits.slots + limits.queue)):
            raise Refusal(f"n times the number of prompts is at most {most}", param="n")

    def _toolbox(self, functions: Sequence[Function]) -> Toolbox:
        tags = self.spelling.tags_in("".join(filter(None, self._call_format)))
        return Toolbox(self._call_format, [function.name for function in functions], tags)

    def _tokens(self, field: str, prompt: str | list[int] | list[Json], tools: list[Json] | None = None) -> list[int]:
        context, size = self._service.context, len(msgspec.json.encode([prompt, tools]))
        if size > max(_BYTES_A_TOKEN * context, _ALWAYS_READ):
            length = f"{size} bytes"
        elif not prompt:
            raise Refusal("the prompt is empty", param=field)
        else:
            is_text = isinstance(prompt, str) or isinstance(prompt[0], dict)
            tokens = self._tokenizer.encode(cast(str, prompt), tools=tools) if is_text else cast(list[int], prompt)
            if len(tokens) < context:
                return tokens
            length = f"{len(tokens)} tokens"
        message = f"the prompt has {length}, and the model's context holds {context} tokens, with the answer"
        raise Refusal(message, param=field, code="context_length_exceeded")

    def _guide(self, body: ChatBody, functions: Sequence[Function], is_required: bool) -> Callable[[], Guide | None]:
        rules, find = {}, None
        if functions:
            is_parallel = body.parallel_tool_calls and not isinstance(body.tool_choice, schema.NamedChoice)
            rules["calls"] = self._call_format.rules(self.spelling, functions, is_parallel)
        if (wanted := _answer_schema(body)) is not None and not is_required:
            rules["answer"] = f"answer: {json_rule(wanted)}"
        elif functions and not is_required:
            find = self._call_format.find
        if not rules:
            return lambda: None
        try:
            matcher = self.spelling.matcher("\n".join([f"start: {' | '.join(rules)}", *rules.values()]))
        except ValueError as error:
            field = "response_format" if "answer" in rules else "tools"
            raise Refusal(f"{field}: {error}", param=field) from None
        return lambda: GrammarGuide(self.spelling, matcher, find)

    def _requests(
        self, body: Body, prompt: list[int], most: int, logprobs: int | None, guide: Callable[[], Guide | None]
    ) -> list[Request]:
        if logprobs is not None:
            self.spelling.bytes_of(0)  # so that the event loop does not have to wait for the table
        context = self._service.context
        limit = min(body.max_completion_tokens or body.max_tokens or most, context - len(prompt))
        top_k = 1 if body.top_p == 0 else sys.maxsize if body.top_k in (0, -1) else body.top_k
        sampling = Sampling(body.temperature, top_k, body.top_p or None, body.min_p)
        seed = secrets.randbits(64) if body.seed is None else body.seed
        settings = body.repetition_penalty, body.presence_penalty, body.frequency_penalty, body.logit_bias, logprobs
        seeds = range(seed * schema.MAX_CHOICES, seed * schema.MAX_CHOICES + body.n)
        return [Request(prompt, limit, self._stop, sampling, own, *settings, guide()) for own in seeds]


def _stops(body: Body) -> list[str]:
    return [body.stop] if isinstance(body.stop, str) else body.stop


def _answer_schema(body: ChatBody) -> Json | None:
    if isinstance(body.response_format, schema.SchemaFormat):
        return body.response_format.json_schema.schema
    return {"type": "object"} if isinstance(body.response_format, schema.ObjectFormat) else None


def _callable(body: ChatBody) -> tuple[list[Function], bool]:
    """The functions that the answer may call, and whether it has to call one."""
    functions, choice = {tool.function.name: tool.function for tool in body.tools}, body.tool_choice
    if len(functions) < len(body.tools):
        raise Refusal("two tools have the same name", param="tools")
    if isinstance(choice, schema.NamedChoice):
        names, mode = [choice.function.name], "required"
    elif isinstance(choice, schema.AllowedChoice):
        names, mode = [tool.function.name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
    else:
        names, mode = [] if choice == "none" else list(functions), choice
    if unknown := [name for name in names if name not in functions]:
        raise Refusal(f"tool_choice names {unknown[0]}, which is not among the tools", param="tool_choice")
    if mode == "required" and not names:
        raise Refusal("tool_choice requires a call, and there are no tools", param="tool_choice")
    return [functions[name] for name in dict.fromkeys(names)], mode == "required"


def _message(message: Message) -> Json:
    """As chat templates expect it."""
    parts = message.content if isinstance(message.content, list) else [schema.Part("text", message.content or "")]
    unsupported = [name for name in _REFUSED_IN_MESSAGES if getattr(message, name) not in (None, False)]
    if unsupported := unsupported + [part.type for part in parts if part.type != "text"]:
        raise Refusal(f"{unsupported[0]!r:.80} in a message is not supported", param="messages")
    if any(part.text is None for part in parts) or (message.content is None and message.role != "assistant"):
        raise Refusal(f"a message of the role {message.role} lacks the text of its content", param="messages")
    fields = {name: getattr(message, name) for name in ("name", "tool_call_id", "reasoning_content", "reasoning")}
    fields["tool_calls"] = [_call(call) for call in message.tool_calls or ()]
    role, content = message.role.replace("developer", "system"), "".join(part.text or "" for part in parts)
    return {"role": role, "content": content} | {name: value for name, value in fields.items() if value}


def _call(call: schema.ToolCall) -> Json:
    name, arguments = call.function.name, call.function.arguments
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the arguments of a call of {name!r:.80} are not JSON: {error}", param="messages") from None
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}
