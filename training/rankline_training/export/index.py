"""Builds a large catalogue's FAISS index, tunes it to a recall, and measures that recall.

The index is IVF with 8-bit scalar codes. It builds in a fraction of HNSW's time, takes a quarter
of the vectors' size, and can be mapped, so that workers share one copy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rankline_contract.base.files import write_json
from rankline_contract.base.tensor_calls import ENCODE, RETRIEVE
from rankline_contract.catalogue.eligibility import Eligible
from rankline_contract.catalogue.index import (
    FORMAT_VERSION,
    INDEX_FILE,
    TUNING_FILE,
    ItemIndex,
    import_faiss,
)
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.errors import ConfigError
from rankline_contract.recommender.history import History
from rankline_contract.recommender.pipeline import Pipeline
from rankline_contract.recommender.query import Query
from rankline_contract.recommender.selection import NO_ITEMS, nearest
from rankline_contract.recommender.stages import shortlists

from ..recommender.models.graphs import EagerEngine, EncodingGraph
from .staging import Staged

LARGE_CATALOGUE = 100_000
"""Below this, exact search costs too little beside the rest of a request to trade recall for."""
RECALL_DEPTH = 100
# Exclusions and filters make a search go deeper, and each depth needs its own number of lists.
_DEPTHS = [RECALL_DEPTH, 400, 1_600, 6_400]
_MOST_USEFUL_SCAN = 0.25
_LEAST_QUERIES = 200
_LEAST_IN_A_LIST, _TRAINING_ITEMS_A_LIST, _TRAINING_ROUNDS = 40, 48, 10
_SCORES_AT_ONCE = 1 << 25


def with_index(
    eager: EagerEngine, histories: list[History], staged: Staged
) -> tuple[EagerEngine, dict[str, Any] | None]:
    """The pipeline to serve and the index's figures; `eager` and None if search stays exact."""
    catalogue, options = eager.pipeline.catalogue, staged.options
    if options.index == "faiss" and not eager.scores_by_cosine:
        raise ConfigError("This model searches a tree of its own. Leave out --index faiss.")
    is_needed = eager.scores_by_cosine and catalogue.offered >= LARGE_CATALOGUE
    if options.index == "exact" or (options.index == "auto" and not is_needed):
        return eager, None
    staged.say(f"Building an index of {catalogue.offered:,} items")
    encoding = _encoding_only(eager)
    real = len(histories) >= _LEAST_QUERIES
    users = _user_vectors(encoding, histories if real else _made_up(histories, catalogue))
    vectors = catalogue.offered_vectors()
    index = build_index(vectors)
    probes = tune(index, vectors, users[::2], options.recall)
    if catalogue.offered_items is not None:
        relabel(index, catalogue.offered_items)
    search = ItemIndex(index, _DEPTHS, probes)
    scanned = probes[0] / index.nlist
    if options.index == "auto" and scanned > _MOST_USEFUL_SCAN:
        staged.say(
            f"For a recall of {options.recall}, the index would read {scanned:.0%} of its lists, "
            "so search stays exact. Lower --recall, or force it with --index faiss."
        )
        return eager, None

    indexed = Catalogue(catalogue.ids, catalogue.arrays, catalogue.attributes, search)
    others = users[1::2]
    recall = measure_recall(indexed, others)
    whose = "users" if real else "histories, partly made up because the run stores few users,"
    staged.say(
        f"The index finds {recall:.1%} of exact search's top {RECALL_DEPTH}, for {len(others):,} "
        f"{whose} that it was not tuned on. It reads {probes[0]:,} of {index.nlist:,} lists."
    )
    # Python's own write reports a full disk as an OSError, as the rest of export expects.
    (staged.entry / INDEX_FILE).write_bytes(import_faiss().serialize_index(index).data)
    tuning = {"format_version": FORMAT_VERSION, "depths": _DEPTHS, "probes": probes}
    write_json(staged.entry / TUNING_FILE, tuning)
    figures = {
        "target_recall": options.recall,
        f"recall@{RECALL_DEPTH}": recall,
        "queries": len(others),
        "real_users": real,
        "lists": index.nlist,
        "lists_read": probes[0],
    }
    return eager.having(encoding.graphs, Pipeline(encoding.pipeline.settings, indexed)), figures


def build_index(vectors: np.ndarray) -> Any:
    faiss = import_faiss()
    items, size = vectors.shape
    lists = max(min(round(4 * math.sqrt(items)), items // _LEAST_IN_A_LIST), 1)
    index = faiss.index_factory(size, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.niter = _TRAINING_ROUNDS
    index.cp.min_points_per_centroid = 1
    index.cp.max_points_per_centroid = _TRAINING_ITEMS_A_LIST
    index.train(vectors)
    index.add(vectors)
    return index


def tune(index: Any, vectors: np.ndarray, users: np.ndarray, recall: float) -> list[int]:
    """For each depth, how many lists hold `recall` of the users' true best items.

    A search reads lists in the order of their centroids' scores. So the place of each true item's
    list in that order gives the recall of every setting at once, without a single search.
    """
    list_of = _list_of_each_item(index)
    centroids = index.quantizer.reconstruct_n(0, index.nlist)
    places = np.array(
        [
            (centroids @ -user).argsort().argsort()[list_of[best]]
            for user, best in zip(users, _exact(vectors, users, _DEPTHS[-1]), strict=True)
        ]
    )
    needed = [np.quantile(places[:, :depth], recall, method="higher") + 1 for depth in _DEPTHS]
    return np.maximum.accumulate(needed).astype(int).tolist()


def measure_recall(catalogue: Catalogue, users: np.ndarray) -> float:
    """Through the search that serves requests. Of items with equal scores, any will do."""
    everything, vectors = Eligible(catalogue, NO_ITEMS), catalogue.offered_vectors()
    shares = []
    for user, best in zip(users, _exact(vectors, users, RECALL_DEPTH), strict=True):
        _, scores = nearest(user, everything, len(best))
        shares.append(np.count_nonzero(scores >= vectors[best[-1]] @ user - 1e-6) / len(best))
    return float(np.mean(shares))


def _exact(vectors: np.ndarray, users: np.ndarray, depth: int) -> Iterator[np.ndarray]:
    """Each user's best items, best first."""
    depth, step = min(depth, len(vectors)), max(_SCORES_AT_ONCE // len(vectors), 1)
    for start in range(0, len(users), step):
        for costs in -users[start : start + step] @ vectors.T:
            best = costs.argpartition(depth - 1)[:depth]
            yield best[costs[best].argsort()]


def relabel(index: Any, items: np.ndarray) -> None:
    """Make a search return `items[n]` for the nth vector that was added."""
    for _, ids in _lists(index):
        ids[:] = items[ids]


def _list_of_each_item(index: Any) -> np.ndarray:
    list_of = np.zeros(index.ntotal, np.int32)
    for number, ids in _lists(index):
        list_of[ids] = number
    return list_of


def _lists(index: Any) -> Iterator[tuple[int, np.ndarray]]:
    """The number of each list, and a view of its ids."""
    faiss, lists = import_faiss(), index.invlists
    for number in range(index.nlist):
        if size := lists.list_size(number):
            yield number, faiss.rev_swig_ptr(lists.get_ids(number), size)


def _encoding_only(eager: EagerEngine) -> EagerEngine:
    settings, graphs = eager.pipeline.settings, dict(eager.graphs)
    encoding = EncodingGraph(graphs.pop(RETRIEVE))
    inputs = {ENCODE if stage == RETRIEVE else stage: v for stage, v in settings.inputs.items()}
    pipeline = Pipeline(replace(settings, inputs=inputs), eager.pipeline.catalogue)
    return eager.having({ENCODE: encoding, **graphs}, pipeline)


def _user_vectors(eager: EagerEngine, histories: list[History]) -> np.ndarray:
    found = eager.run(shortlists(list(map(Query, histories)), eager.pipeline.settings))
    return np.array([row.user_vector for row in found if row])


def _made_up(histories: list[History], catalogue: Catalogue) -> list[History]:
    """Add visitors who have seen one item, a popular one more often."""
    weights = np.expm1(catalogue.trends.scores) + 1e-9
    random = np.random.default_rng(0)
    items = random.choice(len(catalogue), (_LEAST_QUERIES, 1), p=weights / weights.sum())
    return [*histories, *map(History, items.astype(np.int32))]
