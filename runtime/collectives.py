"""A collective, and the rounds of messages that it takes. Each host works out its own from its rank.

The data is cut into a block for each host. A reduce-scatter leaves each block's total on its own host, an all-gather is
the same rounds backwards, and an all-reduce is one after the other. So each total is made in one place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

Name: TypeAlias = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all"]
Combiner: TypeAlias = Literal["add", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or"]  # NumPy's names
# Direct is one round, in which each host sends to every other. An all-reduce can be, and an all-to-all always is.
Algorithm: TypeAlias = Literal["direct", "tree", "ring"]
# The delay and the rate of the worst link between ranks that are so far apart. A delay includes one message's handling.
WorstLink: TypeAlias = Callable[[int], tuple[float, float]]

_MAX_MESH = 8  # hosts that may all send to each other at once
_MESSAGE = 50e-6  # seconds that an engine spends on each further one, whatever its size
_MEMORY_RATE = 5e9  # bytes a second, of a copy or a sum


class Collective(Struct, frozen=True, array_like=True):
    name: Name
    combiner: Combiner
    dtype: str
    blocks: tuple[int, ...] = ()  # the elements of each, unless they are even, as in an all-reduce and an all-to-all


class Round(NamedTuple):
    """A host sends to the one that is `distance` after it, and hears from the one as far before it.

    Blocks are counted from the host's own.
    """

    distance: int
    sent: range
    received: range
    combines: bool  # what it receives with what it has, rather than taking it as it is


@functools.lru_cache(maxsize=64)
def rounds(name: Name, algorithm: Algorithm, count: int) -> tuple[Round, ...]:
    """For a ring or a tree of `count` hosts."""
    scatter = tuple(_ring(count) if algorithm == "ring" else _tree(count))
    gather = tuple(Round(-each.distance, each.received, each.sent, False) for each in reversed(scatter))
    return {"reduce_scatter": scatter, "all_gather": gather, "all_reduce": scatter + gather}[name]


def _ring(count: int) -> Iterator[Round]:
    for block in range(count - 1, 0, -1):
        yield Round(1, range(block, block + 1), range(block - 1, block), True)


def _tree(count: int) -> Iterator[Round]:
    """Each round hands on half of the blocks that are left. It moves as few bytes as a ring, for any count."""
    while count > 1:
        half = -(-count // 2)
        yield Round(half, range(half, count), range(count - half), True)
        count = half


def distances(algorithm: Algorithm, count: int) -> set[int]:
    """How far apart the ranks are of hosts that talk to each other."""
    if algorithm == "direct":
        return set(range(1, count))
    return {each.distance for each in rounds("reduce_scatter", algorithm, count)}


def message_sizes(name: Name, algorithm: Algorithm, size: float, count: int) -> list[float]:
    """Of what one host sends, for `size` bytes in all."""
    if algorithm == "direct":
        return [size / count if name == "all_to_all" else size] * (count - 1)
    return [size * len(each.sent) / count for each in rounds(name, algorithm, count)]


def fastest(name: Name, size: float, count: int, link: WorstLink) -> Algorithm:
    """For `size` bytes in all."""
    if name == "all_to_all":
        return "direct"
    choices: list[Algorithm] = ["ring", "tree"]
    if name == "all_reduce" and count <= _MAX_MESH:
        choices.append("direct")
    return min(choices, key=lambda algorithm: seconds(name, algorithm, size, count, link))


def seconds(name: Name, algorithm: Algorithm, size: float, count: int, link: WorstLink) -> float:
    messages = message_sizes(name, algorithm, size, count)
    if algorithm == "direct":
        delays, rates = zip(*map(link, range(1, count)))
        sending = (len(messages) - 1) * _MESSAGE + sum(messages) / min(rates)
        return float(max(delays) + sending + count * size / _MEMORY_RATE)
    total = 0.0
    for (distance, sent, _, _), message in zip(rounds(name, algorithm, count), messages):
        delay, rate = link(abs(distance))
        total += delay + message / rate + message / _MEMORY_RATE * (len(sent) > 1)
    return total
