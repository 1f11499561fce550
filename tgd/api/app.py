"""The routes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from tgd.api.completion import Completion
from tgd.api.errors import EXPECTED, Refusal, as_refusal
from tgd.api.guards import Access, Guard
from tgd.api.metrics import Metrics
from tgd.api.prompts import Choice, Prompts
from tgd.api.replies import ChatReply, Reply, TextReply
from tgd.api.schema import Body, ChatBody, TextBody, parse
from tgd.models.serving.service import Service
from tgd.models.text.tokenizer import Tokenizer

MAX_BODY = 16 << 20
_BODY_SECONDS = 60
_GONE = 499  # for a client that has hung up, and will never read it
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_Body = TypeVar("_Body", bound=Body)


def make_app(service: Service, tokenizer: Tokenizer, names: Sequence[str], access: Access) -> Starlette:
    """The model answers to all the `names`, and is listed by the first."""
    api = _Api(service, tokenizer, names)
    routes = [
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/completions", api.text, methods=["POST"]),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/health", api.health),
        Route("/metrics", api.metrics),
    ]
    cors = Middleware(CORSMiddleware, list(access.origins), ["GET", "POST"], ["*"], allow_private_network=True)
    middleware = [*([cors] if access.origins else ()), Middleware(Guard, access)]
    handlers = dict.fromkeys((*EXPECTED, Exception), api.refuse)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


class _Api:
    def __init__(self, service: Service, tokenizer: Tokenizer, names: Sequence[str]) -> None:
        self._service, self._names, self._created = service, names, int(time.time())
        self._prompts, self._metrics = Prompts(service, tokenizer), Metrics(service)
        self._tasks: set[asyncio.Task[None]] = set()

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, ChatBody, self._prompts.of_chat, ChatReply)

    async def text(self, request: Request) -> Response:
        return await self._complete(request, TextBody, self._prompts.of_text, TextReply)

    async def models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._listing()]})

    async def model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return JSONResponse(self._listing())

    async def health(self, request: Request) -> Response:
        """It needs no key, so it does not name the hosts."""
        status = self._service.status()
        state = "unavailable" if status.problem else "recovering" if status.is_recovering else "ok"
        return JSONResponse({"status": state}, 503 if status.problem else 200)

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, error: Exception) -> Response:
        refusal = as_refusal(error)
        self._metrics.refusals.labels(refusal.status).inc()
        return refusal.response()

    async def _complete(
        self, request: Request, kind: type[_Body], choices_of: Callable[[_Body], list[Choice]], form: type[Reply]
    ) -> Response:
        body, started = parse(await _read(request), kind), time.monotonic()
        self._check_name(body.model or self._names[0])
        completion = Completion(self._service, await run_in_threadpool(choices_of, body))
        self._spawn(_end_with_the_connection(request, completion))
        self._spawn(self._time_first_token(completion, started))
        reply = form(self._names[0], body, completion, self._prompts.spelling)
        if not body.stream:
            return Response(await reply.whole(), media_type="application/json")
        if self._service.status().is_recovering:  # the status is not known yet
            await completion.has_begun.wait()
            if completion.error:
                raise completion.error
        return StreamingResponse(reply.events(), headers=_STREAM_HEADERS, media_type="text/event-stream")

    async def _time_first_token(self, completion: Completion, started: float) -> None:
        await completion.has_begun.wait()
        if any(choice.answer.length for choice in completion.choices):
            self._metrics.first_token.observe(time.monotonic() - started)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _listing(self) -> dict[str, Any]:
        listing = {"id": self._names[0], "object": "model", "created": self._created, "owned_by": "tgd"}
        return listing | {"max_model_len": self._service.context}

    def _check_name(self, name: str) -> None:
        if name not in self._names:
            message = f"there is no model {name!r:.200} here: this server has {self._names[0]!r}"
            raise Refusal(message, 404, "model", "model_not_found")


async def _read(request: Request) -> bytes:
    too_large = Refusal(f"the body of a request has at most {MAX_BODY >> 20} MiB", 413, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > MAX_BODY:
                    raise too_large
    except TimeoutError:
        raise Refusal(f"the body did not arrive within {_BODY_SECONDS} seconds", 408) from None
    except ClientDisconnect:
        raise Refusal("the client has hung up", _GONE) from None
    return bytes(data)


async def _end_with_the_connection(request: Request, completion: Completion) -> None:
    """The server also reports a disconnection once the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    completion.end(Refusal("the client has hung up", _GONE))
