"""Every failure as a status and an error body in OpenAI's form."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from cosyvoice.errors import BusyError, InputError

logger = logging.getLogger(__name__)

REQUEST_ID_HEADER = "x-request-id"
request_id: ContextVar[str] = ContextVar("request_id", default="")

_RETRY_AFTER = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY_AFTER, 503: _RETRY_AFTER}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_MESSAGE_CHARS = 1000  # a message may quote the request
_FIELD_TYPES = {"message": "string", "type": "string", "param": ["string", "null"], "code": ["string", "null"]}
_FIELDS_SCHEMA = {
    "required": [*_FIELD_TYPES],
    "properties": {key: {"type": kind} for key, kind in _FIELD_TYPES.items()},
}
ERROR_SCHEMA = {"type": "object", "required": ["error"], "properties": {"error": {"type": "object", **_FIELDS_SCHEMA}}}


class Problem(HTTPException):
    """An HTTPException, since FastAPI turns anything else that is raised while it reads a body into a plain 400."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message[:_MAX_MESSAGE_CHARS], _HEADERS.get(status))
        self.param, self.code = param, code

    def fields(self) -> dict[str, str | None]:
        kind = "server_error" if self.status_code >= 500 else _TYPES.get(self.status_code, "invalid_request_error")
        return {"message": self.detail, "type": kind, "param": self.param, "code": self.code}

    def response(self) -> Response:
        # Escaped to ASCII, because a quoted request may hold a lone surrogate.
        return Response(json.dumps({"error": self.fields()}), self.status_code, self.headers, "application/json")


def shutting_down() -> Problem:
    return Problem(503, "The server is shutting down.", code="shutting_down")


def invalid_fields(errors: Sequence[Mapping[str, Any]]) -> Problem:
    """The first of pydantic's errors, whose location starts with the part of the request or the message's type."""
    error = errors[0]
    field = next((name for name in error["loc"][1:2] if isinstance(name, str)), None)
    if field is None:
        return Problem(400, f"The request must be a JSON object, sent as JSON. {error['msg']}.", code="invalid_body")
    return Problem(400, f"{field}: {error['msg'].removeprefix('Value error, ')}.", param=field, code="invalid_value")


def from_error(error: Exception, *, engine_ready: bool, private: Mapping[str, str], param: str | None) -> Problem:
    """`private` maps each of the server's folders to what a client is told in its place."""
    if isinstance(error, Problem):
        return error
    if isinstance(error, BusyError):
        return Problem(429, "The queue is full. Try again shortly.", code="queue_full")
    if isinstance(error, InputError) and not isinstance(error.__cause__, OSError):  # a disk's fault is the server's
        message = str(error)
        for folder in sorted(private, key=len, reverse=True):
            message = message.replace(folder, private[folder])
        return Problem(400, message, param=param, code="invalid_value")
    logger.error("A request failed. Its id is %s.", request_id.get(), exc_info=error)
    if engine_ready:
        return Problem(500, "The request failed. The server's log has the reason.", code="internal_error")
    return Problem(503, "The engine has stopped. The server's log has the reason.", code="engine_stopped")
