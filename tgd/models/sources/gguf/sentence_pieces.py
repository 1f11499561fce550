"""A SentencePiece vocabulary as GGUF has it: pieces with scores, and no list of merges.

Neighbours are joined into the piece with the best score, and of equal ones the leftmost. The tokenizers library wants
a fixed order of merges, and so cannot follow the many files in which scores are equal.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence

SPACE = "▁"
_WHITESPACE = " \t\n\v\f\r"


class SentencePieces:
    def __init__(
        self,
        pieces: Sequence[str],
        scores: Sequence[float],
        whole: Mapping[int, bool],
        unknown: int,
        has_space_prefix: bool,
    ) -> None:
        """The `whole` tokens are cut out of a text first. Each says whether it swallows the whitespace after it."""
        self._pieces, self._scores, self._has_space_prefix = pieces, scores, has_space_prefix
        self._ids = dict(zip(pieces, range(len(pieces))))
        self._whole = dict(sorted(whole.items(), key=lambda item: -len(pieces[item[0]].encode())))
        names = [f"<0x{byte:02X}>" for byte in range(256)]
        self._byte_ids = [self._ids.get(name, unknown) for name in names]
        self._bytes = {self._ids[name]: bytes([byte]) for byte, name in enumerate(names) if name in self._ids}

    def encode(self, text: str) -> list[int]:
        parts: list[str | int] = [text]
        for token, swallows in self._whole.items():
            if self._pieces[token] in text:
                parts = [each for part in parts for each in self._cut(part, token, swallows)]
        ids = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif part:
                for piece in self._joined(SPACE * self._has_space_prefix + part.replace(" ", SPACE)):
                    ids += [self._ids[piece]] if piece in self._ids else [self._byte_ids[b] for b in piece.encode()]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        data = b"".join(self._bytes.get(id) or self._pieces[id].replace(SPACE, " ").encode() for id in ids)
        return data.removeprefix(b" " * self._has_space_prefix).decode("utf-8", "replace")

    def merges(self) -> list[tuple[str, str]]:
        """A fixed order, which gives the same tokens if the only pieces with equal scores are runs of spaces."""
        order = sorted(self._ids, key=lambda piece: (-self._scores[self._ids[piece]], -len(piece)))
        pairs = ((piece[:at], piece[at:]) for piece in order for at in range(len(piece) - 1, 0, -1))
        return [(left, right) for left, right in pairs if left in self._ids and right in self._ids]

    def _cut(self, part: str | int, token: int, swallows: bool) -> Iterator[str | int]:
        if isinstance(part, int):
            yield part
            return
        first, *rest = part.split(self._pieces[token])
        yield first
        for following in rest:
            yield token
            yield following.lstrip(_WHITESPACE) if swallows else following

    def _joined(self, text: str) -> Iterator[str]:
        # A piece is known by where it starts. Its end is 0 once it has become a part of the piece before it.
        ends, starts_before = list(range(1, len(text) + 1)), list(range(-1, len(text)))
        offers: list[tuple[float, int, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and (middle := ends[start]) < len(text):
                id = self._ids.get(text[start : ends[middle]])
                if id is not None:
                    heapq.heappush(offers, (-self._scores[id], start, middle, ends[middle]))

        for start in range(len(text)):
            offer(start)
        while offers:
            _, start, middle, end = heapq.heappop(offers)
            if ends[start] == middle and ends[middle] == end:
                ends[start], ends[middle], starts_before[end] = end, 0, start
                offer(starts_before[start])
                offer(start)
        return (text[start:end] for start, end in enumerate(ends) if end)
