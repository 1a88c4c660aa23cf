"""Where a request's time goes, apart from HTTP and gRPC: each step timed alone, in process."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from rankline_contract.base.tensor_calls import drive
from rankline_contract.manifest.release import Release
from rankline_server.engines.engine import LocalEngine
from rankline_server.http.lists import query_of
from rankline_server.http.schemas import ListRequest
from rankline_server.loading.release import LoadedRelease


def profile(repository: Path, bodies: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    """Mean microseconds of each step, by route."""
    release = Release.live(repository)
    engine, found = LocalEngine(release), {}
    loaded = LoadedRelease(release, engine)
    spent: Counter[str] = Counter()

    def timed(step: str, function: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter_ns()
        result = function(*arguments)
        spent[step] += time.perf_counter_ns() - started
        return result

    def model(stage: str, inputs: Any) -> Any:
        return timed(f"{stage} model", engine.call, stage, inputs)

    with threadpool_limits(1):
        for operation in (release.pipeline.retrieve, release.pipeline.recommend):
            spent.clear()
            for body in map(json.dumps, bodies):
                request = timed("parse and validate", ListRequest.model_validate_json, body)
                query = timed("map ids", query_of, loaded, request)
                timed("pipeline", drive, operation([query]), model)
            spent["pipeline"] -= spent["retrieve model"] + spent["rank model"]
            found[operation.__name__] = {
                step: ns // len(bodies) // 1000 for step, ns in spent.items()
            }
    return found
