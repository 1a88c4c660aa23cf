"""Asks one release what /v1/recommend and /v1/retrieve would, and times each stage."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from rankline_contract.base.tensor_calls import RANK, SCORE, Result, Steps
from rankline_contract.errors import ServingError
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.baselines import POPULAR
from rankline_contract.recommender.history import Erased
from rankline_contract.recommender.mapping import StoredEvent
from rankline_contract.recommender.order import FROM_MODEL
from rankline_contract.recommender.query import Answer, Query
from rankline_server.loading.release import LoadedRelease

from ..lists import query_of
from ..schemas import ListRequest
from .items import described, listed, shown_history


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.restart()

    def restart(self) -> None:
        self._since = perf_counter()

    def lap(self, stage: str) -> None:
        self.seconds[stage] = self.seconds.get(stage, 0.0) + perf_counter() - self._since
        self.restart()

    def timing(self, steps: Steps[Result]) -> Steps[Result]:
        """The same operation, with a lap for each tensor call and for the work between them."""
        self.restart()
        try:
            call = next(steps)
            while True:
                is_ranking = call[0] in (RANK, SCORE)
                self.lap("features" if is_ranking else "history")
                outputs = yield call
                self.lap("rank" if is_ranking else "retrieve")
                call = steps.send(outputs)
        except StopIteration as finished:
            self.lap("select")
            return finished.value


async def answer(
    loaded: LoadedRelease,
    request: ListRequest,
    stored: Sequence[StoredEvent],
    watch: Stopwatch,
    erased: Erased | None,
) -> dict[str, Any]:
    """Without `erased`, it tells nothing of the customer that the read routes would not."""
    # Without the user cache, so that every stage is run and timed.
    pipeline = copy.copy(loaded.pipeline)
    pipeline.cache = None
    catalogue, settings = pipeline.catalogue, pipeline.settings
    watch.restart()
    query = query_of(loaded, request, stored)
    watch.lap("history")
    fault = None
    try:
        (ranked,) = await loaded.engine.run(watch.timing(pipeline.recommend([query])))
        retrieved, places = await loaded.engine.run(_retrieval(loaded.release, query, ranked))
    except ServingError as error:
        (ranked,) = pipeline.baseline(POPULAR, [query])
        retrieved, places, fault = None, {}, str(error)

    history, seen = None, set()
    if request.user_id is None or erased is not None:
        seen = set(query.history.items.tolist())
    if request.user_id is not None and erased is not None:
        logged = loaded.snapshot.find(str(request.user_id), erased)
        history = shown_history(catalogue, settings, query.history, logged, stored)

    def marked(found: Answer) -> list[dict[str, Any]]:
        items = listed(catalogue, found)
        return [item | {"seen": catalogue.index[item["id"]] in seen} for item in items]

    return {
        "release": loaded.name,
        "engine": loaded.engine.name,
        "source": ranked.source,
        "fault": fault,
        "baseline": None if loaded.release.manifest.ranker else settings.baseline,
        "has_ranker": _has_second_stage(loaded.release),
        "ranked": [item | {"retrieved_at": places.get(item["id"])} for item in marked(ranked)],
        "retrieved": None if retrieved is None else marked(retrieved),
        "retrieval_depth": len(places),
        "unknown_items": ranked.unknown_items,
        "history": history,
        "basket": described(catalogue, map(str, request.history or ())),
        "milliseconds": {} if fault else {name: 1000 * s for name, s in watch.seconds.items()},
    }


def _has_second_stage(release: Release) -> bool:
    return release.pipeline.settings.has_ranker or release.manifest.ranker is not None


def _retrieval(
    release: Release, query: Query, ranked: Answer
) -> Steps[tuple[Answer, dict[str, int]]]:
    """The first stage's list, and each item's place in one as long as the ranker's."""
    pipeline = release.pipeline
    if not _has_second_stage(release) or ranked.source != FROM_MODEL:
        return ranked, {}
    # An index searches further for a longer list, so the short one is not always its start.
    (short,) = yield from pipeline.retrieve([query])
    depth = max(pipeline.settings.candidates, query.k)
    (long,) = yield from pipeline.retrieve([replace(query, k=depth)])
    order = list(dict.fromkeys(short.item_ids + long.item_ids))[:depth]
    return short, {item_id: place for place, item_id in enumerate(order, start=1)}
