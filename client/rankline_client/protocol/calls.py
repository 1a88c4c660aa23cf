"""What both clients do around a call: retries, errors and reading the reply."""

from __future__ import annotations

import json
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

import httpx

from rankline_contract.errors import ConfigError, RequestError, ServingError

from .event_ids import IN_DOUBT
from .messages import (
    ApiError,
    Event,
    EventsStored,
    Id,
    Recommendations,
    as_id,
    parse_reply,
    posted_events,
)
from .urls import split_http_url

Result = TypeVar("Result")

_PASSING_STATUSES = (408, 429, 502, 503, 504)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 8.0


@dataclass(frozen=True)
class RouteCall(Generic[Result]):
    method: str
    path: str
    reply_type: type[Result]
    body: dict[str, Any] | None = None

    def read(self, response: httpx.Response) -> Result:
        if not response.is_success:
            raise _problem(response)
        try:
            return parse_reply(self.reply_type, response.json())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ServingError(
                f"{_shown(response.url)} did not give the reply of that route. "
                "Check that the address is a Rankline gateway's."
            ) from error


def similar(item_id: Id, body: dict[str, Any]) -> RouteCall[Recommendations]:
    return listing(f"/v1/items/{in_path(item_id)}/similar", body)


def listing(path: str, body: dict[str, Any]) -> RouteCall[Recommendations]:
    query = {
        name: part if isinstance(part, list | str) else json.dumps(part)
        for name, part in body.items()
    }
    return RouteCall("GET", f"{path}?{urlencode(query, doseq=True)}", Recommendations)


@contextmanager
def adding_events(url: httpx.URL, events: Iterable[Event]) -> Iterator[RouteCall[EventsStored]]:
    """A call in which every event has an id, so that it is safe to repeat."""
    posted = posted_events(events)
    unnamed = [(source, event) for source, event in posted if "event_id" not in event]
    address = str(url)
    contents = [(source, (address, repr(event))) for source, event in unnamed]
    with IN_DOUBT.sending(contents) as ids:
        for (_, event), id_ in zip(unnamed, ids, strict=True):
            event["event_id"] = id_
        yield RouteCall("POST", "/v1/events", EventsStored, {"events": [e for _, e in posted]})


def check_retries(retries: int) -> int:
    if not isinstance(retries, int) or retries < 0:
        raise ConfigError(f"retries must be a whole number from 0, not {retries!r}.")
    return retries


def pauses(retries: int) -> Iterator[float]:
    """The seconds before each retry. They vary, so that clients do not all come back at once."""
    pause = _FIRST_PAUSE
    for _ in range(retries):
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, _LONGEST_PAUSE)


@contextmanager
def unless_passing() -> Iterator[None]:
    """Swallow a failure that another try may not meet."""
    try:
        yield
    except ApiError as error:
        if error.status not in _PASSING_STATUSES:
            raise
    except ServingError as error:
        if not isinstance(error.__cause__, httpx.TransportError):
            raise


def http_settings(url: str, timeout: float | None, api_key: str | None) -> dict[str, Any]:
    headers = {}
    if api_key:
        if not (api_key.isascii() and api_key.isprintable()) or " " in api_key:
            raise ConfigError("An API key is printable ASCII. Look for a space or a line end.")
        # Not `Authorization`, which may hold a proxy's password.
        headers["x-api-key"] = api_key
    return {"base_url": split_http_url(url).geturl(), "timeout": timeout, "headers": headers}


def in_path(value: Id) -> str:
    if not (text := as_id(value)):
        raise RequestError("An id cannot be empty.")
    # A segment of dots would be read as a step in the path.
    return quote(text, safe="", errors="surrogatepass").replace(".", "%2E")


@contextmanager
def reaching(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        raise RequestError(f"A string is not valid Unicode: {error.reason}.") from None
    except httpx.TimeoutException as error:
        raise ServingError(
            f"{_shown(url)} did not answer in time. Check its load, or raise `timeout`."
        ) from error
    except httpx.RequestError as error:
        raise ServingError(
            f"Cannot reach {_shown(url)} ({str(error) or type(error).__name__}). "
            "Check the address, and that `rankline serve` is running."
        ) from error


def _problem(response: httpx.Response) -> ApiError:
    try:
        problem = response.json()
    except ValueError:
        problem = None
    if not isinstance(problem, dict):
        # A proxy in front of the gateway answers in its own format.
        problem = {"detail": response.text[:200].strip()}
    return ApiError(
        response.status_code,
        str(problem.get("title") or response.reason_phrase),
        str(problem.get("detail") or ""),
    )


def _shown(url: httpx.URL) -> httpx.URL:
    """Messages end up in logs, so leave out any password."""
    return url.copy_with(userinfo=b"")
