"""The files of a GGUF model: one, or several shards. They are on the user's disk, or come from the Hub."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tgd.models.hub import ModelFiles, names_in
from tgd.models.sources.gguf.header import Entry, Metadata, check_distinct, read_header
from tgd.runtime.errors import FormatError

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def read_shards(first: Path) -> tuple[Metadata, list[Entry]]:
    """The keys, which are in the first shard, and the tensors of them all."""
    metadata, entries = read_header(first)
    count, names = metadata.get("split.count", int) or 1, _shard_names(first.name)
    if count > 1:
        if len(names) != count:
            raise FormatError(f"{first} is one of {count} shards, so its name has to end in -00001-of-{count:05}.gguf")
        if number := metadata.get("split.no", int):
            raise FormatError(f"{first} is shard {number + 1} of {count}: give the first, {names[0]}")
        paths = [first.with_name(name) for name in names[1:]]
        if missing := [path for path in paths if not path.is_file()]:
            raise FormatError(f"{first} is the first of {count} shards, and {missing[0].name} is missing beside it")
        for number, path in enumerate(paths, 1):
            keys, more = read_header(path)
            expected = number, count, metadata.values.get("split.tensors.count")
            if tuple(keys.values.get(f"split.{key}") for key in ("no", "count", "tensors.count")) != expected:
                raise FormatError(f"{path} is not shard {number + 1} of the model in {first.name}")
            entries += more
        if (stated := metadata.get("split.tensors.count", int)) not in (None, len(entries)):
            raise FormatError(f"a shard of {first} is damaged: they should have {stated} tensors, not {len(entries)}")
    check_distinct(first, "tensor", [entry.name for entry in entries])
    return metadata, entries


def download(repository: str, tag: str) -> Path:
    """The first shard of the model with this tag, such as Q4_K_M. With all of them at hand, the Hub is not asked."""
    files = ModelFiles(repository)
    for folder in files.copies():
        present = set(names_in(folder))
        if len(found := _tagged(present, tag)) == 1 and present.issuperset(_shard_names(found[0])):
            return folder / found[0]
    if not (found := _tagged(files.listing(), tag)):
        tags = ", ".join(_tags(files.listing()))
        raise files.lacks(f"GGUF file for {tag}" + f", only for {tags}" * bool(tags))
    if len(found) > 1:
        raise FormatError(f"{repository} has several files for {tag}. Put one after the colon: {', '.join(found)}")
    first, *_ = map(files.require, _shard_names(found[0]))
    return first


def _tags(names: Iterable[str]) -> list[str]:
    """What could follow the colon, for a repository with these files."""
    return sorted({re.split(r"[-./]", _stem(name))[-1] for name in _models(names)})


def _tagged(names: Iterable[str], tag: str) -> list[str]:
    """The models that fit the tag best: it is their whole name, or the end of it, or a word in it."""
    models, word = _models(names), re.escape(_stem(tag))
    for pattern in (rf"^{word}$", rf"(^|[-._/]){word}$", rf"(^|[-._/]){word}[-./]"):
        if found := [name for name in models if re.search(pattern, _stem(name), re.IGNORECASE)]:
            return found
    return []


def _models(names: Iterable[str]) -> list[str]:
    """The first file of each. Of a model that is there both whole and in shards, it is the whole one."""
    firsts = {_shard_names(name)[0] for name in names if name.lower().endswith(".gguf")}
    by_stem = {_stem(name): name for name in sorted(firsts, key=len, reverse=True)}
    return sorted(
        name for name in by_stem.values() if not re.search("mmproj|imatrix$", _stem(PurePosixPath(name).name))
    )


def _stem(name: str) -> str:
    return match[1] if (match := _SHARD.fullmatch(name)) else re.sub(r"(?i)\.gguf$", "", name)


def _shard_names(name: str) -> list[str]:
    """Of all the shards of the model that this file belongs to."""
    if not (match := _SHARD.fullmatch(name)):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]
