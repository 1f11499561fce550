"""The probe process: picks devices, and for each the best back end that passes its self-test.

A broken driver can abort its process, so this is not done in the supervisor. The probe reports each attempt before it
makes it, which tells the supervisor whom to blame. A driver is loaded only if it might be needed.
"""

from __future__ import annotations

import functools
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from tgd.runtime import backends
from tgd.runtime.backends.discovery import Found, Request, Trying
from tgd.runtime.backends.offers import Offer
from tgd.runtime.errors import CacheError, Error
from tgd.runtime.processes import claim_stdout, line

T = TypeVar("T")


class _Search:
    def __init__(self, request: Request, announce: Callable[[Trying], None]) -> None:
        self._request = request
        self._announce = announce
        self._names = tuple(backends.KINDS) if request.backend == "auto" else (request.backend,)
        self._listed = functools.cache(self._list)
        self._best = functools.cache(self._find_best)
        self._problems: list[str] = []
        self._advice: dict[str, str] = {}  # by back end

    def run(self) -> Found:
        request = self._request
        counts: dict[tuple[str, str], int] = {}  # of each kind and hardware: how many devices it is offered as
        for word, count in Counter(request.devices or ([] if request.cpu_devices else ["gpu"])).items():
            picked = [device for device in self._picked(word) if self._best(*device)]
            if not picked and request.devices:
                choices = ", ".join(f"{number}: {offer.info.name}" for number, offer in enumerate(self._numbered()))
                refusal = f"--devices {word!r} picks no working device (listed here: {choices or 'none'})"
                return Found([], [refusal, *self._problems])
            counts |= dict.fromkeys(picked, count)
        if request.cpu_devices or not counts:
            counts["cpu", "cpu"] = request.cpu_devices or 1
        offers = []
        for device, count in counts.items():
            if offer := self._best(*device):
                offers += [offer.limited_to(offer.info.memory_total // count)] * count
        if offers:
            return Found(offers, self._problems)
        return Found([], self._problems or ["no driver lists one"], list(self._advice.values()))

    def _picked(self, word: str) -> list[tuple[str, str]]:
        if word == "cpu":
            return [("cpu", "cpu")]
        if word == "gpu":
            offers = list(self._of_kind("gpu"))
        elif word.isdecimal():
            offers = self._numbered()[int(word) : int(word) + 1]
        else:
            offers = [offer for offer in self._numbered() if word.lower() in offer.info.name.lower()]
        return list(dict.fromkeys((offer.info.kind, offer.hardware) for offer in offers))

    def _numbered(self) -> list[Offer]:
        """The most general back end's come first, so that a new back end changes no device's number."""
        return [offer for name in reversed(self._names) for offer in self._listed(name)]

    def _of_kind(self, kind: str) -> Iterator[Offer]:
        for name in self._names:
            if kind in backends.KINDS[name]:
                yield from (offer for offer in self._listed(name) if offer.info.kind == kind)

    def _list(self, name: str) -> list[Offer]:
        def discover() -> list[Offer]:
            backend = backends.load(name)
            self._advice[name] = backend.ADVICE
            return backend.discover()

        return self._attempt(f"the {name} back end", discover) or []

    def _find_best(self, kind: str, hardware: str) -> Offer | None:
        """The first that works in full, or else the first that works at all."""
        best = None
        for offer in self._of_kind(kind):
            if offer.hardware == hardware:
                test = functools.partial(backends.load(offer.info.backend).self_test, offer)
                number = self._listed(offer.info.backend).index(offer)
                tested = self._attempt(f"{offer.info.name} ({offer.info.driver}, device {number})", test)
                if tested and not tested.caveat:
                    return tested
                best = best or tested
        return best

    def _attempt(self, subject: str, work: Callable[[], T]) -> T | None:
        if subject in self._request.crashed:
            self._problems.append(f"{subject} crashed: {self._request.crashed[subject]}")
            return None
        self._announce(Trying(subject))
        try:
            return work()
        except CacheError:
            raise  # the device is not at fault, and a slower back end would only hide the cause
        except Error as error:
            self._problems.append(f"{subject} {' '.join(str(error).splitlines()[:2])}")
            return None


def main() -> None:
    output = claim_stdout()

    def report(message: Trying | Found) -> None:
        os.write(output, line(message))

    try:
        report(_Search(msgspec.json.decode(sys.stdin.buffer.read(), type=Request), report).run())
    except CacheError as error:
        report(Found([], [str(error)]))
    os._exit(0)  # drivers are slow to unload


if __name__ == "__main__":
    main()
