"""Lets a keyword be spelled as in NumPy, PyTorch or tinygrad, whichever of them a method's own signature follows."""

from __future__ import annotations

import functools
import inspect
from types import FunctionType
from typing import Any, TypeVar

C = TypeVar("C", bound=type)

_SYNONYMS = (("axis", "axes", "dim", "dims"), ("keepdim", "keepdims"), ("min_", "min"), ("max_", "max"))


def with_synonyms(cls: C) -> C:
    """Wraps each public method that has one of these parameters, so that it takes the other spellings too."""
    for name, method in inspect.getmembers_static(cls, inspect.isfunction):
        code = method.__code__
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        meanings = {
            word: own for words in _SYNONYMS for own in parameters if own in words for word in words if word != own
        }
        if meanings and not name.startswith("_"):
            setattr(cls, name, _translating(method, meanings))
    return cls


def _translating(method: FunctionType, meanings: dict[str, str]) -> Any:
    @functools.wraps(method)
    def translated(*args: Any, **keywords: Any) -> Any:
        for word in keywords.keys() & meanings.keys() if keywords else ():
            if meanings[word] in keywords:
                raise TypeError(f"{method.__name__}() got both {word}= and {meanings[word]}=, which mean the same")
            keywords[meanings[word]] = keywords.pop(word)
        return method(*args, **keywords)

    function: Any = translated
    function.__code__ = function.__code__.replace(co_name=method.__name__)  # which `user_line` reports
    return function
