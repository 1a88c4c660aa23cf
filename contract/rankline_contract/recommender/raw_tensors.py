"""The tensors of the Triton model `recommend`, to queries and from answers."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from ..base.arrays import Arrays
from ..errors import RequestError
from .mapping import map_history
from .pipeline import Pipeline
from .query import DEFAULT_K, MAX_LIST, Answer, Query, check_k, check_time

# Finite, because Triton's HTTP endpoint cannot write an infinity as JSON.
PADDING_SCORE = np.finfo(np.float32).min


def read_queries(inputs: Arrays, pipeline: Pipeline) -> list[Query]:
    """One query for each row of a request."""
    for name in ("times", "types"):
        if name in inputs and inputs[name].shape != inputs["history"].shape:
            raise RequestError(
                f"{name} has shape {list(inputs[name].shape)}, but history has "
                f"{list(inputs['history'].shape)}. Give one for each event."
            )
    for name, array in inputs.items():
        if array.shape[1] > MAX_LIST:
            raise RequestError(f"{name} may hold at most {MAX_LIST:,} entries.")
    rows = range(len(inputs["history"]))
    return [_query({name: array[row] for name, array in inputs.items()}, pipeline) for row in rows]


def _query(row: Arrays, pipeline: Pipeline) -> Query:
    real = row["history"] != b""
    times = types = None
    if "times" in row and real.any():
        check_time(row["times"][real].min())
        check_time(row["times"][real].max())
        times = row["times"][real].tolist()
    if "types" in row:
        types = [name or None for name in _texts(row["types"][real], "types")]
    ids = _texts(row["history"][real], "history")
    return Query(
        map_history(pipeline.catalogue, pipeline.settings.event_types, ids, times, types),
        k=check_k(int(row["k"][0])) if "k" in row else DEFAULT_K,
        exclude=list(filter(None, _texts(row["exclude"], "exclude"))) if "exclude" in row else (),
        exclude_seen=bool(row["exclude_seen"][0]) if "exclude_seen" in row else None,
        time=check_time(row["time"][0]) if "time" in row else int(time.time()),
    )


def _texts(values: np.ndarray, name: str) -> list[str]:
    try:
        return [value.decode() for value in values.tolist()]
    except UnicodeDecodeError as error:
        raise RequestError(f"{name} holds {error.object!r}, which is not UTF-8.") from None


def write_answers(queries: Sequence[Query], answers: Sequence[Answer], release: str) -> Arrays:
    shape = len(queries), max(query.k for query in queries)
    ids, scores = np.full(shape, b"", object), np.full(shape, PADDING_SCORE, np.float32)
    for row, answer in enumerate(answers):
        ids[row, : len(answer.item_ids)] = [item_id.encode() for item_id in answer.item_ids]
        scores[row, : len(answer.scores)] = answer.scores
    return {
        "item_ids": ids,
        "scores": scores,
        "release": np.full((len(answers), 1), release.encode(), object),
        "source": np.array([[answer.source.encode()] for answer in answers], object),
    }
