"""The host's accounts of device memory, over all of its clients. Engines claim it in blocks, so they seldom ask."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tgd.runtime.memory_pool import Allowance

_BLOCK = 16 << 20


class MemoryAccounts:
    def __init__(self, limits: Sequence[int], share: int | None = None) -> None:
        """`share` is the most of a device that one owner may have."""
        self._share = share
        self.limits = limits
        self._claims: list[dict[Hashable, int]] = [{} for _ in limits]

    def claim(self, owner: Hashable, device: int, total: int) -> Allowance:
        claims, limit = self._claims[device], self.limits[device]
        held = claims.get(owner, 0)
        ceiling = min(limit - sum(claims.values()) + held, self._share or limit)
        if total <= ceiling:
            claims[owner] = total if total <= held else min(total + min(_BLOCK, limit // 32), ceiling)
        return Allowance(claims.get(owner, 0), ceiling)

    def close(self, owner: Hashable) -> None:
        for claims in self._claims:
            claims.pop(owner, None)
