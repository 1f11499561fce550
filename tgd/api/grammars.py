"""Holds an answer to a JSON schema or to a tool call while it is sampled. llguidance works out the allowed tokens."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection
from typing import Any

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tgd.models.formats import Array
from tgd.models.sources.interface import Vocabulary

# With free white space, a model that is forced off its way can write spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": False}
# The parts of llguidance's errors that point into the grammar or show its state, neither of which the client knows.
_NOISE = re.compile(r"(?s)\Aat \S+ (failed to compile JSON schema: )?|\n *\^+(?=\n)|\n( *\d+ \| |<state>).*")


def json_rule(schema: dict[str, Any], is_strict: bool = True) -> str:
    """A term of a Lark grammar. Unless it is strict, keywords that cannot be enforced are passed over."""
    if not is_strict:
        schema = json.loads(json.dumps(schema), object_hook=_without_hard_pattern)
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not is_strict}}, ensure_ascii=False)


def _without_hard_pattern(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance refuses a pattern that looks ahead or refers back, even when it is lenient."""
    if isinstance(pattern := schema.get("pattern"), str):
        grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
        if LLMatcher.validate_grammar(grammar):
            del schema["pattern"]
    return schema


class Spelling:
    """The bytes of each token. They are read when first needed, since that takes a second for a large vocabulary."""

    def __init__(self, vocabulary: Vocabulary, size: int, stop: Collection[int]) -> None:
        self._vocabulary, self._size, self._stop = vocabulary, size, sorted(stop)

    @functools.cached_property
    def table(self) -> LLTokenizer:
        text = self._vocabulary.as_json()
        added = msgspec.json.decode(msgspec.json.decode(text, type=dict[str, msgspec.Raw])["added_tokens"])
        size = max([self._size, *(token["id"] + 1 for token in added)])  # Gemma 3 has one that its text models lack
        try:
            return LLTokenizer(text, size, self._stop or None)
        except ValueError as error:
            raise ValueError(f"this model's tokenizer allows no logprobs, tools or JSON formats: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self.table.decode_bytes([token])

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="replace")

    def tokens_of(self, text: str) -> list[int]:
        return self.table.tokenize_str(text, parse_special=True)

    def tags_in(self, text: str) -> dict[int, str]:
        """Its special tokens, which decoding leaves out."""
        return {token: self.text_of(token) for token in self.tokens_of(text) if self.table.is_special_token(token)}

    def literal(self, text: str) -> str:
        """Terms of a Lark grammar for this text. A string there never matches a special token."""
        terms = []
        for is_special, run in itertools.groupby(self.tokens_of(text), self.table.is_special_token):
            tokens = list(run)
            terms += [f"<[{token}]>" for token in tokens] if is_special else [json.dumps(self.table.decode_str(tokens))]
        return " ".join(terms)

    def matcher(self, grammar: str) -> LLMatcher:
        if not self._stop:
            raise ValueError("this model has no token that ends an answer")
        if self.tags_in(grammar):  # text that a schema forces would be encoded as a prompt is, into special tokens
            grammar = '%llguidance {"no_forcing": true}\n' + grammar
        matcher = LLMatcher(self.table, LLMatcher.grammar_from_lark(grammar), log_level=0)
        _check(matcher)
        return matcher


class GrammarGuide:
    """With `find`, the answer is free until that returns the place in its text at which the grammar starts."""

    def __init__(self, spelling: Spelling, matcher: LLMatcher, find: Callable[[str], int | None] | None = None) -> None:
        self._spelling, self._matcher, self._find = spelling, matcher.deep_copy(), find
        self._is_bound, self._text = find is None, ""

    def allowed(self) -> Array | None:
        if not self._is_bound:
            return None
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        _check(self._matcher)
        return mask

    def accept(self, token: int) -> None:
        if self._is_bound:
            self._matcher.consume_token(token)
            _check(self._matcher)
        elif self._find:
            self._text += self._spelling.text_of(token)
            if (start := self._find(self._text)) is not None:  # the token may go on in a way that is no call after all
                self._is_bound = self._matcher.consume_tokens(self._spelling.tokens_of(self._text[start:]))
                self._find = None
            elif self._spelling.table.is_special_token(token) and self._text == self._spelling.text_of(token):
                self._text = ""  # the answer does not show it, so what follows is still at its start


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = _NOISE.sub("", matcher.get_error())
        raise ValueError(f"the schema cannot be enforced: {' '.join(reason.split()):.500}")
