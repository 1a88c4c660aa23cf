"""A made-up shop of any size, saved as a real run of the two-tower model.

Nothing is trained. The items' vectors are drawn from overlapping clusters, and the user tower is
set to average the history, so that a query is a mix of several interests and never an item.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from rankline_contract.base.tensor_calls import RETRIEVE
from rankline_contract.manifest.release import RECOMMENDER
from rankline_contract.recommender.history import History, Snapshot
from rankline_contract.recommender.settings import Settings
from rankline_training.reading import AttributeTable
from rankline_training.recommender.models.graphs import EagerEngine
from rankline_training.recommender.models.two_tower import TwoTower
from rankline_training.recommender.run import Run, save_run
from rankline_training.runs.record import RunRecord

WIDTH, CLUSTERS, INTERESTS, EVENTS = 64, 1_000, 3, 30
_STORED_USERS = 1_000
# As in learned embeddings, variance falls along the axes. An item lies as far from its cluster's
# centre as the centres do from the origin.
_SPREAD = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.5


@dataclass(frozen=True)
class Shop:
    centres: np.ndarray
    clusters: np.ndarray
    """The cluster of each item. Their sizes follow a power law."""

    @classmethod
    def of(cls, items: int) -> Shop:
        random = np.random.default_rng(0)
        centres = random.standard_normal((CLUSTERS, WIDTH), np.float32) * _SPREAD
        sizes = np.arange(1, CLUSTERS + 1) ** -0.5
        return cls(centres, random.choice(CLUSTERS, items, p=sizes / sizes.sum()))

    def vectors(self) -> np.ndarray:
        noise = np.random.default_rng(1).standard_normal((len(self.clusters), WIDTH), np.float32)
        vectors = self.centres[self.clusters] + noise * _SPREAD
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def overlap(self) -> float:
        """The share of items that lie nearer to another cluster's centre than to their own."""
        directions = self.centres / np.linalg.norm(self.centres, axis=1, keepdims=True)
        nearest = (self.vectors()[:10_000] @ directions.T).argmax(1)
        return float((nearest != self.clusters[:10_000]).mean())

    def histories(self, users: int, seed: int) -> list[History]:
        random, by_cluster = np.random.default_rng(seed), self.clusters.argsort()
        sizes = np.bincount(self.clusters, minlength=CLUSTERS)
        interests = random.choice(self.clusters, (users, INTERESTS))
        chosen = np.take_along_axis(interests, random.integers(INTERESTS, size=(users, EVENTS)), 1)
        items = by_cluster[(sizes.cumsum() - sizes)[chosen] + random.integers(sizes[chosen])]
        return list(map(History, items.astype(np.int32)))

    def save_run(self, folder: Path) -> None:
        items, random = len(self.clusters), np.random.default_rng(2)
        sizes = {"items": items, "width": WIDTH, "item_codes": 1, "user_codes": 1}
        unused = {"dropout": 0.0, "event_types": 0, "item_attributes": 0}
        model = TwoTower.build(sizes | unused)
        with torch.no_grad():
            for weights in model.parameters():
                weights.zero_()
            model.ids.weight.copy_(torch.from_numpy(self.vectors()))
            for tower in (model.item_tower, model.user_tower):
                tower.direct.weight.copy_(
                    torch.eye(WIDTH).repeat(1, tower.direct.in_features // WIDTH)
                )

        ids = [f"sku-{item:07}" for item in range(items)]
        settings = Settings(200, 200, {RETRIEVE: list(model.inputs)}, True, 0, None, False, None)
        popularity = random.exponential(size=(1, items, 4)).astype(np.float16)
        table = {"moments": np.zeros(1, np.int64), "popularity": popularity}
        histories = [history.items for history in self.histories(_STORED_USERS, seed=3)]
        snapshot = Snapshot.build(
            [f"user-{user}" for user in range(_STORED_USERS)],
            np.arange(_STORED_USERS + 1) * EVENTS,
            np.concatenate(histories),
            None,
            None,
            np.zeros((_STORED_USERS, 0)),
        )
        attributes = AttributeTable(
            ids,
            numeric={"price": random.uniform(0, 100, items)},
            categorical={"department": [f"d{cluster % 10}" for cluster in self.clusters.tolist()]},
            text={"title": [f"Product number {item}" for item in range(items)]},
            title="title",
            notes=[],
        )
        record = RunRecord(
            kind=RECOMMENDER,
            recipe={"retrieval": {"model": "two-tower"}},
            data={"events": _STORED_USERS * EVENTS, "users": _STORED_USERS},
            training={},
            evaluation={"users": 0},
            settings=asdict(settings),
            models={RETRIEVE: {"model": "two-tower", "arguments": model.arguments}},
            checksums={},
        )
        run, models = Run(folder, record), {RETRIEVE: model}
        catalogue = EagerEngine(models, settings, ids, table).pipeline.catalogue
        folder.mkdir(parents=True, exist_ok=True)
        run.seal(save_run(run, models, catalogue, snapshot, attributes))
