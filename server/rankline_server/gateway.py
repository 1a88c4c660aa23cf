"""The HTTP gateway: a FastAPI application over one release and one engine."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
import orjson
from fastapi import FastAPI
from starlette.responses import Response

from rankline_contract.errors import ServingError
from rankline_contract.history import History
from rankline_contract.query import Answer, Query
from rankline_contract.release import Release

from .batcher import Batcher
from .engines import Engine, LocalEngine
from .json_routes import Gateway
from .problems import answer_with_problems
from .queries import QueryMaker
from .schemas import ListRequest, RankRequest, Reply


def create_gateway(release: Release, engine: Engine) -> FastAPI:
    pipeline, queries = release.pipeline, QueryMaker(release)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # Triton warms its own models up.
        if isinstance(engine, LocalEngine):
            engine.run_now(pipeline.recommend([Query(History(np.zeros(2, np.int32)))]))
        yield
        await engine.close()

    app = Gateway(title="Rankline", version=version("rankline"), lifespan=lifespan, redoc_url=None)
    answer_with_problems(app)
    encode = _reply_encoder(release.name)

    def add(operation: Any, body: Any, make_query: Callable[[Any], Query], summary: str) -> None:
        submit = Batcher(operation, engine).submit

        async def handle(request: Any) -> bytes:
            return encode(await submit(make_query(request)))

        app.add_json_route(f"/v1/{operation.__name__}", body, Reply, handle, summary)

    add(pipeline.recommend, ListRequest, queries.for_list, "Retrieve, then rank")
    add(pipeline.retrieve, ListRequest, queries.for_list, "Retrieve only")
    add(pipeline.rank, RankRequest, queries.for_ranking, "Order your own candidates")

    @app.get("/health/live", summary="Whether the process runs")
    async def live() -> Response:
        return _json({"status": "live"})

    @app.get("/health/ready", summary="Whether the models can answer")
    async def ready() -> Response:
        if not await engine.is_ready():
            raise ServingError(f"The models of release {release.name} are not ready in Triton.")
        return _json({"status": "ready", "release": release.name})

    return app


def _json(content: dict[str, str]) -> Response:
    return Response(orjson.dumps(content), media_type="application/json")


def _reply_encoder(release: str) -> Callable[[Answer], bytes]:
    # Unique across workers and restarts, without asking the system for randomness each time.
    prefix, counter = secrets.token_hex(10), itertools.count()

    def encode(answer: Answer) -> bytes:
        pairs = zip(answer.item_ids, answer.scores, strict=True)
        return orjson.dumps(
            {
                "items": [{"id": item_id, "score": score} for item_id, score in pairs],
                "release": release,
                "source": answer.source,
                "unknown_items": answer.unknown_items,
                "request_id": f"{prefix}{next(counter):012x}",
            }
        )

    return encode
