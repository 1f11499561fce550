"""What a model's generation_config.json does to the logits before a token is chosen."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta, Struct

from tgd.models.formats import Array
from tgd.models.sampling import Sampling
from tgd.runtime.errors import FormatError

_Natural: TypeAlias = Annotated[int, Meta(ge=0)]
_Phrase: TypeAlias = Annotated[list[_Natural], Meta(min_length=1)]
_Factor: TypeAlias = Annotated[float, Meta(gt=0)]
_Share: TypeAlias = Annotated[float, Meta(ge=0, le=1)]

# Settings that tgd cannot follow, each with the value at which it does nothing.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **{key: [] for key in ("stop_strings", "constraints", "force_words_ids", "dola_layers")},
    "watermarking_config": None,
    "penalty_last_n": -1,  # from GGUF
}
_UNSUPPORTED_IN_SAMPLING: dict[str, object] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_UNSUPPORTED_IN_SAMPLING |= {"mirostat": 0, "xtc_probability": 0, "sampling_sequence": None}  # from GGUF
_FILTERS = ("top_k", "top_p", "min_p")
_WAY_OUT = "Leave the file out with --no-generation-config, or Generator(model, generation_config={})"


class GenerationConfig(Struct, frozen=True):
    """The names and meanings are those of transformers."""

    repetition_penalty: _Factor = 1.0
    # These are worked out on the client, which then has to read each token before it can ask for the next.
    encoder_repetition_penalty: _Factor = 1.0  # the "encoder" is the prompt
    no_repeat_ngram_size: _Natural = 0
    encoder_no_repeat_ngram_size: _Natural = 0
    sequence_bias: list[tuple[_Phrase, float]] = []
    bad_words_ids: list[_Phrase] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    min_length: _Natural = 0
    min_new_tokens: _Natural | None = None
    forced_bos_token_id: _Natural | None = None
    forced_eos_token_id: _Natural | _Phrase | None = None
    exponential_decay_length_penalty: tuple[int, _Factor] | None = None
    # These are not penalties.
    eos_token_id: int | list[int] = []
    top_k: Annotated[int, Meta(ge=-1)] = 0  # some servers write -1 for none
    top_p: _Share = 1.0
    min_p: _Share = 0.0

    @staticmethod
    def read(settings: Mapping[str, Any], vocabulary: int, is_sampling: bool) -> GenerationConfig:
        unused = () if is_sampling else (*_FILTERS, *_UNSUPPORTED_IN_SAMPLING)
        given = {key: value for key, value in settings.items() if value is not None and key not in unused}
        for key, idle in (_UNSUPPORTED | _UNSUPPORTED_IN_SAMPLING).items():
            if given.get(key, idle) != idle:
                raise FormatError(f"the model's generation config sets {key}, which tgd cannot follow. {_WAY_OUT}")
        try:
            config = msgspec.convert(given, GenerationConfig)
        except msgspec.ValidationError as error:
            raise FormatError(f"the model's generation config is not usable: {error}. {_WAY_OUT}") from None
        named = {
            "sequence_bias": [token for phrase, _ in config.sequence_bias for token in phrase],
            "bad_words_ids": [token for phrase in config.bad_words_ids for token in phrase],
            "forced_bos_token_id": _listed(config.forced_bos_token_id),
            "forced_eos_token_id": _listed(config.forced_eos_token_id),
        }
        for key, tokens in named.items():
            if max(tokens, default=0) >= vocabulary:
                raise FormatError(f"the model's {key} has token {max(tokens)}, and its tokens end at {vocabulary - 1}")
        return config

    def sampling(self, asked: Sampling) -> Sampling:
        """With the model's filters, where the caller has set none."""
        if not asked.temperature:
            return Sampling()
        top_p = self.top_p if asked.top_p is None else asked.top_p
        top_k = asked.top_k or max(self.top_k, 0) or None
        min_p = self.min_p if asked.min_p is None else asked.min_p
        return Sampling(asked.temperature, top_k if top_p else 1, top_p if 0 < top_p < 1 else None, min_p or None)

    @property
    def has_changes(self) -> bool:
        rest = {name: getattr(self, name) for name in ("repetition_penalty", "eos_token_id", *_FILTERS)}
        return self != GenerationConfig(**rest)

    def changes(self, tokens: Sequence[int], given: int, limit: int, vocabulary: int) -> Array:
        """For the token after these: what is added to each logit, and its factors if it is then negative or not.

        So many of the tokens were `given` as the prompt, and there will be `limit` at most.
        """
        bias, _, _ = changes = np.repeat(np.array([[0], [1], [1]], np.float32), vocabulary, 1)
        made, ends = len(tokens) - given, _known(_listed(self.eos_token_id), vocabulary)
        for phrase, amount in {tuple(phrase): amount for phrase, amount in self.sequence_bias}.items():
            bias[phrase[-1]] += amount if _ends_with(tokens, phrase[:-1]) else 0
        bias[list(self._banned(tokens, given, ends))] = -math.inf
        forced = self.forced_bos_token_id if len(tokens) == 1 else None
        if len(tokens) == limit - 1 and self.forced_eos_token_id is not None:
            forced = min(_listed(self.forced_eos_token_id))
        if forced is not None:
            bias[:] = np.where(np.arange(vocabulary) == forced, 0, -math.inf)
        is_first = made == (given == 1 and self.forced_bos_token_id is not None)  # that is chosen freely
        bias[_known(self.suppress_tokens + self.begin_suppress_tokens * is_first, vocabulary)] = -math.inf
        changes[1:, tokens[:given]] = [[1 / self.encoder_repetition_penalty], [self.encoder_repetition_penalty]]
        if (decay := self.exponential_decay_length_penalty) and made > decay[0]:
            growth = math.exp(min((made - decay[0]) * math.log(decay[1]), 60))  # which float32 can still multiply by
            changes[1:, [end for end in ends if bias[end] > -math.inf]] *= [[2 - growth], [growth]]
        return changes

    def _banned(self, tokens: Sequence[int], given: int, ends: list[int]) -> Iterator[int]:
        yield from _completions(tokens, tokens, self.no_repeat_ngram_size)
        yield from _completions(tokens, tokens[:given], self.encoder_no_repeat_ngram_size)
        for *start, last in self.bad_words_ids:
            if _ends_with(tokens, start) and (start or last not in ends):
                yield last
        if len(tokens) < (self.min_length if self.min_new_tokens is None else given + self.min_new_tokens):
            yield from ends


def _completions(tokens: Sequence[int], text: Sequence[int], size: int) -> Iterator[int]:
    """The tokens after which these would end in an n-gram of the text."""
    if 0 < size <= len(text):
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(text), size)
        yield from ngrams[(ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1), -1]


def _ends_with(tokens: Sequence[int], phrase: Sequence[int]) -> bool:
    return not phrase or list(tokens[-len(phrase) :]) == list(phrase)


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []


def _known(tokens: list[int], vocabulary: int) -> list[int]:
    return [token for token in tokens if 0 <= token < vocabulary]
