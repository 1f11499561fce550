"""Writes docs/api.md from the docstrings of the public names: `python tools/api_reference.py`.

It reads live objects rather than source, since `tgd` imports its names lazily and some methods are made by factories.
"""

from __future__ import annotations

import enum
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_HEADER = """# API reference

This page lists every public name, with its arguments and its docstring. `help()` shows the same text, with the types.
The [other pages](../README.md#documentation) explain how the names work together.
`python tools/api_reference.py` generates this page, so change the docstrings rather than the page.
"""
_PROPERTIES = (property, functools.cached_property)


class Entry(NamedTuple):
    name: str
    kind: str  # "module", "class", "function" or "member"
    text: str  # empty if the docstring is missing
    arguments: str = ""


def entries(name: str = "tgd", seen: dict[int, str] | None = None) -> Iterator[Entry]:
    """A module, what it lists in `__all__`, and then the public modules under it."""
    seen = {} if seen is None else seen
    module = importlib.import_module(name)
    names = {*module.__all__, *getattr(module, "_SUBMODULES", ())}
    values = {f"{name}.{key}": getattr(module, key) for key in sorted(names) if not key.startswith("_")}
    constants = [key.rpartition(".")[2] for key, value in values.items() if not _takes_a_docstring(value)]
    yield Entry(name, "module", _with_list(_docstring(module), "Constants", constants))
    for key, value in values.items():
        if inspect.isclass(value) or inspect.isroutine(value):
            kind = "class" if inspect.isclass(value) else "function"
            if (first := seen.setdefault(id(value), key)) != key:
                yield Entry(key, kind, f"Another name for `{first}`.")
            elif kind == "class":
                yield from _class(key, value)
            else:
                yield Entry(key, kind, _docstring(value), _arguments(value))
    for key, value in values.items():
        if inspect.ismodule(value):
            yield from entries(key, seen)


def _takes_a_docstring(value: object) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)


def _class(name: str, cls: type) -> Iterator[Entry]:
    if issubclass(cls, enum.Enum):
        yield Entry(name, "class", _with_list(_docstring(cls), "Members", list(cls.__members__)))
        return
    yield Entry(name, "class", _docstring(cls), "" if issubclass(cls, BaseException) else _arguments(cls))
    own = [base for base in cls.__mro__ if base.__module__.startswith("tgd.")]
    members = {key: value for base in reversed(own) for key, value in vars(base).items() if not key.startswith("_")}
    for key, value in sorted(members.items()):
        # A method that overrides another has that one's docstring, unless it has its own.
        text = next(filter(None, (_docstring(vars(base)[key]) for base in own if key in vars(base))), "")
        if isinstance(value, _PROPERTIES):
            yield Entry(f"{cls.__name__}.{key}", "member", text)
        elif isinstance(value, staticmethod | classmethod) or inspect.isfunction(value):
            arguments = _arguments(getattr(cls, key), skip=int(inspect.isfunction(value)))
            yield Entry(f"{cls.__name__}.{key}", "member", text, arguments)


def _docstring(value: Any) -> str:
    text = value.__doc__ or ""
    # Python makes one up for a dataclass and for a NamedTuple.
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else inspect.cleandoc(text)


def _with_list(text: str, title: str, names: list[str]) -> str:
    return f"{text}\n\n{title}: {', '.join(f'`{name}`' for name in names)}." if text and names else text


def _arguments(function: Any, skip: int = 0) -> str:
    """Without the types, many of which are aliases that a reader of this page cannot look up."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    text = str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
    return re.sub(r"<[^<>]* at 0x\w+>", "...", text)  # a default's address differs from run to run


def render(found: list[Entry]) -> str:
    modules = [entry.name for entry in found if entry.kind == "module"]
    parts = [_HEADER, "\n".join(f"- [`{name}`](#{name.replace('.', '')})" for name in modules) + "\n"]
    for name, kind, text, arguments in found:
        if kind == "module":
            parts.append(f"\n## `{name}`\n\n{text}\n")
        elif kind == "member":
            body = "\n".join(f"  {line}".rstrip() for line in text.splitlines()).lstrip()
            parts.append(f"- **`{name}{arguments}`**: {body}")
        else:
            call = f"`{'class ' * (kind == 'class')}{name.rpartition('.')[2]}{arguments}`\n\n" if arguments else ""
            parts.append(f"\n### `{name}`\n\n{call}{text}\n")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(parts)).rstrip() + "\n"


def main() -> None:
    found = list(entries())
    PAGE.write_text(render(found), encoding="utf-8")
    if missing := [entry.name for entry in found if not entry.text]:
        sys.exit(f"These public names have no docstring: {', '.join(missing)}")


if __name__ == "__main__":
    main()
