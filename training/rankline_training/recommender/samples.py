"""Real histories from a run: for the parity check and for load tests."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import drive
from rankline_contract.recommender.history import History, Snapshot
from rankline_contract.recommender.query import Query

from ..runs.artifacts import Call
from .models.graphs import EagerEngine

_SAMPLED_USERS = 1_000
_CHECKED_USERS = 24


def sample_histories(snapshot: Snapshot) -> list[History]:
    users = np.random.default_rng(0).permutation(len(snapshot))[:_SAMPLED_USERS]
    histories = [snapshot.at(user) for user in users]
    # A log of anonymous sessions leaves no stored history.
    return [h for h in histories if len(h.items)] or [History(np.zeros(3, np.int32))]


def record_calls(eager: EagerEngine, histories: list[History]) -> dict[str, list[Call]]:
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
    pipeline = eager.pipeline.models_alone()
    made_up = History(np.arange(pipeline.settings.max_length) % len(pipeline.catalogue))
    for turn, batch in enumerate(([made_up] * 3, chosen, [shortest], [longest, shortest], untimed)):
        queries = [Query(history, 10 + 100 * turn, exclude_seen=turn % 2 == 1) for history in batch]
        drive(pipeline.recommend(queries), recording)
    return calls
