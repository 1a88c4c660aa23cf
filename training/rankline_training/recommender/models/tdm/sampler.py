"""The layer-wise sampler: a target's ancestors, each with other nodes of its level."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor

from rankline_training.fit.devices import sent

Odds = Literal["uniform", "arithmetic", "reciprocal"]


def with_others(own: Tensor, size: int, count: int) -> Tensor:
    """[rows, 1 + count]: each of `own`, then distinct others of `size`, all equally likely."""
    count = min(count, size - 1)
    # Even steps from one random start cannot meet twice.
    steps = torch.rand(len(own), 1, dtype=torch.float64) + torch.arange(count)
    offsets = sent(1 + (steps * (size - 1) / max(count, 1)).long().clamp(max=size - 2), own.device)
    return torch.cat((own[:, None], (own[:, None] + offsets) % size), 1)


def kept_levels(levels: list[int], depth: int, share: float, odds: Odds) -> list[int]:
    """That `share` of the inner `levels`, with better odds for the deeper ones unless uniform."""
    count = round(share * len(levels))
    if count in (0, len(levels)):
        return levels[:count]
    deep = torch.tensor(levels, dtype=torch.float64)
    weights = {"uniform": deep**0, "arithmetic": deep, "reciprocal": 1 / (depth + 1 - deep)}[odds]
    return sorted(levels[place] for place in torch.multinomial(weights, count).tolist())


def inner_samples(
    buckets: Tensor, depth: int, counts: Mapping[int, int], share: float, odds: Odds
) -> Iterator[Tensor]:
    """For each level that is kept, node numbers: the ancestor of each bucket, then negatives."""
    for level in kept_levels([level for level in counts if counts[level]], depth, share, odds):
        yield 2**level + with_others(buckets >> (depth - level), 2**level, counts[level])
