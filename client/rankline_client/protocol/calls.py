"""What both clients do around a call: retries, errors and reading the reply."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from operator import itemgetter
from time import monotonic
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
_FIRST_WRITE_PAUSE, _FIRST_READ_PAUSE, _LONGEST_PAUSE = 0.5, 0.05, 8.0
_EVENTS = "/v1/events"


@dataclass(frozen=True)
class RouteCall(Generic[Result]):
    method: str
    path: str
    reply_type: Callable[..., Result]
    """A class of `messages`, or a function of the reply's JSON."""
    body: dict[str, Any] | None = None

    @property
    def writes(self) -> bool:
        return self.method in ("PUT", "DELETE") or self.path == _EVENTS

    def read(self, response: httpx.Response) -> Result:
        if not response.is_success:
            raise _problem(response)
        try:
            kind, reply = self.reply_type, response.json()
            return parse_reply(kind, reply) if is_dataclass(kind) else kind(reply)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ServingError(
                f"{_shown(response.url)} did not give the reply of that route. "
                "Check that the address is a Rankline gateway's."
            ) from error


def listing(name: str, body: dict[str, Any], item_id: str | None) -> RouteCall[Recommendations]:
    path = f"/v1/{name}" if item_id is None else f"/v1/items/{in_path(item_id)}/{name}"
    if item_id is None and name != "trending":
        return RouteCall("POST", path, Recommendations, body)
    query = {
        field: part
        if isinstance(part, list | str) and field not in ("boost", "pin")
        else json.dumps(part)
        for field, part in body.items()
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
        yield RouteCall("POST", _EVENTS, EventsStored, {"events": [e for _, e in posted]})


def check_retries(retries: int) -> int:
    if not isinstance(retries, int) or retries < 0:
        raise ConfigError(f"retries must be a whole number from 0, not {retries!r}.")
    return retries


class Tries:
    """Every call is safe to repeat. Someone waits for a read, so its tries share one timeout."""

    def __init__(self, call: RouteCall[Any], retries: int, timeout: float | None) -> None:
        self.timeout, self._left = timeout, retries
        self._pause = _FIRST_WRITE_PAUSE if call.writes else _FIRST_READ_PAUSE
        self._ends = math.inf if call.writes or timeout is None else monotonic() + timeout

    def pause_after(self, error: ApiError | ServingError) -> float:
        """The seconds before the next try. They vary, so that clients do not all return at once."""
        if isinstance(error, ApiError):
            may_pass = error.status in _PASSING_STATUSES
        else:
            may_pass = isinstance(error.__cause__, httpx.TransportError)
        pause = self._pause * random.uniform(0.5, 1)
        seconds_left = self._ends - monotonic() - pause
        if not (may_pass and self._left and seconds_left > 0):
            raise error
        self._left, self._pause = self._left - 1, min(2 * self._pause, _LONGEST_PAUSE)
        self.timeout = self.timeout and min(self.timeout, seconds_left)
        return pause


def placement(method: str, name: str, body: dict[str, Any] | None = None) -> RouteCall[Any]:
    return RouteCall(method, f"/v1/placements/{in_path(name)}", itemgetter("fields"), body)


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
