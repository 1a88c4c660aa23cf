"""What every second stage offers to the trainer and to export."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from ..config import Ranking
from .encoder import ItemModel


class Ranker(ItemModel):
    """Its `forward` takes the `inputs`, and scores each candidate: [batch, candidates].

    They are `features` [batch, candidates, features], `items` [batch, candidates] and any of
    `user_attributes` [batch, attributes], and `events` with `sizes`, which `unpack` reads.
    """

    Config: ClassVar[Any] = Ranking
    inputs: ClassVar[tuple[str, ...]] = ("features", "items", "user_attributes")

    def prepare(self, features: Tensor, item_codes: Tensor) -> None:
        """Before a new model's first step, with a sample of features: [rows, features]."""
        self.describe(item_codes)

    def head_start(self, linear: Callable[[nn.Module], Tensor]) -> None:
        """After `prepare`. `linear(scale)` fits the best linear ranker of `scale(features)`.

        A model that starts as that one is no worse than any one feature, however few its lists.
        """

    def describe(self, item_codes: Tensor) -> None:
        """Take the attribute codes of every item, which a warm start may change."""

    def take_vectors(self, vectors: Tensor) -> None:
        """Retrieval's vectors for the end of the catalogue: at first all of it, then new items."""
