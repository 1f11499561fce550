"""Writes weights that come a piece at a time into safetensors files, named and indexed as transformers does it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tgd.client.files import Entry, header_of
from tgd.models.finetuning.folders import write_json
from tgd.models.formats import Array
from tgd.runtime.files.atomic import draft_of

WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")


def write_shards(folder: Path, entries: Sequence[Entry], pieces: Iterator[Iterable[Array]], limit: int) -> None:
    """`pieces` has the contents of each entry in turn. An entry of more than `limit` bytes gets a file of its own."""
    shards, homes = _grouped(entries, limit), {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        header, places = header_of(shard, {"format": "pt"})
        with draft_of(folder / name) as file:
            file.write(header)
            for entry in shard:
                file.seek(places[entry.name])
                file.writelines(piece.tobytes() for piece in next(pieces))
                homes[entry.name] = name
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(entry.size for entry in entries)}, "weight_map": homes}
        write_json(folder / "model.safetensors.index.json", index)


def _grouped(entries: Sequence[Entry], limit: int) -> list[list[Entry]]:
    shards: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if not shards or entry.size > room:
            shards.append([])
            room = limit
        shards[-1].append(entry)
        room -= entry.size
    return shards
