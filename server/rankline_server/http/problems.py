"""Every error as RFC 9457 problem details."""

from __future__ import annotations

from http import HTTPStatus

import orjson
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from rankline_contract.errors import RequestError, ServingError

from .bodies import explain

MEDIA_TYPE = "application/problem+json"
RETRY_SOON = {"retry-after": "1"}
_LONGEST_DETAIL = 4_000


def as_http(error: Exception) -> HTTPException:
    if isinstance(error, ServingError):
        return HTTPException(503, str(error), RETRY_SOON)
    if isinstance(error, ValidationError):
        is_json = error.error_count() > 1 or error.errors()[0]["type"] != "json_invalid"
        return HTTPException(422 if is_json else 400, explain(error))
    if isinstance(error, RequestError):
        return HTTPException(422, str(error))
    if isinstance(error, HTTPException):
        return error
    return HTTPException(500, "The gateway failed on this request. Its log has the cause.")


def problem_reply(error: HTTPException, request_id: str = "") -> Response:
    # A detail may quote the request, with whatever that held.
    detail = error.detail[:_LONGEST_DETAIL].encode(errors="backslashreplace").decode()
    status = HTTPStatus(error.status_code)
    problem = {"type": "about:blank", "title": status.phrase, "status": status, "detail": detail}
    content = orjson.dumps(problem | {"request_id": request_id} if request_id else problem)
    return Response(content, status.value, error.headers, MEDIA_TYPE)
