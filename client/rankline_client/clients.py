"""Blocking and asyncio clients for the gateway's HTTP routes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from functools import wraps
from time import sleep
from typing import Any, Concatenate, ParamSpec, cast

import httpx

from .protocol import calls, messages
from .protocol.calls import Result, RouteCall
from .protocol.messages import (
    Attributes,
    Event,
    EventsStored,
    Filter,
    Id,
    ItemChange,
    ItemsChanged,
    Recommendations,
    Scores,
    Time,
    UserErased,
)
from .protocol.urls import DEFAULT_URL

Arguments = ParamSpec("Arguments")


class Client:
    """Calls a gateway over kept-alive connections. Threads may share one client.

    Calls raise `ApiError` when the gateway refuses, and `ServingError` when it does not answer
    within `timeout` seconds. The user's id, or else the session's, decides which variant answers,
    unless `variant` names one. `add_events` alone is tried again, up to `retries` times.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float | None = 10.0,
        api_key: str | None = None,
        retries: int = 2,
    ) -> None:
        self._retries = calls.check_retries(retries)
        self._http = httpx.Client(**calls.http_settings(url, timeout, api_key))

    def recommend(
        self,
        user_id: Id | None = None,
        *,
        session_id: Id | None = None,
        history: Iterable[Id | Event] | None = None,
        k: int = 10,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        filter: Filter | None = None,
        attributes: Attributes = False,
        time: Time | None = None,
        variant: str | None = None,
    ) -> Recommendations:
        """Retrieve, then rank. `history` is oldest first and replaces the user's stored one."""
        body = messages.list_body(
            user_id,
            history,
            k,
            exclude,
            exclude_seen,
            time,
            filter,
            attributes,
            session_id,
            variant,
        )
        return self._make(RouteCall("POST", "/v1/recommend", Recommendations, body))

    def retrieve(
        self,
        user_id: Id | None = None,
        *,
        session_id: Id | None = None,
        history: Iterable[Id | Event] | None = None,
        k: int = 10,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        filter: Filter | None = None,
        attributes: Attributes = False,
        time: Time | None = None,
        variant: str | None = None,
    ) -> Recommendations:
        """Like `recommend`, with the first stage only."""
        body = messages.list_body(
            user_id,
            history,
            k,
            exclude,
            exclude_seen,
            time,
            filter,
            attributes,
            session_id,
            variant,
        )
        return self._make(RouteCall("POST", "/v1/retrieve", Recommendations, body))

    def rank(
        self,
        candidates: Iterable[Id],
        *,
        user_id: Id | None = None,
        session_id: Id | None = None,
        history: Iterable[Id | Event] | None = None,
        exclude: Iterable[Id] = (),
        exclude_seen: bool | None = None,
        filter: Filter | None = None,
        attributes: Attributes = False,
        time: Time | None = None,
        variant: str | None = None,
    ) -> Recommendations:
        """Order the eligible `candidates`. Unknown ones come last, with no score."""
        rules = exclude, exclude_seen, filter, attributes
        body = messages.rank_body(candidates, user_id, history, time, *rules, session_id, variant)
        return self._make(RouteCall("POST", "/v1/rank", Recommendations, body))

    def similar(
        self,
        item_id: Id,
        *,
        k: int = 10,
        exclude: Iterable[Id] = (),
        filter: Filter | None = None,
        attributes: Attributes = False,
        user_id: Id | None = None,
        session_id: Id | None = None,
        variant: str | None = None,
    ) -> Recommendations:
        """The items most like this one. An unknown item is an `ApiError` with status 404."""
        body = messages.similar_body(k, exclude, filter, attributes)
        body |= messages.who(user_id, session_id, variant)
        return self._make(calls.similar(item_id, body))

    def trending(
        self,
        *,
        k: int = 10,
        exclude: Iterable[Id] = (),
        filter: Filter | None = None,
        attributes: Attributes = False,
        time: Time | None = None,
        user_id: Id | None = None,
        session_id: Id | None = None,
        variant: str | None = None,
    ) -> Recommendations:
        """The items with the most visitors lately."""
        rules = exclude, None, time, filter, attributes
        body = messages.list_body(user_id, None, k, *rules, session_id, variant)
        return self._make(calls.listing("/v1/trending", body))

    def score(
        self,
        rows: Iterable[Mapping[str, Any]],
        *,
        user_id: Id | None = None,
        session_id: Id | None = None,
        variant: str | None = None,
    ) -> Scores:
        """A click model's probabilities for rows of raw values. None and NaN are missing."""
        body = messages.score_body(rows) | messages.who(user_id, session_id, variant)
        return self._make(RouteCall("POST", "/v1/score", Scores, body))

    def add_events(self, events: Iterable[Event]) -> EventsStored:
        """Store all or none. Each needs a `user_id` or a `session_id`."""
        with calls.adding_events(self._http.base_url, events) as call:
            for pause in calls.pauses(self._retries):
                with calls.unless_passing():
                    return self._make(call)
                sleep(pause)
            return self._make(call)

    def change_items(self, changes: Iterable[ItemChange]) -> ItemsChanged:
        """Set attributes and availability, for this release and later ones."""
        return self._make(RouteCall("PUT", "/v1/items", ItemsChanged, messages.items_body(changes)))

    def erase_user(self, user_id: Id) -> UserErased:
        """Remove the user from the store and from every release's histories."""
        return self._make(RouteCall("DELETE", f"/v1/users/{calls.in_path(user_id)}", UserErased))

    def releases(self) -> dict[str, Any]:
        """The JSON of `/v1/releases`: `serving`, `live`, `releases`, `variants` and more."""
        return self._make(RouteCall("GET", "/v1/releases", dict))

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

    def _make(self, call: RouteCall[Result]) -> Result:
        with calls.reaching(self._http.base_url):
            return call.read(self._http.request(call.method, call.path, json=call.body))


def _awaited(
    method: Callable[Concatenate[Client, Arguments], Result],
) -> Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Result]]:
    """A method that only returns `self._make(...)` suits both clients."""

    @wraps(method)
    async def awaited(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return await cast(Awaitable[Result], method(self, *args, **kwargs))

    return awaited


class AsyncClient:
    """`Client` for asyncio. Tasks on one event loop may share it."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float | None = 10.0,
        api_key: str | None = None,
        retries: int = 2,
    ) -> None:
        self._retries = calls.check_retries(retries)
        self._http = httpx.AsyncClient(**calls.http_settings(url, timeout, api_key))

    recommend = _awaited(Client.recommend)
    retrieve = _awaited(Client.retrieve)
    rank = _awaited(Client.rank)
    similar = _awaited(Client.similar)
    trending = _awaited(Client.trending)
    score = _awaited(Client.score)
    change_items = _awaited(Client.change_items)
    erase_user = _awaited(Client.erase_user)
    releases = _awaited(Client.releases)

    async def add_events(self, events: Iterable[Event]) -> EventsStored:
        """Store all or none. Each needs a `user_id` or a `session_id`."""
        with calls.adding_events(self._http.base_url, events) as call:
            for pause in calls.pauses(self._retries):
                with calls.unless_passing():
                    return await self._make(call)
                await asyncio.sleep(pause)
            return await self._make(call)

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

    async def _make(self, call: RouteCall[Result]) -> Result:
        with calls.reaching(self._http.base_url):
            return call.read(await self._http.request(call.method, call.path, json=call.body))
