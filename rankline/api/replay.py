"""Plays a later log against a release, through the gateway's own store, counts and pipeline."""

from __future__ import annotations

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rankline_contract.errors import DataError
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.baselines import BASELINES, TRANSITIONS
from rankline_contract.recommender.mapping import predicted_types
from rankline_server.engines.engine import LocalEngine
from rankline_server.http.lists import query_of
from rankline_server.http.schemas import ListRequest
from rankline_server.loading.intake import as_visits, store_events
from rankline_server.loading.release import LoadedRelease
from rankline_server.store.base import NewEvent
from rankline_server.store.changes import Changes
from rankline_server.store.sqlite.file import prepare_file
from rankline_server.store.sqlite.store import SqliteStore
from rankline_training.recommender.evaluation.lists import last_stage
from rankline_training.recommender.evaluation.metrics import ndcg_of_each, summary

FROZEN = "without the store"
"""The release with the visitor's whole history, but with only its own counts and items."""
_EVENTS_AT_ONCE = 5_000


class _Step(NamedTuple):
    posted: int
    """How many of the log's events come before it."""
    user: str
    time: int | None
    items: list[str]


async def replay(
    log: pl.DataFrame,
    release: Release,
    requests: int,
    say: Callable[[str], None],
    show: Callable[[float], None],
) -> dict[str, Any]:
    """The store is a temporary one, so the repository and its gateway notice nothing."""
    engine = LocalEngine(release)
    place = release.repository, release.manifest.entry_model, release.manifest.number
    frozen = LoadedRelease(Release(*place, check=False), engine)
    log = _later(log, release, say)
    places, unknown = release.pipeline.catalogue.look_up(log["item"].to_list())
    if unknown:
        say(
            f"{np.mean(places < 0):.0%} of the events are on items that the release lacks, "
            f"such as {unknown[0]!r}."
        )
    steps = _steps(log, release, requests)
    settings, scores, is_first = release.pipeline.settings, defaultdict(list), []
    served = settings.baseline or last_stage(settings)
    has_pairs = release.pipeline.catalogue.pairs is not None
    baselines = [name for name in BASELINES if has_pairs or name != TRANSITIONS]
    with tempfile.TemporaryDirectory(prefix="rankline-replay-") as folder:
        prepare_file(path := Path(folder, "store.sqlite"))
        store, posted = SqliteStore(path, session_seconds=0), 0
        try:
            live = LoadedRelease(release, engine, changes := Changes(store))
            changes.add_erased(frozen.changes.erased)
            for step in steps:
                for events in _events(log[posted : step.posted]):
                    await store_events(as_visits(events, [live]), store, changes, [live])
                posted, (stored, _) = step.posted, await store.read(step.user, None)
                request = ListRequest.model_validate({"user_id": step.user, "time": step.time})
                query, own = query_of(live, request, stored), query_of(frozen, request, stored)
                answers = {served: engine.run_now(live.pipeline.recommend([query]))}
                answers |= {name: live.pipeline.baseline(name, [query]) for name in baselines}
                answers[FROZEN] = engine.run_now(frozen.pipeline.recommend([own]))
                for name, (answer,) in answers.items():
                    lists, targets = [np.array(answer.item_ids, str)], [np.array(step.items)]
                    scores[name].append(ndcg_of_each(lists, targets)[0])
                is_first.append(not stored and not len(query.history.items))
                show(len(is_first) / len(steps))
        finally:
            await store.close()

    def table(rows: Any) -> dict[str, Any]:
        parts = {name: np.array(each)[rows] for name, each in scores.items()}
        metrics = {name: summary(part) for name, part in parts.items()}
        return {"requests": len(parts[served]), "metrics": metrics}

    report = {"release": release.name, "served": served, "events": log.height, **table(slice(None))}
    report["standard_error"] = float(np.std(scores[served]) / len(steps) ** 0.5)
    return report | ({"first_time": table(is_first)} if any(is_first) else {})


def _later(log: pl.DataFrame, release: Release, say: Callable[[str], None]) -> pl.DataFrame:
    """In order, and without what the release can have learned."""
    if "event" not in log:
        log = log.with_columns(event=pl.lit(None, pl.String))
    if "time" not in log:
        return log.with_columns(time=pl.lit(None, pl.Int64))
    if release.pipeline.settings.gaps is not None:
        later = log.filter(pl.col("time") >= release.pipeline.catalogue.arrays["moments"][-1])
        if later.is_empty():
            raise DataError(
                f"No event is later than the log of release {release.name}, which has learned them "
                "or what followed them. Train on the earlier part of a log, and replay the rest."
            )
        if later.height < log.height:
            say(
                f"Left out {log.height - later.height:,} events from before the release's log ends."
            )
        log = later
    return log.sort("time", maintain_order=True)


def _steps(log: pl.DataFrame, release: Release, most: int) -> list[_Step]:
    """A seeded sample of the baskets, or single events, that the release should predict."""
    settings, names = release.pipeline.settings, set(log["event"].unique())
    predicted = predicted_types(names, settings.event_types, list(filter(None, names)))
    place = pl.col("index")
    by_time = settings.baskets and not log["time"].has_nulls()
    steps = (
        log.with_row_index()
        .with_columns(posted=place.min().over("time") if by_time else place)
        .filter(pl.col("event").is_in(list(predicted), nulls_equal=True))
        .group_by("posted", "user", "time", maintain_order=True)
        .agg(pl.col("item").unique())
    )
    if steps.is_empty():
        raise DataError(
            f"None of the later events is of a type that release {release.name} predicts."
        )
    chosen = np.sort(np.random.default_rng(0).permutation(steps.height)[:most])
    return [_Step(*row) for row in steps[chosen].iter_rows()]


def _events(part: pl.DataFrame) -> Iterator[list[NewEvent]]:
    for rows in part.select("user", "item", "time", "event").iter_slices(_EVENTS_AT_ONCE):
        now = time.time_ns() // 1000
        yield [
            NewEvent(user, None, item, now // 1_000_000 if at is None else at, now + place, kind)
            for place, (user, item, at, kind) in enumerate(rows.iter_rows())
        ]
