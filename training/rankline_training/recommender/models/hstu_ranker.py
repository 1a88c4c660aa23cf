"""HSTU as a target-aware ranker: all candidates in one pass over the history (M-FALCON)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_kernels import attention_layout
from rankline_training.layers.standardise import Standardise

from .encoder import NewItems, Sequences, unpack
from .hstu import HstuBlock
from .ranker import Ranker


class HstuRanker(Ranker):
    """Candidates follow the history at one shared position. Each sees the history and itself.

    Items enter as the first stage's vectors, since a ranker has few examples to learn ids from.
    """

    inputs = ("features", "items", "events", "sizes")
    vectors: Tensor

    def __init__(
        self,
        features: int,
        items: int,
        vector_size: int,
        width: int,
        hidden: int,
        max_length: int,
        dropout: float,
        timed: bool,
        event_types: int,
        blocks: int = 2,
    ) -> None:
        super().__init__()
        self.max_length = max_length
        self.timed = timed
        self.register_buffer("vectors", torch.zeros(items, vector_size))
        self.standardise = Standardise(features)
        self.item_input = nn.Linear(vector_size, width)
        self.feature_input = nn.Linear(features, width)
        self.types = nn.Embedding(max(event_types, 1), width)
        nn.init.zeros_(self.types.weight)
        self.blocks = nn.ModuleList(
            HstuBlock(width, 1, max_length + 1, dropout, timed) for _ in range(blocks)
        )
        self.top = nn.Sequential(
            nn.Linear(width + features, hidden), nn.ReLU(), nn.Linear(hidden, 1)
        )

    def prepare(self, features: Tensor, item_codes: Tensor) -> None:
        self.standardise.fit(features)

    def add_items(self, new: NewItems) -> None:
        self.vectors = functional.pad(self.vectors, (0, 0, 0, len(new.ids)))

    def take_vectors(self, vectors: Tensor) -> None:
        self.vectors[-len(vectors) :] = vectors * vectors.shape[1] ** 0.5

    def load_state_dict(self, state_dict: Mapping[str, Any], *more: Any, **options: Any) -> Any:
        """Stored runs may have `ranker.` before each name."""
        weights = {name.removeprefix("ranker."): value for name, value in state_dict.items()}
        return super().load_state_dict(weights, *more, **options)

    def forward(self, features: Tensor, items: Tensor, events: Tensor, sizes: Tensor) -> Tensor:
        return self.score(features, items, unpack(events, sizes, self.timed, self.max_length)[0])

    def score(self, features: Tensor, items: Tensor, history: Sequences) -> Tensor:
        dense = self.standardise(features)
        past = self.item_input(self.vectors[history.items]) + self.types(history.types)
        candidates = self.item_input(self.vectors[items.long()]) + self.feature_input(dense)
        x = torch.cat((past, candidates), dim=1)

        # Close the gap that padding leaves between a history and its candidates.
        width, count, lengths = past.shape[1], items.shape[1], history.lengths[:, None]
        places = torch.arange(width + count, device=x.device)
        beyond = (places - lengths).clamp(max=count - 1)
        x = _take(x, torch.where(beyond < 0, places, width + beyond))
        times = next_times = None
        if history.times is not None and history.next_times is not None:
            event = torch.minimum(places, lengths - 1)
            next_times = history.next_times.gather(1, event)
            times = torch.where(beyond < 0, history.times.gather(1, event), next_times)

        counts = torch.zeros_like(history.lengths) + count
        layout = attention_layout(history.lengths + counts, x.shape[1], times, next_times, counts)
        for block in self.blocks:
            x = block(x, layout)
        scored = _take(x, lengths + torch.arange(count, device=x.device))
        return self.top(torch.cat((scored, dense), dim=2)).flatten(1)


def _take(x: Tensor, places: Tensor) -> Tensor:
    return x.gather(1, places[:, :, None].expand(-1, -1, x.shape[2]))
