"""Cuts one kernel's source out of the program that holds it, for people to read."""

from __future__ import annotations

import re

_GENERATED = r"\w+_[0-9a-f]{8}"  # the compiler ends a kernel's name with a hash of its code
_FUNCTION = re.compile(rf"(?:__attribute__.*\n)?.* void ({_GENERATED})\(.*{{\n(?:(?: .*)?\n)*}}")
_DEFINITION = re.compile(r"^#if(?s:.*)^#endif|^.+(?:\n[ }].*)*", re.MULTILINE)
_DEFINED = re.compile(r"^#define (\w+)|^typedef .* (\w+);$|^[\w ]+ (?!__)(\w+)\(.*\) {", re.MULTILINE)
_WORD = re.compile(r"\w+")


def is_generated(name: str) -> bool:
    """Such a name stands for the same code in every program."""
    return bool(re.fullmatch(_GENERATED, name))


def kernel_source(program: str, name: str) -> str:
    """Its function, under the macros, types and helpers that it uses. A hand-written program is given whole."""
    functions, definitions = {}, []
    for part in program.split("\n\n"):
        if function := _FUNCTION.match(part):
            functions[function[1]] = function[0]
        else:
            definitions += _DEFINITION.findall(part)
    if name not in functions:
        return program
    words, kept = set(_WORD.findall(functions[name])), []
    for definition in reversed(definitions):
        defined = {match[match.lastindex or 0] for match in _DEFINED.finditer(definition)}
        if not defined or defined & words:
            kept.append(definition)
            words.update(_WORD.findall(definition))
    return "\n".join([*reversed(kept), "", functions[name]]).lstrip()
