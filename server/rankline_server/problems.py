"""Every error as RFC 9457 problem details."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from http import HTTPStatus

import orjson
from fastapi import FastAPI, Request
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from rankline_contract.errors import RanklineError, RequestError, ServingError

from .schemas import explain

_log = logging.getLogger("uvicorn.error")


def problem_for(error: Exception) -> Response:
    if isinstance(error, ValidationError):
        return _problem(400 if error.errors()[0]["type"] == "json_invalid" else 422, explain(error))
    if isinstance(error, RequestError):
        return _problem(422, str(error))
    if isinstance(error, ServingError):
        return _problem(503, str(error), {"retry-after": "1"})
    if isinstance(error, HTTPException):
        return _problem(error.status_code, error.detail, error.headers)
    _log.error("A request failed", exc_info=error)
    return _problem(500, "The gateway failed on this request. Its log has the cause.")


def answer_with_problems(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return problem_for(error)

    for kind in (HTTPException, RanklineError):
        app.add_exception_handler(kind, handle)


def _problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    title = HTTPStatus(status).phrase
    content = {"type": "about:blank", "title": title, "status": status, "detail": detail}
    return Response(orjson.dumps(content), status, headers, "application/problem+json")
