"""What every click model offers to the trainer and to export."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from rankline_contract.clicks.rows import RowSchema
from rankline_training.fit.model import Model

from ..config import ClickRecipe
from .heads import Heads


class ClickNetwork(Model):
    """A click model without its tables, which hand it their rows."""

    Config: ClassVar[Any] = ClickRecipe
    calibration: Tensor
    """Each label's scale, then each one's shift."""

    def forward(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        """[batch, numbers] and [batch, sum of widths] to logits [batch], or [batch, labels]."""
        raise NotImplementedError

    def prepare(self, numbers: Tensor, click_rate: float) -> None:
        """Before a new model's first step, with a sample of the rows and the first label's rate."""

    def with_heads(self, schema: RowSchema) -> ClickNetwork:
        count = len(schema.labels)
        self.register_buffer("calibration", torch.tensor([1.0] * count + [0.0] * count))
        self.label_heads = Heads(schema.labels, max(len(schema.categorical), 1))
        return self

    @torch.no_grad()
    def begin(self, numbers: Tensor) -> None:
        """A new model starts at each label's mean, once `prepare` has set it to the first's."""
        starts = self.label_heads.starts().to(numbers.device)
        self.prepare(numbers, float(starts[0].sigmoid()))
        self.calibration[len(starts) :] = starts - starts[0]

    def calibrated(self, numbers: Tensor, first_order: Tensor, vectors: Tensor) -> Tensor:
        """Each head's final output [batch, labels], with the features' own weights added."""
        count = len(self.label_heads.labels)
        outputs = self(numbers, vectors).reshape(-1, count) + self.label_heads(first_order)
        return outputs * self.calibration[:count] + self.calibration[count:]

    @torch.no_grad()
    def recalibrate(self, label: int, scale: float, shift: float) -> None:
        """From now on, give `scale` times today's output plus `shift`."""
        self.calibration.view(2, -1)[:, label].mul_(scale)[1].add_(shift)
