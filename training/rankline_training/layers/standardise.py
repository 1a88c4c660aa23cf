"""Scales dense features inside a model, so that a release needs no separate statistics."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Standardise(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def fit(self, sample: Tensor) -> None:
        spread = sample.std(0, correction=0)
        self.mean.copy_(sample.mean(0))
        # A feature that never varied in training has untrained weights, so it is switched off.
        self.scale.copy_(torch.where(spread > 1e-3, 1 / spread, 0))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale
