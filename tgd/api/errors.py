"""What goes wrong with a request, in the shape and with the status that OpenAI's clients expect."""

from __future__ import annotations

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from tgd.models.serving.service import Busy, Unavailable
from tgd.runtime.errors import FormatError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


EXPECTED = (Refusal, HTTPException, Busy, Unavailable, ValueError, FormatError)


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.detail, error.status_code)
        case Busy():
            return Refusal(str(error), 429, code="queue_full")
        case Unavailable():
            return Refusal(str(error), 503, code="model_unavailable")
        case ValueError() | FormatError():
            return Refusal(str(error))
    return Refusal(f"the server failed with {type(error).__name__}", 500)
