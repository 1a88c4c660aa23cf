"""Plain FastAPI handlers, on the event loop, which is quicker than FastAPI's threads."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel

from rankline_contract.base.tensor_calls import RETRIEVE
from rankline_contract.recommender.encoding import EVENT_FIELDS, ITEM

from .models import Models


class Asking(BaseModel):
    user_id: str


class Events(BaseModel):
    events: list[dict[str, str]]


class Columns(BaseModel):
    columns: dict[str, list[Any]]


class Item(BaseModel):
    id: str
    score: float


class Listed(BaseModel):
    items: list[Item]


class Scores(BaseModel):
    scores: list[float]


def create() -> FastAPI:
    """For `uvicorn --factory`."""
    app, models = FastAPI(), Models()

    @app.post("/v1/recommend", response_model=Listed)
    async def recommend(body: Asking) -> Any:
        return {"items": models.recommend([body.user_id])[0]}

    @app.post("/v1/events")
    async def events(body: Events) -> None:
        models.post(body.events)

    @app.post("/v1/score", response_model=Scores)
    async def score(body: Columns) -> Any:
        return {"scores": models.score(body.columns)}

    @app.post("/bare", response_model=Listed)
    async def bare(body: Asking) -> Any:
        """The retrieval model alone, so that a slower pipeline cannot slow this yardstick too."""
        pipeline = models.release.pipeline
        history = models.history(body.user_id).items[-pipeline.settings.max_length :]
        rows = np.zeros((1, len(history), EVENT_FIELDS), np.int64)
        rows[0, :, ITEM] = history
        found = models.call(RETRIEVE, {"events": rows, "sizes": np.array([[len(history), 10]])})
        pairs = zip(found["items"][0].tolist(), found["scores"][0].tolist(), strict=True)
        return {"items": [{"id": pipeline.catalogue.ids[i], "score": score} for i, score in pairs]}

    @app.get("/pid")
    async def pid() -> int:
        return os.getpid()

    return app
