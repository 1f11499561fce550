"""A chat's messages, kept within a model's context."""

from __future__ import annotations

import bisect

from tgd.models.text.tokenizer import Tokenizer


class Conversation:
    def __init__(self, tokenizer: Tokenizer, system: str | None) -> None:
        self._tokenizer = tokenizer
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.exchanges: list[tuple[str, str]] = []  # each a question and its answer

    def prompt(self, question: str, context: int, room: int) -> tuple[list[int], list[tuple[str, str]]]:
        """The tokens that ask this, and the oldest exchanges, which were dropped to leave `room` for an answer.

        After a drop all that is left has to be computed again. So it drops down to half, to make that rare.
        """
        if len(tokens := self._encode(self.exchanges, question)) + room <= context:
            return tokens, []
        if (least := len(self._encode([], question))) >= context:
            raise ValueError(f"this message takes {least} tokens, and the model's context holds {context}")

        def fits(count: int) -> bool:
            return len(self._encode(self.exchanges[count:], question)) <= (context - room + least) // 2

        count = bisect.bisect_left(range(len(self.exchanges)), True, key=fits)
        dropped, self.exchanges = self.exchanges[:count], self.exchanges[count:]
        return self._encode(self.exchanges, question), dropped

    def _encode(self, exchanges: list[tuple[str, str]], question: str) -> list[int]:
        texts = [*(text for exchange in exchanges for text in exchange), question]
        turns = [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]
        return self._tokenizer.encode(self._opening + turns)
