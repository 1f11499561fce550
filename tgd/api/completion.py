"""The choices of one request while the service makes them. It carries their tokens over to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

from tgd.api.answers import Delta
from tgd.api.prompts import Choice
from tgd.models.serving.requests import Token
from tgd.models.serving.service import Job, Service


class Completion:
    """Tokens are taken as they come, whether or not the client reads them. So a slow one holds nobody up."""

    def __init__(self, service: Service, choices: Sequence[Choice]) -> None:
        self.choices = choices
        self.has_begun = asyncio.Event()  # the first token has come, or an error has
        self.error: Exception | None = None
        self._news: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()
        self._jobs: list[Job] = []
        self._loop = asyncio.get_running_loop()
        try:
            for index, choice in enumerate(choices):
                self._jobs.append(service.submit(choice.request, functools.partial(self._pass_on, index)))
        except Exception as error:
            self.end(error)
            raise

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Each with the number of its choice."""
        left = len(self.choices)
        while left:
            if isinstance(news := await self._news.get(), Exception):
                raise news
            left -= news[1].finish_reason is not None
            yield news

    def usage(self, choices_per_prompt: int) -> dict[str, Any]:
        prompt = sum(len(choice.request.prompt) for choice in self.choices[::choices_per_prompt])
        cached = sum(job.cached_tokens for job in self._jobs[::choices_per_prompt])
        made = sum(choice.answer.length for choice in self.choices)
        counts = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def end(self, error: Exception) -> None:
        """Frees the places of the choices that are still open. A reader gets the error after what came before it."""
        for job in self._jobs:
            job.cancel()
        self.error = self.error or error
        self._news.put_nowait(error)
        self.has_begun.set()

    def _pass_on(self, index: int, news: Token | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is left to hear it
            self._loop.call_soon_threadsafe(self._hear, index, news)

    def _hear(self, index: int, news: Token | Exception) -> None:
        if self.error or (answer := self.choices[index].answer).is_over:
            return
        if isinstance(news, Exception):
            self.end(news)
            return
        self.has_begun.set()
        if any(delta := answer.add(news)):
            self._news.put_nowait((index, delta))
        if answer.is_over:
            self._jobs[index].cancel()
