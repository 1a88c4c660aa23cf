"""The model: its settings, its two losses and how its tree follows the items."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from rankline_contract.errors import ConfigError
from rankline_training.config.base import Section
from rankline_training.fit.devices import sent
from rankline_training.fit.trainer import Trainer

from ...config import Retrieval
from ...data.attributes import column_names, values_of
from ...data.dataset import Dataset
from ..encoder import INITIAL_SPREAD, Encoder, NewItems, Sequences, appended
from ..starting_vectors import svd_vectors
from . import sampler, tree
from .attention import EVENTS, WINDOWS, WindowAttention, window_weights
from .search import BeamSearch, first_level

_START_SPREAD = 0.5
# The attention moves a cosine by this much at most, which keeps a score above a hidden item's.
_MOST_CORRECTION = 0.5
_NEGATIVES_A_LEVEL, _LEAF_NEGATIVES = 16, 64


class Tree(Section):
    KEPT = ("attribute",)

    attribute: str | None = None
    """A column of the item file, such as the category. Items with the same value stay side by side
    in the tree, and clustering orders them within it."""
    recluster: bool = False
    """After training, rebuild the tree from the learned embeddings, ignoring `attribute`, and train
    once more."""
    beam: Annotated[int, Field(ge=1, le=1_000_000)] = 150
    """The nodes that the search keeps at each level. A request's cost grows with it."""
    negatives: list[Annotated[int, Field(ge=0, le=10_000)]] | None = None
    """Negatives to sample: a count for each level below the root, and last one for the items.
    Automatic: 16 at each level that is wider than the beam, and 64 for the items."""
    level_share: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of the inner levels that each step trains. The items are always trained."""
    level_odds: sampler.Odds = "uniform"
    """How those levels are drawn. `arithmetic` weighs a level by its depth, and `reciprocal` by 1 /
    its distance from the items."""
    position_share: Annotated[float, Field(gt=0, le=1)] = 0.125
    """The share of a batch's events that train the attention network and the nodes."""


class TdmConfig(Retrieval):
    tree: Tree = Tree()

    def settled(self, data: Dataset) -> TdmConfig:
        name, table = self.tree.attribute, data.item_table
        if name is not None and (table is None or values_of(table, name) is None):
            columns = f"has only {column_names(table)}" if table else "is missing: give --items"
            raise ConfigError(f"retrieval.tree.attribute is {name!r}, but the item file {columns}.")
        return self


class Tdm(Encoder):
    """A node's score is its cosine with the pooled windows, corrected by the attention network.

    The cosine alone is cheap enough to learn from every event, and serves where no beam can: under
    a narrow filter, for given candidates, and as the ranker's feature.
    """

    Config = TdmConfig
    buckets: Tensor
    bucket_of: Tensor

    def __init__(
        self,
        items: int,
        width: int,
        dropout: float,
        event_types: int,
        depth: int,
        bucket_width: int,
        tree: dict[str, Any],
    ) -> None:
        super().__init__()
        self.depth, self.config = depth, Tree(**tree)
        self.items: Any = nn.Embedding(items, width)
        self.nodes: Any = nn.Embedding(2 ** (depth + 1), width)
        nn.init.trunc_normal_(self.items.weight, std=INITIAL_SPREAD)
        self.types = nn.Embedding(event_types, width) if event_types else None
        if self.types is not None:
            nn.init.zeros_(self.types.weight)
        self.dropout, self.attention = nn.Dropout(dropout), WindowAttention(width)
        self.window_scales = nn.Parameter(1 / torch.arange(1.0, len(WINDOWS) + 1)[:, None].sqrt())
        self.pool = nn.Sequential(
            nn.Linear(len(WINDOWS) * width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )
        self.register_buffer("buckets", torch.zeros(2**depth, bucket_width, dtype=torch.int64))
        self.register_buffer("bucket_of", torch.zeros(items, dtype=torch.int64))

    @classmethod
    def untrained(
        cls, config: Any, data: Dataset, trainer: Trainer, build: Callable[..., Tdm]
    ) -> Tdm:
        depth, bucket_width = tree.shape_for(len(data.item_ids))
        return build(depth=depth, bucket_width=bucket_width)

    @torch.no_grad()
    def head_start(self, config: TdmConfig, data: Dataset) -> None:
        vectors = svd_vectors(data, config.width)
        if config.start == "svd":
            self.items.weight.add_(vectors.to(self.items.weight) * _START_SPREAD)
        self._plant(tree.by_clustering(vectors.numpy(), _values(data, config.tree.attribute)))

    @torch.no_grad()
    def second_round(self) -> bool:
        if self.config.recluster:
            self._plant(tree.by_clustering(self.item_vectors().cpu().numpy()))
        return self.config.recluster

    def _plant(self, buckets: np.ndarray) -> None:
        self._keep(buckets)
        means = tree.node_means(buckets, self.items.weight.detach().cpu().numpy())
        self.nodes.weight.copy_(torch.from_numpy(means))

    def _keep(self, buckets: np.ndarray) -> None:
        self.buckets = torch.from_numpy(buckets).to(self.buckets.device).contiguous()
        self.bucket_of = torch.from_numpy(tree.bucket_of_each(buckets)).to(self.buckets.device)
        self.grew_to(bucket_width=buckets.shape[1])

    def add_items(self, new: NewItems) -> None:
        self.items = appended(self.items, new.estimate(self.items.weight))
        vectors = self.item_vectors().detach().cpu().numpy()
        self._keep(tree.with_new_items(self.buckets.cpu().numpy(), vectors))

    def item_vectors(self, items: Tensor | None = None) -> Tensor:
        return functional.normalize(
            self.items.weight if items is None else self.items(items), dim=-1
        )

    def node_vectors(self, nodes: Tensor) -> Tensor:
        return functional.normalize(self.nodes(nodes), dim=-1)

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        places = torch.arange(sequences.items.shape[1], device=sequences.items.device)
        windows = window_weights(places[:, None] - places)
        pools = windows.flatten(0, 1) @ self._events(sequences.items, sequences.types)
        return self.user_vectors(pools.unflatten(1, (-1, len(WINDOWS))))

    def latest(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        events, windows = self.latest_windows(sequences)
        return self.user_vectors(windows @ events)

    def latest_windows(self, sequences: Sequences) -> tuple[Tensor, Tensor]:
        return self._windows(sequences.items, sequences.types, sequences.lengths - 1)

    def _windows(
        self, items: Tensor, types: Tensor | None, last: Tensor, count: int = EVENTS
    ) -> tuple[Tensor, Tensor]:
        """Each row's `count` events up to `last`, the newest first, and their `window_weights`."""
        ages = torch.arange(count, device=items.device)
        places = last[:, None] - ages
        taken = (None if a is None else a.gather(1, places.clamp(min=0)) for a in (items, types))
        return self._events(*taken), window_weights(torch.where(places >= 0, ages, -1))

    def _events(self, items: Any, types: Any) -> Tensor:
        events = self.item_vectors(items)
        return self.dropout(events if self.types is None else events * (1 + self.types(types)))

    def user_vectors(self, pools: Tensor) -> Tensor:
        """From [..., windows, width]."""
        mixed = (pools * self.window_scales).sum(-2) + self.pool(pools.flatten(-2))
        return functional.normalize(mixed, dim=-1)

    def scores(self, user: Tensor, events: Tensor, windows: Tensor, nodes: Tensor) -> Tensor:
        """[rows, nodes], for the unit vectors of nodes or of items."""
        correction = self.attention(events, windows, nodes).tanh() * _MOST_CORRECTION
        return (nodes @ user[:, :, None])[..., 0] + correction

    def own_loss(
        self,
        sequences: Sequences,
        positions: Tensor,
        queries: Tensor,
        targets: Tensor,
        temperature: float,
    ) -> Tensor:
        """At each level, a softmax over the target's ancestor and that level's negatives."""
        config, (*inner, leaves) = self.config, self._negatives()
        count = max(round(config.position_share * len(positions)), 1)
        chosen = sent(torch.randperm(len(positions))[:count], positions.device)
        width, targets = sequences.items.shape[1], targets[chosen]
        rows, last = positions[chosen] // width, positions[chosen] % width
        types = None if sequences.types is None else sequences.types[rows]
        events, windows = self._windows(sequences.items[rows], types, last, min(width, EVENTS))
        counts, kept = dict(enumerate(inner, 1)), (config.level_share, config.level_odds)
        drawn = sampler.inner_samples(self.bucket_of[targets], self.depth, counts, *kept)
        levels = [self.node_vectors(nodes) for nodes in drawn]
        levels.append(self.item_vectors(sampler.with_others(targets, len(self.bucket_of), leaves)))
        logits = (
            self.scores(queries[chosen], events, windows, torch.cat(levels, 1)).float()
            / temperature
        )
        parts = logits.split([level.shape[1] for level in levels], 1)
        return -torch.stack([part.log_softmax(1)[:, 0] for part in parts]).mean()

    def _negatives(self) -> list[int]:
        """For each level below the root, then the items. No level that the beam holds is scored."""
        given, first = self.config.negatives, first_level(self.config.beam)
        if given is None:
            inner = [_NEGATIVES_A_LEVEL * (level >= first) for level in range(1, self.depth + 1)]
            return [*inner, _LEAF_NEGATIVES]
        if len(given) != self.depth + 1 or not given[-1]:
            raise ConfigError(
                f"retrieval.tree.negatives needs {self.depth + 1} counts for this catalogue: one "
                "for each level below the root, and last one above 0 for the items."
            )
        return given

    def own_search(self, offered: np.ndarray | None) -> nn.Module:
        return BeamSearch(self.eval(), offered)


def _values(data: Dataset, attribute: str | None) -> np.ndarray | None:
    """Each item's place among the attribute's sorted values."""
    if attribute is None or data.item_table is None:
        return None
    table = data.item_table
    texts = dict(zip(table.ids, map("\0".join, values_of(table, attribute) or ()), strict=True))
    return np.unique([texts.get(item, "") for item in data.item_ids], return_inverse=True)[1]
