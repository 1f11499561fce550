"""What a caller asks of a model, and the sequence of tokens that grows from that."""

from __future__ import annotations

import math
import operator
from collections import abc
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from tgd.models.formats import Array
from tgd.models.penalties import GenerationConfig
from tgd.models.sampling import Sampling
from tgd.models.serving.pages import Chain

Ending = Literal["stop", "length"]


class Guide(Protocol):
    """Restricts an answer, as a grammar does."""

    def allowed(self) -> Array | None:
        """The tokens that may come next, or None for any. Token `t` is bit `t % 32` of the int32 at `t // 32`."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    prompt: abc.Sequence[int]
    max_tokens: int
    stop: abc.Collection[int] = ()
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0  # with a token's position, it decides the draw
    repetition_penalty: float | None = None  # None is the model's own
    presence_penalty: float = 0.0  # taken off the logit of a token that the answer has
    frequency_penalty: float = 0.0  # and this, for each time that it has it
    logit_bias: abc.Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # to rate each token, and so many of the likeliest in its place
    guide: Guide | None = None


class Token(NamedTuple):
    """One token of an answer. Its ratings are the model's own, before penalties, bias and temperature."""

    id: int
    ending: Ending | None  # if it is the last
    logprob: float | None = None
    likeliest: abc.Sequence[tuple[int, float]] = ()


def check_prompt(length: int, context: int) -> None:
    if not length:
        raise ValueError("the prompt is empty")
    if length > context:
        raise ValueError(f"the prompt has {length} tokens, and the model's context holds {context}")


class Sequence:
    """A request that has been checked, with its tokens so far. They are all that it takes to compute it again."""

    def __init__(self, request: Request, settings: abc.Mapping[str, Any], vocabulary: int, context: int) -> None:
        """`settings` is the model's generation config."""
        request.sampling.check()
        self.request = request
        self.config = GenerationConfig.read(settings, vocabulary, bool(request.sampling.temperature))
        self.sampling = self.config.sampling(request.sampling)
        self.tokens = _checked_tokens(request, vocabulary, context)
        self.given = len(self.tokens)  # how many are the prompt's
        self.limit = min(self.given + request.max_tokens, context + 1)  # the most that there may be
        repetition = request.repetition_penalty
        repetition = self.config.repetition_penalty if repetition is None else repetition
        self.penalties = repetition, request.presence_penalty, request.frequency_penalty
        if not (repetition > 0 and all(map(math.isfinite, (*self.penalties, *request.logit_bias.values())))):
            raise ValueError("penalties and biases have to be finite, and the repetition penalty above 0")
        self.has_changes = self.config.has_changes  # that the client works out for each token
        self.allowed = request.guide.allowed() if request.guide else None
        self.cached: int | None = None  # how many of the prompt's tokens were in the cache when it started

        # The scheduler's own:
        self.prompt_length = self.given  # as LongRoPE counts it
        self.computed = 0  # the positions whose keys are in the cache, or will be after the steps that were sent
        self.awaited = 0  # the tokens that those steps will pick
        self.chain: Chain | None = None  # its pages, while it runs

    @property
    def needs_each_token(self) -> bool:
        """Whether the client has to read one token before it can ask for the next."""
        return self.has_changes or self.request.guide is not None

    @property
    def ending(self) -> Ending | None:
        if len(self.tokens) > self.given and self.tokens[-1] in self.request.stop:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None


def _checked_tokens(request: Request, vocabulary: int, context: int) -> list[int]:
    try:
        tokens = list(map(operator.index, request.prompt))
    except TypeError:
        raise TypeError(
            f"the prompt is a list of tokens, not {request.prompt!r:.60}: "
            "tokenizer.encode makes one from text or messages"
        ) from None
    check_prompt(len(tokens), context)
    for name, named in (("the prompt", tokens), ("logit_bias", request.logit_bias)):
        if strange := [token for token in named if not 0 <= token < vocabulary]:
            raise ValueError(f"{name} has token {strange[0]}, and the model's go up to {vocabulary - 1}")
    return tokens
