"""Typed clients for a Rankline gateway. The load tester is in `rankline_client.bench`."""

from .clients import AsyncClient, Client
from .protocol.messages import (
    ApiError,
    Event,
    EventsStored,
    ItemChange,
    ItemsChanged,
    Recommendations,
    ScoredItem,
    Scores,
    UserErased,
)

__all__ = [
    "ApiError",
    "AsyncClient",
    "Client",
    "Event",
    "EventsStored",
    "ItemChange",
    "ItemsChanged",
    "Recommendations",
    "ScoredItem",
    "Scores",
    "UserErased",
]
