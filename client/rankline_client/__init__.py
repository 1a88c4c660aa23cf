"""Typed clients for a Rankline gateway. The load tester is in `rankline_client.bench`."""

from .clients import AsyncClient, Client
from .messages import ApiError, Event, Recommendations, ScoredItem

__all__ = ["ApiError", "AsyncClient", "Client", "Event", "Recommendations", "ScoredItem"]
