"""Every error as RFC 9457 problem details."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

import orjson
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from rankline_contract.errors import RequestError, ServingError

from .bodies import explain

MEDIA_TYPE = "application/problem+json"
RETRY_SOON = {"retry-after": "1"}
_LONGEST_DETAIL = 4_000


class Failure(NamedTuple):
    status: int
    detail: str
    headers: Mapping[str, str] | None = None

    def content(self, request_id: str = "") -> bytes:
        # A detail may quote the request, with whatever that held.
        detail = self.detail[:_LONGEST_DETAIL].encode(errors="backslashreplace").decode()
        title = HTTPStatus(self.status).phrase
        problem = {"type": "about:blank", "title": title, "status": self.status, "detail": detail}
        return orjson.dumps(problem | {"request_id": request_id} if request_id else problem)


def failure_of(error: Exception) -> Failure:
    if isinstance(error, ServingError):
        return Failure(503, str(error), RETRY_SOON)
    if isinstance(error, ValidationError):
        is_json = error.error_count() > 1 or error.errors()[0]["type"] != "json_invalid"
        return Failure(422 if is_json else 400, explain(error))
    if isinstance(error, RequestError):
        return Failure(422, str(error))
    if isinstance(error, HTTPException):
        return Failure(error.status_code, error.detail, error.headers)
    return Failure(500, "The gateway failed on this request. Its log has the cause.")
