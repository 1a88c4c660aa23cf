"""A two-tower model's item ids, learned by row-wise Adagrad within the backward pass."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rankline_kernels import RowwiseAdagrad, embedding_bag
from rankline_training.fit.checkpoint import read_tensors, write_tensors

_FILE = "adagrad.safetensors"
# Without it, a rare item's first and faintest gradient would get a full step.
_FIRST_SQUARES = 1e-7


class FusedIds:
    """A step touches only its batch's rows. They stay the model's weights."""

    def __init__(self, model: Any, rate: float) -> None:
        self.model, self.table = model, model.ids.weight.requires_grad_(False)
        self.adagrad, self.notes = RowwiseAdagrad(self.table, rate), list[str]()
        self.adagrad.squares_of(self.table).fill_(_FIRST_SQUARES)

    def train(self, mode: bool) -> None:
        self.model.learning_ids = self._look_up if mode else None

    def update(self, batch: Any) -> None:
        """The backward pass has done it."""

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(folder / _FILE, self.adagrad.state_dict())

    def load(self, folder: Path) -> None:
        self.adagrad.load_state_dict(read_tensors(folder / _FILE)[0])

    def _look_up(self, items: Tensor) -> Tensor:
        optimizer = self.adagrad if torch.is_grad_enabled() else None
        return embedding_bag(self.table, items.reshape(-1, 1), optimizer=optimizer).view(
            *items.shape, -1
        )
