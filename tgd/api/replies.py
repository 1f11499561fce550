"""The JSON of replies, whole or as a stream of chunks, for chats and for plain completions."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import ClassVar

import msgspec

from tgd.api.answers import Delta, joined
from tgd.api.completion import Completion
from tgd.api.errors import as_refusal
from tgd.api.grammars import Spelling
from tgd.api.schema import Body
from tgd.api.tools import Json

_UNLIKELY = -9999.0  # the protocol's least log-probability, as JSON has no infinity


class Reply(ABC):
    names: ClassVar[tuple[str, str, str]]  # the start of its id, and its type when whole and when streamed

    def __init__(self, model: str, body: Body, completion: Completion, spelling: Spelling) -> None:
        self._body, self._completion, self._spelling = body, completion, spelling
        prefix, kind = self.names[0], self.names[2 if body.stream else 1]
        self._head = {"id": prefix + secrets.token_hex(12), "object": kind, "created": int(time.time()), "model": model}

    async def whole(self) -> bytes:
        deltas: list[list[Delta]] = [[Delta(choice.echo)] for choice in self._completion.choices]
        async for index, delta in self._completion.deltas():
            deltas[index].append(delta)
        choices = [self._choice(index, joined(own)) for index, own in enumerate(deltas)]
        return msgspec.json.encode(self._head | {"choices": choices, "usage": self._completion.usage(self._body.n)})

    async def events(self) -> AsyncIterator[bytes]:
        """Server-sent events. Since the status has been sent by then, an error is one of them."""
        has_usage = self._body.stream_options.include_usage
        head = self._head | ({"usage": None} if has_usage else {})
        for index in range(len(self._completion.choices)):
            if opening := self._opening(index):
                yield _event(head | {"choices": [opening]})
        try:
            async for index, delta in self._completion.deltas():
                yield _event(head | {"choices": [self._choice(index, delta)]})
        except Exception as error:
            yield _event(as_refusal(error).body)
            return
        if has_usage:
            yield _event(head | {"choices": [], "usage": self._completion.usage(self._body.n)})
        yield b"data: [DONE]\n\n"

    def _choice(self, index: int, delta: Delta) -> Json:
        is_rated = self._completion.choices[index].request.logprobs is not None
        logprobs = self._logprobs(delta) if is_rated else None
        return {"index": index, **self._content(delta), "logprobs": logprobs, "finish_reason": delta.finish_reason}

    @abstractmethod
    def _opening(self, index: int) -> Json | None: ...

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatReply(Reply):
    names = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _opening(self, index: int) -> Json:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def _content(self, delta: Delta) -> Json:
        calls: list[Json] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in delta.calls
        ]
        if self._body.stream:
            fields = {"content": delta.text, "tool_calls": [{"index": at} | call for at, call in enumerate(calls)]}
            return {"delta": {name: value for name, value in fields.items() if value}}
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        return {"message": message | ({"content": delta.text.strip() or None, "tool_calls": calls} if calls else {})}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            self._rating(token.id, token.logprob or 0.0) | {"top_logprobs": [self._rating(*x) for x in token.likeliest]}
            for token, _, _ in delta.tokens
        ]
        return {"content": content, "refusal": None}

    def _rating(self, token: int, logprob: float) -> Json:
        text, data = self._spelling.text_of(token), list(self._spelling.bytes_of(token))
        return {"token": text, "logprob": max(logprob, _UNLIKELY), "bytes": data}


class TextReply(Reply):
    names = "cmpl-", "text_completion", "text_completion"

    def _opening(self, index: int) -> Json | None:
        return self._choice(index, Delta(echo)) if (echo := self._completion.choices[index].echo) else None

    def _content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        tokens, text_of = [each.token for each in delta.tokens], self._spelling.text_of
        rated = [[*token.likeliest, (token.id, token.logprob or 0.0)] for token in tokens]
        return {
            "tokens": [text_of(token.id) for token in tokens],
            "token_logprobs": [max(pairs[-1][1], _UNLIKELY) for pairs in rated],
            "top_logprobs": [{text_of(id): max(logprob, _UNLIKELY) for id, logprob in pairs} for pairs in rated],
            "text_offset": [each.start for each in delta.tokens],
        }


def _event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
