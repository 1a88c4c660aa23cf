"""What every click model offers to the trainer and to export."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from rankline_training.fit.model import Model

from ..config import ClickRecipe


class ClickNetwork(Model):
    """A click model without its tables, which hand it their rows."""

    Config: ClassVar[Any] = ClickRecipe
    calibration: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def forward(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        """[batch, numbers] and [batch, sum of widths] to logits [batch]."""
        raise NotImplementedError

    def prepare(self, numbers: Tensor, click_rate: float) -> None:
        """Before a new model's first step, with a sample of the training rows."""

    def calibrated(self, numbers: Tensor, first_order: Tensor, vectors: Tensor) -> Tensor:
        """The final logits, with each feature's own weight, [batch, features], added."""
        logits = self(numbers, vectors).flatten() + first_order.sum(1)
        return logits * self.calibration[0] + self.calibration[1]

    @torch.no_grad()
    def recalibrate(self, scale: float, shift: float) -> None:
        """From now on, give `scale` times today's logit plus `shift`."""
        self.calibration.mul_(scale)[1].add_(shift)
