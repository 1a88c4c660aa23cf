"""Blocking and asyncio clients for the gateway's HTTP routes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from functools import wraps
from operator import itemgetter
from time import sleep
from typing import Any, Concatenate, ParamSpec, cast

import httpx
from typing_extensions import Unpack

from rankline_contract.errors import ServingError

from .protocol import calls, messages
from .protocol.calls import Result, RouteCall
from .protocol.lists import Lists, Options
from .protocol.messages import (
    ApiError,
    Event,
    EventsStored,
    Id,
    ItemChange,
    ItemsChanged,
    Recommendations,
    Scores,
    UserErased,
)
from .protocol.urls import DEFAULT_URL

Arguments = ParamSpec("Arguments")


class Client(Lists):
    """Calls a gateway over kept-alive connections. Threads may share one client.

    Calls raise `ApiError` when the gateway refuses, and `ServingError` when it does not answer
    within `timeout` seconds. The user's id, or else the session's, decides which variant answers,
    unless `variant` names one. A failure that may pass is tried again, up to `retries` times.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float | None = 10.0,
        api_key: str | None = None,
        retries: int = 2,
    ) -> None:
        self._retries, self._timeout = calls.check_retries(retries), timeout
        self._http = httpx.Client(**calls.http_settings(url, timeout, api_key))

    def score(
        self,
        rows: Iterable[Mapping[str, Any]] | Any,
        *,
        context: Mapping[str, Any] | None = None,
        user_id: Id | None = None,
        session_id: Id | None = None,
        variant: str | None = None,
    ) -> Scores:
        """A click model's probabilities for dicts, or a DataFrame. None and NaN are missing.

        `context` has the values that all rows share.
        """
        body = messages.score_body(rows) | messages.body_of(
            context=context, user_id=user_id, session_id=session_id, variant=variant
        )
        return self._make(RouteCall("POST", "/v1/score", Scores, body))

    def add_events(self, events: Iterable[Event]) -> EventsStored:
        """Store all or none. Each needs a `user_id` or a `session_id`."""
        with calls.adding_events(self._http.base_url, events) as call:
            return self._make(call)

    def change_items(self, changes: Iterable[ItemChange]) -> ItemsChanged:
        """Set attributes and availability, for this release and later ones."""
        return self._make(RouteCall("PUT", "/v1/items", ItemsChanged, messages.items_body(changes)))

    def erase_user(self, user_id: Id) -> UserErased:
        """Remove the user from the store and from every release's histories."""
        return self._make(RouteCall("DELETE", f"/v1/users/{calls.in_path(user_id)}", UserErased))

    def put_placement(self, name: str, **fields: Unpack[Options]) -> dict[str, Any]:
        """Store or replace a named set of a list's fields, and return them."""
        return self._make(calls.placement("PUT", name, messages.body_of(**fields)))

    def delete_placement(self, name: str) -> None:
        return self._make(calls.placement("DELETE", name))

    def placements(self) -> dict[str, dict[str, Any]]:
        """The fields of each, by its name."""
        return self._make(RouteCall("GET", "/v1/placements", itemgetter("placements")))

    def releases(self) -> dict[str, Any]:
        """The JSON of `/v1/releases`: `serving`, `live`, `releases`, `variants` and more."""
        return self._make(
            RouteCall("GET", "/v1/releases", lambda reply: {"serving": reply["serving"], **reply})
        )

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

    def _list(self, name: str, body: dict[str, Any], item_id: str | None = None) -> Recommendations:
        return self._make(calls.listing(name, body, item_id))

    def _make(self, call: RouteCall[Result]) -> Result:
        tries, send = calls.Tries(call, self._retries, self._timeout), self._http.request
        while True:
            try:
                with calls.reaching(self._http.base_url):
                    reply = send(call.method, call.path, json=call.body, timeout=tries.timeout)
                return call.read(reply)
            except (ApiError, ServingError) as error:
                sleep(tries.pause_after(error))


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
        self._retries, self._timeout = calls.check_retries(retries), timeout
        self._http = httpx.AsyncClient(**calls.http_settings(url, timeout, api_key))

    recommend = _awaited(Client.recommend)
    retrieve = _awaited(Client.retrieve)
    rank = _awaited(Client.rank)
    similar = _awaited(Client.similar)
    together = _awaited(Client.together)
    trending = _awaited(Client.trending)
    score = _awaited(Client.score)
    change_items = _awaited(Client.change_items)
    erase_user = _awaited(Client.erase_user)
    put_placement = _awaited(Client.put_placement)
    delete_placement = _awaited(Client.delete_placement)
    placements = _awaited(Client.placements)
    releases = _awaited(Client.releases)
    _list = _awaited(Client._list)

    async def add_events(self, events: Iterable[Event]) -> EventsStored:
        """Store all or none. Each needs a `user_id` or a `session_id`."""
        with calls.adding_events(self._http.base_url, events) as call:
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
        tries, send = calls.Tries(call, self._retries, self._timeout), self._http.request
        while True:
            try:
                with calls.reaching(self._http.base_url):
                    reply = await send(
                        call.method, call.path, json=call.body, timeout=tries.timeout
                    )
                return call.read(reply)
            except (ApiError, ServingError) as error:
                await asyncio.sleep(tries.pause_after(error))
