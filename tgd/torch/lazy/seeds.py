"""The device's random state. It is apart from the CPU's, as a GPU's is, and lives on the client."""

from __future__ import annotations

import struct

import torch

from tgd.client.lazy.seeds import RandomState

_STATE = struct.Struct("<BQQ")  # a version, the seed and the number of draws
_VERSION = 1
_state = RandomState(torch.initial_seed(), 0)


def next_key(generator: torch.Generator | None = None) -> int:
    if generator is None:
        return _state.next_key()
    return int(torch.randint((1 << 63) - 1, (), generator=generator, device=generator.device))


def manual_seed(seed: int) -> None:
    _state.seed, _state.draws = int(seed) % (1 << 64), 0


def initial_seed() -> int:
    return _state.seed


def get_rng_state(device: object = None) -> torch.Tensor:
    return torch.tensor(list(_STATE.pack(_VERSION, _state.seed, _state.draws)), dtype=torch.uint8, device="cpu")


def set_rng_state(state: torch.Tensor, device: object = None) -> None:
    data = bytes(state.tolist())
    if len(data) != _STATE.size or data[0] != _VERSION:
        raise ValueError("this is not a state that torch.tgd.get_rng_state() has given")
    _, _state.seed, _state.draws = _STATE.unpack(data)
