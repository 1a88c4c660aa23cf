"""Blocking and asyncio clients for the gateway's HTTP routes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from rankline_contract.errors import ServingError

from .messages import (
    ApiError,
    Event,
    Id,
    Recommendations,
    Time,
    list_body,
    parse_recommendations,
    rank_body,
)
from .urls import DEFAULT_URL, split_http_url


class Client:
    """Calls a gateway over kept-alive connections. Threads may share one client.

    Calls raise `ApiError` when the gateway refuses, and `ServingError` when it does not answer
    within `timeout` seconds.
    """

    def __init__(self, url: str = DEFAULT_URL, *, timeout: float | None = 10.0) -> None:
        self._http = httpx.Client(base_url=split_http_url(url).geturl(), timeout=timeout)

    def recommend(
        self,
        user_id: Id | None = None,
        *,
        history: Iterable[Id | Event] | None = None,
        k: int = 10,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        time: Time | None = None,
    ) -> Recommendations:
        """Retrieve, then rank. `history` is oldest first and replaces the user's stored one."""
        body = list_body(user_id, history, k, exclude, exclude_seen, time)
        return self._post("/v1/recommend", body)

    def retrieve(
        self,
        user_id: Id | None = None,
        *,
        history: Iterable[Id | Event] | None = None,
        k: int = 10,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        time: Time | None = None,
    ) -> Recommendations:
        """Like `recommend`, with the first stage only."""
        body = list_body(user_id, history, k, exclude, exclude_seen, time)
        return self._post("/v1/retrieve", body)

    def rank(
        self,
        candidates: Iterable[Id],
        *,
        user_id: Id | None = None,
        history: Iterable[Id | Event] | None = None,
        time: Time | None = None,
    ) -> Recommendations:
        """Order `candidates`. Unknown ones come last, with no score."""
        return self._post("/v1/rank", rank_body(candidates, user_id, history, time))

    def ready(self) -> bool:
        """Whether the gateway is up and has a release loaded."""
        try:
            return self._http.get("/health/ready").is_success
        except httpx.RequestError:
            return False

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, route: str, body: dict[str, Any]) -> Recommendations:
        with _reaching(self._http.base_url):
            return _read(self._http.post(route, json=body))


class AsyncClient:
    """`Client` for asyncio. Tasks on one event loop may share it."""

    def __init__(self, url: str = DEFAULT_URL, *, timeout: float | None = 10.0) -> None:
        self._http = httpx.AsyncClient(base_url=split_http_url(url).geturl(), timeout=timeout)

    async def recommend(
        self,
        user_id: Id | None = None,
        *,
        history: Iterable[Id | Event] | None = None,
        k: int = 10,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        time: Time | None = None,
    ) -> Recommendations:
        """Retrieve, then rank. `history` is oldest first and replaces the user's stored one."""
        body = list_body(user_id, history, k, exclude, exclude_seen, time)
        return await self._post("/v1/recommend", body)

    async def retrieve(
        self,
        user_id: Id | None = None,
        *,
        history: Iterable[Id | Event] | None = None,
        k: int = 10,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        time: Time | None = None,
    ) -> Recommendations:
        """Like `recommend`, with the first stage only."""
        body = list_body(user_id, history, k, exclude, exclude_seen, time)
        return await self._post("/v1/retrieve", body)

    async def rank(
        self,
        candidates: Iterable[Id],
        *,
        user_id: Id | None = None,
        history: Iterable[Id | Event] | None = None,
        time: Time | None = None,
    ) -> Recommendations:
        """Order `candidates`. Unknown ones come last, with no score."""
        return await self._post("/v1/rank", rank_body(candidates, user_id, history, time))

    async def ready(self) -> bool:
        """Whether the gateway is up and has a release loaded."""
        try:
            return (await self._http.get("/health/ready")).is_success
        except httpx.RequestError:
            return False

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _post(self, route: str, body: dict[str, Any]) -> Recommendations:
        with _reaching(self._http.base_url):
            return _read(await self._http.post(route, json=body))


@contextmanager
def _reaching(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        raise ServingError(
            f"{_shown(url)} did not answer in time. Check its load, or raise `timeout`."
        ) from error
    except httpx.RequestError as error:
        raise ServingError(
            f"Cannot reach {_shown(url)} ({str(error) or type(error).__name__}). "
            "Check the address, and that `rankline serve` is running."
        ) from error


def _read(response: httpx.Response) -> Recommendations:
    if not response.is_success:
        raise _problem(response)
    try:
        return parse_recommendations(response.json())
    except (ValueError, KeyError, TypeError) as error:
        raise ServingError(
            f"{_shown(response.url)} did not answer with a list of items. "
            "Check that the address is a Rankline gateway's."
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
