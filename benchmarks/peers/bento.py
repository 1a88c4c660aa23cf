"""A BentoML service with adaptive batching. It runs in an environment of its own."""

import os
from typing import Any

import bentoml

from .models import Models


@bentoml.service(
    workers=int(os.environ["WORKERS"]),
    logging={"access": {"enabled": False}},
    metrics={"enabled": False},
)
class Peer:
    def __init__(self) -> None:
        self.models = Models()

    # A lower limit on latency makes it refuse requests when it is saturated.
    @bentoml.api(route="/v1/recommend", batchable=True, max_batch_size=16, max_latency_ms=2_000)
    async def recommend(self, users: list[str]) -> list[dict[str, Any]]:
        return [{"items": items} for items in self.models.recommend(users)]

    @bentoml.api(route="/v1/events")
    async def events(self, events: list[dict[str, str]]) -> bool:
        self.models.post(events)
        return True

    @bentoml.api(route="/v1/score")
    async def score(self, columns: dict[str, list[Any]]) -> dict[str, list[float]]:
        return {"scores": self.models.score(columns)}
