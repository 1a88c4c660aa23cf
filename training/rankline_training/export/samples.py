"""Real histories from a run: for the parity check and for load tests."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import drive
from rankline_contract.recommender.history import History, Snapshot
from rankline_contract.recommender.pipeline import Pipeline
from rankline_contract.recommender.query import Query

from ..recommender.models.graphs import Eager
from .artifacts import Call

_LOAD_TEST_USERS = 1_000
_LOAD_TEST_EVENTS = 1_000
_CHECKED_USERS = 24


def sample_histories(snapshot: Snapshot) -> list[History]:
    users = np.random.default_rng(0).permutation(len(snapshot))[:_LOAD_TEST_USERS]
    histories = [snapshot.at(user) for user in users]
    # A log of anonymous sessions leaves no stored history.
    return [h for h in histories if len(h.items)] or [History(np.zeros(3, np.int32))]


def record_calls(eager: Eager, histories: list[History]) -> dict[str, list[Call]]:
    """The tensor calls of each stage: in batches and alone, long and short, timed and not."""
    calls: dict[str, list[Call]] = defaultdict(list)

    def recording(stage: str, inputs: Arrays) -> Arrays:
        calls[stage].append((inputs, eager.call(stage, inputs)))
        return calls[stage][-1][1]

    chosen = histories[:_CHECKED_USERS]
    longest = max(histories, key=lambda history: len(history.items))
    shortest = History(longest.items[:1])
    untimed = [replace(history, times=None) for history in chosen[:5]]
    # The first call is traced, so it has several rows. It is also stored as the warm-up request,
    # among files that are never rewritten, so it is nobody's history.
    pipeline = eager.pipeline
    made_up = History(np.arange(pipeline.settings.max_length) % len(pipeline.catalogue))
    for turn, batch in enumerate(([made_up] * 3, chosen, [shortest], [longest, shortest], untimed)):
        queries = [Query(history, 10 + 100 * turn, exclude_seen=turn % 2 == 1) for history in batch]
        drive(pipeline.recommend(queries), recording)
    return calls


def load_test_data(histories: list[History], pipeline: Pipeline) -> dict[str, Any]:
    """Requests for `recommend` in the format of perf_analyzer's --input-data."""
    ids, event_types = pipeline.catalogue.ids, pipeline.settings.event_types
    samples = []
    for history in histories:
        latest = slice(-_LOAD_TEST_EVENTS, None)
        inputs: dict[str, list[Any]] = {"history": [ids[i] for i in history.items[latest].tolist()]}
        if history.times is not None:
            inputs["times"] = history.times[latest].tolist()
        if history.types is not None and event_types is not None:
            inputs["types"] = [event_types.names[code] for code in history.types[latest]]
        samples.append({name: {"content": v, "shape": [len(v)]} for name, v in inputs.items()})
    return {"data": samples}
