"""What every retrieval model offers to the trainer and to export."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_contract.errors import ConfigError
from rankline_contract.recommender.encoding import (
    EVENT_FIELDS,
    HIDE,
    ITEM,
    NEXT_TIME,
    TIME,
    TYPE,
    WIDTH,
)
from rankline_kernels import TIME_BUCKETS, time_buckets
from rankline_kernels import dropout as drop_out
from rankline_training.config.base import FLOAT_BYTES, WEIGHT_BYTES
from rankline_training.fit.model import Model, ParameterGroups
from rankline_training.fit.progress import Say
from rankline_training.fit.trainer import Trainer
from rankline_training.reading import AttributeTable

from ..config import Retrieval
from ..data.dataset import Dataset
from .starting_vectors import svd_vectors

INITIAL_SPREAD = 0.02
_BUCKETS_A_WAIT = 2
_START_SPREAD = 0.06


class Sequences(NamedTuple):
    """A batch of histories, padded on the right. All but `lengths` are int64 [batch, width]."""

    items: Tensor
    lengths: Tensor
    times: Tensor | None = None
    next_times: Tensor | None = None
    """When the prediction at each position is asked for."""
    types: Tensor | None = None


def unpack(
    events: Tensor, sizes: Tensor, timed: bool, width: int | None = None
) -> tuple[Sequences, Tensor]:
    """Lay a ragged batch's flat events out in rows. Also returns which events hide their item.

    Given the greatest `width`, it need not read that back from a GPU.
    """
    widths = sizes[:, WIDTH : WIDTH + 1]
    places = torch.arange(width or widths.max(), device=events.device)  # type: ignore[arg-type]
    # A row's last event fills its padding, so every value there is valid.
    index = widths.cumsum(0) - widths + torch.minimum(places, widths - 1)
    rows = events.reshape(-1, EVENT_FIELDS)[index]
    items = rows[:, :, ITEM]
    lengths = ((items >= 0) & (places < widths)).sum(1)
    times, next_times = (rows[:, :, TIME], rows[:, :, NEXT_TIME]) if timed else (None, None)
    sequences = Sequences(items.clamp(min=0), lengths, times, next_times, rows[:, :, TYPE])
    return sequences, rows[:, :, HIDE]


class NewItems(NamedTuple):
    """Items that join a trained model. Each model takes what it can use."""

    ids: list[str]
    codes: Tensor
    """Their attribute codes, [items, attributes]."""
    table: AttributeTable | None
    estimate: Callable[[Tensor], Tensor]
    """From a row for each known item to a row for each new one, by their attributes."""
    say: Say

    def warn_of_undescribed(self, count: int) -> None:
        if count:
            self.say(
                f"Warning: {count:,} new items share nothing with known ones, and count as "
                "average. Give the file the columns that training had, or train with --recipe hllm."
            )


class ItemModel(Model):
    """What retrieval models and rankers share: the catalogue and the event types may grow."""

    inputs: ClassVar[tuple[str, ...]]
    """Those of its graph in a release."""
    HOLDS_IN_BF16: ClassVar[bool] = False
    """Whether it is known to train as well in bfloat16, which `precision=auto` then may choose."""

    def add_items(self, new: NewItems) -> None:
        """Grow the catalogue at its end, with no change to the scores of known items."""
        if "items" in self.arguments:
            raise ConfigError(
                f"{type(self).__name__} has no add_items method, so it cannot take the "
                f"{len(new.ids):,} new items. Give it one, or train a new model."
            )

    def add_event_types(self, count: int, width: int) -> None:
        """Grow each table named `types`. One that was None gets zeros, which change no score."""
        for module in [module for module in self.modules() if hasattr(module, "types")]:
            if (table := module.types) is None:
                module.types = nn.Embedding.from_pretrained(torch.zeros(count, width), freeze=False)
            elif isinstance(table, nn.Embedding) and table.num_embeddings < count:
                rows = table.weight.detach().mean(0).expand(count - table.num_embeddings, -1)
                module.types = appended(table, rows)


class Encoder(ItemModel):
    """Maps users and items to unit vectors, whose dot product is the score."""

    Config: ClassVar[Any] = Retrieval
    inputs: ClassVar[tuple[str, ...]] = ("events", "sizes")
    """Add `user_attributes` to get `users` in a release too."""
    timed = False
    """Whether the model reads the times of events."""

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        """The user's vector after each event: [batch, width, size].

        `users` holds attribute codes, [batch, attributes], for the models that read them.
        """
        raise NotImplementedError

    def latest(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        """The user's vector after the last event: [batch, size]."""
        return at_last(self(sequences, users), sequences.lengths).flatten(1)

    def item_vectors(self, items: Tensor | None = None) -> Tensor:
        """The vectors of `items`, or of the whole catalogue."""
        raise NotImplementedError

    def for_serving(self) -> nn.Module:
        """A module whose call is `latest`, for the weights as they are now."""
        return _Latest(self)

    def prepare(self, item_codes: Tensor, has_events: Tensor) -> None:
        """Before each fit, for the models that know an item by more than its id."""

    def temperature(self, start: float) -> float | Tensor:
        """The softmax's temperature, which a model may learn from the recipe's `start`."""
        return start

    @classmethod
    def untrained(
        cls, config: Any, data: Dataset, trainer: Trainer, build: Callable[..., Any]
    ) -> Encoder:
        """`build` calls the constructor, and offers it any further arguments that it is given."""
        return build()

    def head_start(self, config: Any, data: Dataset) -> None:
        """Set a new model's weights from the training events, before the first step."""

    def own_loss(
        self,
        sequences: Sequences,
        positions: Tensor,
        queries: Tensor,
        targets: Tensor,
        temperature: float,
    ) -> Tensor | float:
        """Added to the recipe's loss. `queries` are at the flat `positions` that have `targets`."""
        return 0.0

    def second_round(self) -> bool:
        """After the first fit: whether the model has changed itself, and is to be fitted again."""
        return False

    def own_search(self, offered: np.ndarray | None) -> nn.Module | None:
        """A graph that finds the best of the `offered` items without scoring them all."""
        return None

    def sparse_tables(self, config: Any, data: Dataset, trainer: Trainer) -> Any:
        """Tables that learn outside the optimiser, as a `Sparse` with `notes`, or None."""

    def finish(self) -> None:
        """Let go of what only training needs, before the weights are saved."""

    def write_files(self, folder: Path) -> list[Path]:
        """Add to the run what `reopen` reads, and return the files."""
        return []

    def reopen(self, config: Any, folder: Path) -> None:
        """Before a trained model takes new items or a warm start."""

    def refresh(self, data: Dataset, trainer: Trainer) -> None:
        """In a warm start, take in what is now known of the items, before new ones join."""


class AttentionConfig(Retrieval):
    def memory_needs(self) -> dict[str, int]:
        return {
            "retrieval.width or retrieval.blocks": WEIGHT_BYTES * self.blocks * 4 * self.width**2,
            "retrieval.max_length": FLOAT_BYTES * 3 * self.heads * (self.max_length or 1) ** 2,
        }


class SequenceEncoder(Encoder):
    """A model that scores an item with the embedding by which it reads that item in a history."""

    input: SequenceInput

    def item_vectors(self, items: Tensor | None = None) -> Tensor:
        table = self.input.items
        return functional.normalize(table.weight if items is None else table(items), dim=-1)

    def head_start(self, config: Retrieval, data: Dataset) -> None:
        if config.start == "svd":
            self.start_from(svd_vectors(data, config.width))

    @torch.no_grad()
    def start_from(self, unit_vectors: Tensor) -> None:
        """The random start stays underneath, to tell apart items that always occur together."""
        self.input.items.weight.add_(self.input.starting_rows(unit_vectors))

    def add_items(self, new: NewItems) -> None:
        self.input.items = appended(self.input.items, new.estimate(self.input.items.weight))


class _Latest(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        return self.encoder.latest(sequences, users)


class SequenceInput(nn.Module):
    """An item's embedding, plus those of its position, its event type and the wait after it.

    A relative time bias alone is slow to learn the difference between a visit that goes on and a
    new one, which the wait states outright.
    """

    def __init__(
        self,
        items: int,
        width: int,
        max_length: int,
        event_types: int,
        dropout: float,
        timed: bool = False,
    ) -> None:
        super().__init__()
        self.scale = math.sqrt(width)
        self.items: Any = nn.Embedding(items, width)
        nn.init.trunc_normal_(self.items.weight, std=INITIAL_SPREAD)
        self.positions = nn.Parameter(torch.randn(max_length, width) / self.scale)
        self.types = nn.Embedding(event_types, width) if event_types else None
        if self.types is not None:
            nn.init.normal_(self.types.weight, std=1 / self.scale)
        self.waits = None
        if timed:
            unlearned = torch.zeros(TIME_BUCKETS // _BUCKETS_A_WAIT + 1, width)
            self.waits = nn.Embedding.from_pretrained(unlearned, freeze=False)
        self.dropout = dropout

    def forward(self, sequences: Sequences) -> Tensor:
        x = self.items(sequences.items) * self.scale + self.positions[: sequences.items.shape[1]]
        if self.types is not None:
            x = x + self.types(sequences.types)
        x = drop_out(x, self.dropout, self.training)
        times, next_times = sequences.times, sequences.next_times
        if self.waits is not None and times is not None and next_times is not None:
            x = x + self.waits(time_buckets(next_times - times) // _BUCKETS_A_WAIT)
        return x

    def starting_rows(self, unit_vectors: Tensor) -> Tensor:
        return unit_vectors.to(self.positions) * self.scale * _START_SPREAD


def appended(table: nn.Embedding, rows: Tensor) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.cat((table.weight.detach(), rows)), freeze=False)


def slower_parts(model: nn.Module, *parts: tuple[nn.Module | None, float]) -> ParameterGroups:
    """The parameters that learn, those of each part at its share of the learning rate."""
    slow = [(list(part.parameters()), rate) for part, rate in parts if part is not None]
    taken = {parameter for own, _ in slow for parameter in own}
    groups = [([p for p in model.parameters() if p not in taken], 1.0), *slow]
    groups = [([p for p in own if p.requires_grad], rate) for own, rate in groups]
    return [group for group in groups if group[0]]


def at_last(values: Tensor, lengths: Tensor) -> Tensor:
    """[batch, width, size] to [batch, 1, size], taken at each row's last real position."""
    last = (lengths - 1)[:, None, None].expand(-1, 1, values.shape[2])
    return values.gather(1, last)
