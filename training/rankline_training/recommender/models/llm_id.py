"""LLM-ID (the id baseline of Chen et al., 2024): item embeddings in place of a model's words."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .encoder import ParameterGroups, SequenceEncoder, SequenceInput, Sequences, slower_part
from .text.backbone import CausalBackbone

_LOWEST_TEMPERATURE = 0.01


class LlmId(SequenceEncoder):
    def __init__(
        self,
        items: int,
        width: int,
        max_length: int,
        dropout: float,
        timed: bool,
        event_types: int,
        backbone_config: dict[str, Any],
        backbone_rate: float,
    ) -> None:
        super().__init__()
        self.timed, self.backbone_rate = timed, backbone_rate
        self.input = SequenceInput(items, width, max_length, event_types, dropout, timed)
        self.backbone = CausalBackbone(backbone_config, max_length)
        self.backbone.requires_grad_(backbone_rate > 0)
        self.backbone.model.get_input_embeddings().requires_grad_(False)
        self.inward = nn.Linear(width, self.backbone.input_size, bias=False)
        self.outward = nn.Linear(self.backbone.output_size, width, bias=False)
        nn.init.orthogonal_(self.inward.weight)
        if self.backbone.input_size == self.backbone.output_size:
            # The residual path then starts out by recommending what is like the latest item.
            self.outward.weight.data.copy_(self.inward.weight.T)
        self.log_warming = nn.Parameter(torch.zeros(1))

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        hidden = self.backbone(self.inward(self.input(sequences)))
        return functional.normalize(self.outward(hidden), dim=-1)

    def temperature(self, start: float) -> Tensor:
        lowest = min(math.log(_LOWEST_TEMPERATURE / start), 0)
        return start * self.log_warming[0].clamp(min=lowest).exp()

    def parameter_groups(self) -> ParameterGroups:
        return slower_part(self, self.backbone, self.backbone_rate)
