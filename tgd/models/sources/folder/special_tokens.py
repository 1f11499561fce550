"""The tokens that a model adds to its vocabulary, from the four files that can define them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct
from tokenizers import AddedToken, Tokenizer

from tgd.models.hub import ModelFiles

# In the order in which any that are new get their numbers.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA, _EXTRA_BEFORE = "extra_special_tokens", "additional_special_tokens"  # the first may be a dict, by role


class TokenDefinition(Struct, frozen=True):
    content: str
    special: bool = False
    normalized: bool | None = None  # by default, unless it is special
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    id: int = 0  # only in tokenizer.json

    def added(self, is_special: bool = False) -> AddedToken:
        return AddedToken(
            self.content,
            special=self.special or is_special,
            normalized=not self.special if self.normalized is None else self.normalized,
            single_word=self.single_word,
            lstrip=self.lstrip,
            rstrip=self.rstrip,
        )


class SpecialTokens(NamedTuple):
    named: dict[str, TokenDefinition]  # by role, such as "bos_token"
    others: list[TokenDefinition]
    numbered: list[TokenDefinition]  # all that have a number, special or not, in its order

    @staticmethod
    def read(model: ModelFiles, defaults: Mapping[str, str], in_json: list[TokenDefinition]) -> SpecialTokens:
        """`defaults` are the named tokens of the tokenizer's class, and `in_json` the added tokens of its JSON."""
        config = model.settings("tokenizer_config.json")
        listed = config.get("added_tokens_decoder")  # which takes the place of the older files
        older = model.settings("special_tokens_map.json") if listed is None else {}
        roles = dict.fromkeys(_ROLES) | dict(defaults)
        extras = [config.get(_EXTRA) or config.get(_EXTRA_BEFORE, config.get(_EXTRA)), older.get(_EXTRA)]
        for settings, extra in zip((config, older), extras):
            roles |= {key: value for key, value in settings.items() if key.endswith("_token")}
            roles |= extra if isinstance(extra, dict) else {}
        named = {role: _special(token) for role, token in roles.items() if isinstance(token, str | dict)}
        lists = [extra for extra in extras if isinstance(extra, list)]
        others = [_special(token) for extra in lists for token in extra]
        if listed is None:
            specials = {token.content for token in (*others, *(named[role] for role in _ROLES if role in named))}
            ids = msgspec.convert(model.settings("added_tokens.json"), dict[str, int])
            by_id = {id: TokenDefinition(text, text in specials) for text, id in ids.items()} | {
                t.id: t for t in in_json
            }
        else:
            by_id = msgspec.convert(listed, dict[int, TokenDefinition], str_keys=True)
        if not lists:
            others = list(map(_special, (config | older).get(_EXTRA_BEFORE) or []))
        return SpecialTokens(named, others, [by_id[id] for id in sorted(by_id)])

    def add_to(self, tokenizer: Tokenizer) -> None:
        """A token that is there keeps its number, and takes the flags that it has here."""
        names = {token.content for token in self.named.values()}
        tokenizer.add_tokens([token.added(is_special=token.content in names) for token in self.numbered])
        present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_tokens([t.added() for t in (*self.named.values(), *self.others) if t.content not in present])


def _special(token: object) -> TokenDefinition:
    return msgspec.convert(
        (token if isinstance(token, dict) else {"content": token}) | {"special": True}, TokenDefinition
    )
