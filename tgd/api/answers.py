"""From one choice's tokens to what its client may be shown. These rules do no I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tgd.api.tools import Call, CallFormat
from tgd.models.serving.requests import Token
from tgd.models.text.tokenizer import Detokenizer


class Placed(NamedTuple):
    token: Token
    start: int  # in the answer's text
    end: int


class Delta(NamedTuple):
    """A part of an answer. The whole answer is one too."""

    text: str
    tokens: Sequence[Placed] = ()
    calls: Sequence[Call] = ()
    finish_reason: str | None = None


class Toolbox(NamedTuple):
    """The functions that an answer may call."""

    format: CallFormat
    names: Collection[str]
    tags: Mapping[int, str]  # the special tokens of the format


class Answer:
    """Text waits while it could be the start of a stop string or of a call. Calls are given whole, at the end."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], tools: Toolbox | None = None) -> None:
        self.length = 0  # in tokens
        self.is_over = False
        self._detokenizer, self._stops, self._tools = detokenizer, stops, tools
        self._text, self._shown = "", 0
        self._unshown: deque[Placed] = deque()

    def add(self, token: Token) -> Delta:
        self.length += 1
        tools, start = self._tools, len(self._text)
        if token.ending != "stop":
            self._text += self._detokenizer.add(token.id) or (tools.tags.get(token.id, "") if tools else "")
            self._unshown.append(Placed(token, start, len(self._text)))
        if token.ending:
            self._text += self._detokenizer.finish()
        calls_at = tools.format.find(self._text) if tools else None
        if found := [at for stop in self._stops if (at := self._text.find(stop, self._shown, calls_at)) >= 0]:
            while self._unshown and self._unshown[-1].start >= min(found):
                self._unshown.pop()
            return self._last(self._text[self._shown : min(found)], (), "stop")
        if not token.ending:
            return self._up_to(self._certain() if calls_at is None else calls_at)
        if not tools or calls_at is None:
            return self._last(self._text[self._shown :], (), token.ending)
        calls, rest = tools.format.read(self._text[calls_at:], tools.names)
        reason = "tool_calls" if calls and token.ending == "stop" else token.ending
        return self._last(self._text[self._shown : calls_at] + rest, calls, reason)

    def _certain(self) -> int:
        """The length of the text that is surely no part of a stop string or a call."""
        awaited = [*self._stops, *([self._tools.format.marker] if self._tools else ())]
        places = range(self._shown, len(self._text))
        return next((at for at in places if any(each.startswith(self._text[at:]) for each in awaited)), places.stop)

    def _up_to(self, end: int) -> Delta:
        text, self._shown, tokens = self._text[self._shown : end], end, []
        while self._unshown and self._unshown[0].start < end >= self._unshown[0].end:
            tokens.append(self._unshown.popleft())
        return Delta(text, tokens)

    def _last(self, text: str, calls: Sequence[Call], finish_reason: str) -> Delta:
        self.is_over = True
        return Delta(text, list(self._unshown), calls, finish_reason)


def joined(deltas: Sequence[Delta]) -> Delta:
    text, tokens = "".join(delta.text for delta in deltas), [token for delta in deltas for token in delta.tokens]
    return deltas[-1]._replace(text=text, tokens=tokens)
